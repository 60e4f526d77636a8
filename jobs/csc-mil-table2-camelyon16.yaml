# CSC-MIL, Table 2 on CAMELYON16: four aggregators, with and without CSC, on two sets of features.
#   raysod manifest camelyon16 FOLDER --out camelyon16.csv
#   raysod submit train-mil jobs/csc-mil-table2-camelyon16.yaml --manifest camelyon16.csv --out camelyon16
job: train-mil
name: csc-mil-table2
encoders: [resnet18, resnet18-simclr]
tiling: {tile_px: 224, mpp: 0.5}
evaluation: {select_by: slide_auroc}
mil: {epochs: 200, patience: 30, members: 1}
variants:
  - {aggregator: gated-abmil}
  - {aggregator: gated-abmil, csc: true}
  - {aggregator: dsmil}
  - {aggregator: dsmil, csc: true}
  - {aggregator: transmil}
  - {aggregator: transmil, csc: true}
  - {aggregator: dtfd}
  - {aggregator: dtfd, csc: true}
