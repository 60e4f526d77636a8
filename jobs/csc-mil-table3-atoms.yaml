# CSC-MIL, Table 3: the number of atoms, with six layers. Give CAMELYON16's --manifest.
# results.parquet has each model's `parameters` and `flops`.
job: train-mil
name: csc-mil-table3
encoders: [resnet18-simclr]
tiling: {tile_px: 224, mpp: 0.5}
evaluation: {select_by: slide_auroc}
mil: {aggregator: gated-abmil, csc: true, epochs: 200, patience: 30, members: 1}
variants: [{atoms: 4}, {atoms: 8}, {atoms: 16}, {atoms: 32}]
