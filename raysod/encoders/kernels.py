"""Faster ways to run any model's usual operations, without editing the model."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torch.overrides import TorchFunctionMode

_MOST_PACKED_BYTES = 1 << 30
"""Packed weights are a second copy, worth about 5%: not enough to double a large model."""
_MOST_SCORES = 1 << 24
"""Attention scores that may be held at once."""
_ONLY_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
"""There, torch's own products are a tenth faster than oneDNN's."""


def fold_batch_norms(model: nn.Module, run: Callable[[], Tensor]) -> None:
    """Fold each batch norm into the convolution declared just before it.

    Order of declaration is only a convention, so all is undone unless `run` gives what it gave.
    """
    pairs: list[tuple[nn.Module, Any, Any]] = [
        (parent, convolution, norm)
        for parent in model.modules()
        for convolution, norm in pairwise(parent.named_children())
        if type(convolution[1]) is nn.Conv2d
        and type(norm[1]) is nn.BatchNorm2d
        and norm[1].track_running_stats
        and norm[1].num_features == convolution[1].out_channels
    ]
    if not pairs:
        return
    before = run()
    for parent, (first, convolution), (second, norm) in pairs:
        parent.add_module(first, fuse_conv_bn_eval(convolution, norm))
        parent.add_module(second, nn.Identity())
    if not (run() - before).norm() <= 1e-4 * before.norm():
        for parent, convolution, norm in pairs:
            parent.add_module(*convolution)
            parent.add_module(*norm)


def lay_out(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast the weights of products once, and put filters channels last.

    The rest stays in float32, to be run under autocast: rounding a transformer's residual stream
    to 16 bits would add error and save next to no time. Its patch embedding stays too: rounding
    that alone took CLIP's worst cosine to fp32 from 0.9999 to 0.997.
    """
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            sees_pixels = isinstance(layer, nn.Conv2d) and layer.in_channels == 3
            exact = sees_pixels and layer.kernel_size == layer.stride
            layer.to(torch.float32 if exact else dtype).to(memory_format=torch.channels_last)
    return model


def onednn_runs(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


class CpuKernels(TorchFunctionMode):
    """While entered, sends a model's products and convolutions to oneDNN with pre-packed weights.

    By default torch gives fp32 products to MKL, which is half as fast on AMD's AVX-512, and
    lays every weight out afresh for every batch. Catching calls, rather than swapping modules, also
    serves the models that use a layer's weight directly.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # Holding the parameters keeps their ids from passing to other tensors.
        self._parameters = {id(w): w for w in model.parameters()}
        self._packs = sum(w.nbytes for w in self._parameters.values()) <= _MOST_PACKED_BYTES
        self._packed: dict[tuple[Any, ...], Tensor] = {}
        self._faster: dict[Callable, Callable[..., Tensor | None]] = {
            F.linear: self._linear,
            F.conv2d: self._conv2d,
            F.scaled_dot_product_attention: _attention,
        }

    def __torch_function__(
        self, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        faster = self._faster.get(func)
        result = faster(*args, **kwargs) if faster else None
        return func(*args, **kwargs) if result is None else result

    def _once(self, key: tuple[Any, ...], pack: Callable[[], Tensor]) -> Tensor:
        if key not in self._packed:
            self._packed[key] = pack()
        return self._packed[key]

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if id(weight) not in self._parameters or weight.ndim != 2 or input.ndim < 2:
            return None
        return self._product(input, id(weight), weight, bias)

    def _product(self, values: Tensor, key: int, matrix: Tensor, bias: Tensor | None) -> Tensor:
        if matrix.dtype == torch.float32 and _ONLY_AVX2:
            return F.linear(values, matrix, bias)
        if self._packs:
            matrix = self._once(
                (key,), lambda: torch.ops.mkldnn._reorder_linear_weight(matrix, 512)
            )
        values = values.to(matrix.dtype).contiguous()
        return torch.ops.mkldnn._linear_pointwise(values, matrix, bias, "none", [], "")

    def _conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        layout = padding, stride, dilation
        if id(weight) not in self._parameters or input.ndim != 4:
            return None
        if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in layout):
            return None
        input = input.to(weight.dtype)
        (count, _, height, width), (down, across) = input.shape, weight.shape[2:]
        tiles_exactly = layout == ((0, 0), (down, across), (1, 1)) and groups == 1
        if tiles_exactly and height % down == width % across == 0:
            # A patch embedding is a matrix product, which oneDNN does several times faster.
            rows = input.permute(0, 2, 3, 1).reshape(
                count, height // down, down, width // across, -1
            )
            matrix = weight.permute(0, 2, 3, 1).flatten(1)
            patches = self._product(rows.transpose(2, 3).flatten(3), id(weight), matrix, bias)
            return patches.permute(0, 3, 1, 2)
        if not self._packs:
            return None
        packed = self._once(
            (id(weight), *layout),
            lambda: torch.ops.mkldnn._reorder_convolution_weight(
                weight, *layout, groups, input.shape
            ),
        )
        input = input.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(
            input, packed, bias, *layout, groups, "none", [], ""
        )


def _attention(
    query: Tensor, key: Tensor, value: Tensor, *others: Any, scale: float | None = None, **more: Any
) -> Tensor | None:
    """On a tile's few hundred tokens, two bf16 products take half the time of the fused kernel."""
    plain = not others and not any(isinstance(option, Tensor) or option for option in more.values())
    scores = query.shape[:-1].numel() * key.shape[-2]
    if not plain or query.dtype != torch.bfloat16 or scores > _MOST_SCORES:
        return None
    scaled = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    return (scaled @ key.transpose(-1, -2)).softmax(-1) @ value
