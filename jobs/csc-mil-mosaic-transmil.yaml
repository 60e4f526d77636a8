# The TransMIL rows of csc-mil-mosaic.yaml, apart because they take several times as long.
job: train-mil
name: csc-mil-mosaic-transmil
evaluation: {select_by: slide_auroc}
mil: {noise: 0, dropout: 0, members: 1}
variants:
  - {aggregator: transmil}
  - {aggregator: transmil, csc: true}
