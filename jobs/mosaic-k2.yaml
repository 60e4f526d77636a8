# The Prospectors paper's experiment on the `small` mosaic cohort, scaled down to two cores.
# DINOv2 stands in for PLIP. See docs/benchmarks.md for the cohort and the results.
job: grid-search
name: k2
encoders: [tile2vec, vit, clip, facebook/dinov2-small]
prompts: [normal lymph node, lymph node metastasis]
tiling:
  tile_px: 96
  mpp: 0.972
training:
  tile2vec: {epochs: 8, input_px: 32}
  vit:
    epochs: 24
    input_px: 48
    patch_px: 8
    width: 96
    depth: 3
    heads: 3
    mlp_width: 192
    learning_rate: 0.001
    batch_size: 64
