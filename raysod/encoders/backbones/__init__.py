"""One module a library. Each builds a network from [N, 3, H, W] to {"embedding": [N, D], ...}."""
