"""The device that this process computes on: its arithmetic, and getting work to it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

_GPU_TURN = threading.RLock()


def best_device() -> str:
    """Under Ray, a worker sees only the GPUs that it was given."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def supports(precision: str, device: str | torch.device) -> bool:
    """Whether `device` has "fp32", "bf16" or "fp16" in hardware. Emulation is slower than fp32."""
    kind = torch.device(device).type
    if precision == "fp32":
        return True
    if kind == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= (8 if precision == "bf16" else 7)
    return kind == "cpu" and precision == "bf16" and torch.cpu._is_avx512_bf16_supported()


def usable(precision: str, device: str | torch.device) -> str:
    """`precision`, or else fp32, which is what every other precision is held to."""
    return precision if supports(precision, device) else "fp32"


@contextmanager
def computing(device: torch.device) -> Iterator[None]:
    """On a GPU: one thread at a time, with convolutions that repeat exactly and keep fp32's bits.

    Left alone, cuDNN rounds "fp32" to ten bits of mantissa, and sums gradients in any order.
    """
    if device.type != "cuda":
        yield
        return
    with _GPU_TURN, torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=False):
        yield


def send(values: Tensor, device: torch.device) -> Tensor:
    """`values` on `device`. A GPU fetches them while it computes, and nothing here waits for it."""
    if device.type != "cuda":
        return values.to(device)
    copies, work = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copies):
        there = values.pin_memory().to(device, non_blocking=True)
        work.wait_stream(copies)
    there.record_stream(work)
    return there


def fetch(values: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """`values` on the CPU. Other threads can give the GPU work while this one waits."""
    if device.type != "cuda":
        return {name: each.cpu() for name, each in values.items()}
    pinned = {name: each.to("cpu", non_blocking=True) for name, each in values.items()}
    torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True)).synchronize()
    # Copied, because pinned memory is scarce and the caller may keep these.
    return {name: each.clone() for name, each in pinned.items()}


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
