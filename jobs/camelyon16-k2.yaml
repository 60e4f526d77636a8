# The Prospectors paper's experiment: four encoders, 1,300 configurations and four baselines.
# It first trains tile2vec and vit at the paper's sizes, which wants a GPU.
#
#   raysod manifest camelyon16 CAMELYON16 --out camelyon16.csv
#   raysod submit grid-search jobs/camelyon16-k2.yaml --manifest camelyon16.csv --out run
job: grid-search
name: k2
encoders: [tile2vec, vit, clip, plip]
tiling:
  tile_px: 224
  mpp: 1.94  # Level 3 of the scans: about 435 µm a tile.
grid:
  k: [10, 15, 20, 25, 30]
  r: [0, 1, 2, 4, 8]
  alpha: [0.01, 0.025, 0.05, 1]
  tau: [0, 1, 2]
prompts: [normal lymph node, lymph node metastasis]
