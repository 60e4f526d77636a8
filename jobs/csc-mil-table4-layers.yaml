# CSC-MIL, Table 4: the number of layers, with 16 atoms. Give CAMELYON16's --manifest.
# results.parquet has each model's `parameters` and `flops`.
job: train-mil
name: csc-mil-table4
encoders: [resnet18-simclr]
tiling: {tile_px: 224, mpp: 0.5}
evaluation: {select_by: slide_auroc}
mil: {aggregator: gated-abmil, csc: true, epochs: 200, patience: 30, members: 1}
variants: [{layers: 2}, {layers: 4}, {layers: 6}, {layers: 8}]
