# CSC-MIL's Tables 2 to 4 at a size that a CPU can run, on a manifest of imported features.
job: train-mil
name: csc-mil-mosaic
evaluation: {select_by: slide_auroc}
mil: {learning_rate: 1.0e-3, noise: 0, dropout: 0, members: 1}
variants:
  - {aggregator: gated-abmil}
  - {aggregator: gated-abmil, csc: true}
  - {aggregator: dsmil}
  - {aggregator: dsmil, csc: true}
  - {aggregator: dtfd}
  - {aggregator: dtfd, csc: true}
  # The control: a plain layer as wide as the CSC code, in its place.
  - {embedding: [128, 256]}
  - {csc: true, atoms: 4}
  - {csc: true, atoms: 8}
  - {csc: true, atoms: 32}
  - {csc: true, layers: 2}
  - {csc: true, layers: 4}
  - {csc: true, layers: 8}
