"""A plain vision transformer: the one that raysod trains, and the image tower of most CLIPs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int, mlp_width: int, activation: nn.Module) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.expand = nn.Linear(width, mlp_width)
        self.activation = activation
        self.contract = nn.Linear(mlp_width, width)

    def forward(
        self, tokens: Tensor, class_only: bool = False, attention: list[Tensor] | None = None
    ) -> Tensor:
        """[N, T, D] to the same, or to [N, 1, D] if `class_only`.

        To `attention` is appended the class token's mean attention to the patches, [N].
        """
        packed = self.qkv(self.norm1(tokens)).unflatten(-1, (3, self.heads, -1))
        query, key, value = packed.permute(2, 0, 3, 1, 4)  # each [N, heads, T, D / heads]
        if attention is not None:
            logits = (query[:, :, :1].float() * key.float()).sum(-1) * key.shape[-1] ** -0.5
            attention.append(logits.softmax(-1)[..., 1:].mean((1, 2)))
        if class_only:
            tokens, query = tokens[:, :1], query[:, :, :1]
        mixed = F.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.merge(mixed.transpose(1, 2).flatten(2))
        return tokens + self.contract(self.activation(self.expand(self.norm2(tokens))))


class VisionTransformer(nn.Module):
    """The trunk. Subclasses decide what an embedding is."""

    def __init__(
        self,
        input_px: int,
        patch_px: int,
        width: int,
        depth: int,
        heads: int,
        mlp_width: int,
        activation: nn.Module,
        patch_bias: bool,
    ) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch_px, stride=patch_px, bias=patch_bias)
        self.class_token = nn.Parameter(torch.zeros(width))
        positions = torch.empty((input_px // patch_px) ** 2 + 1, width)
        self.positions = nn.Parameter(nn.init.normal_(positions, std=0.02))
        self.first_norm = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(
            Block(width, heads, mlp_width, activation) for _ in range(depth)
        )
        self.last_norm = nn.LayerNorm(width)

    def tokens(
        self, pixels: Tensor, class_only: bool = False, attention: list[Tensor] | None = None
    ) -> Tensor:
        """[N, 3, H, W] to [N, T, D], the class token first. See `Block.forward`."""
        patches = self.patches(pixels).flatten(2).transpose(1, 2)
        class_token = self.class_token.expand(len(pixels), 1, -1)
        tokens = self.first_norm(torch.cat([class_token, patches], dim=1) + self.positions)
        for block in self.blocks:
            tokens = block(tokens, class_only and block is self.blocks[-1], attention)
        return self.last_norm(tokens)
