"""Training tile2vec, the ViT and SimCLR on slides, in one process or several. Free of Ray."""
