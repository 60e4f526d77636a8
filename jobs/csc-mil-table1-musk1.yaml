# CSC-MIL, Table 1: every method on MUSK1, with the paper's training settings.
job: train-mil
name: csc-mil-table1-musk1
benchmark: musk1
folds: 10
repeats: 5
mil:
  epochs: 40
  learning_rate: 1.0e-4
  weight_decay: 5.0e-4
  noise: 0
  members: 1
  balance: false
variants:
  - {aggregator: gated-abmil, csc: true}
  - {aggregator: abmil, csc: true}
  - {aggregator: gated-abmil}
  - {aggregator: abmil}
  - {aggregator: instance-net, dropout: 0.5}
  - {aggregator: mi-net, dropout: 0.5}
  - {aggregator: mi-net-ds, dropout: 0.5}
  - {aggregator: mi-net-rc, dropout: 0.5}
  - {aggregator: gnn-mil}
  - {aggregator: dp-minn}
  - {aggregator: nlmil}
  - {aggregator: anlmil}
  - {aggregator: dsmil}
