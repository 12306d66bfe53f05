"""The choice of device and precision."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, Literal, cast

import torch
from torch import nn

from imm.errors import ImmError

Precision = Literal["float32", "bfloat16"]


def pick_device(name: str = "auto") -> torch.device:
    """Return the named device, or for `auto` CUDA, then MPS, then the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ImmError(f"Device '{name}' is not available here. Use auto, cpu, cuda, cuda:N or mps.") from error


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def pick_precision(asked: Precision | Literal["auto"], device: torch.device) -> Precision:
    """Resolve `auto` to bfloat16 only where the hardware multiplies it natively; emulation is slower."""
    if asked != "auto":
        return asked
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if native else "float32"


@cache
def keep_freed_memory() -> None:
    """Have glibc keep up to 256 MB that was freed. Else each step's gradients fault their pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**28)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


@contextmanager
def fast_products() -> Iterator[None]:
    """Send float32 matrix products to oneDNN where that is faster and as precise. MKL leaves AMD's AVX-512 idle."""
    with _onednn_products() if _onednn_stays_float32() else nullcontext():
        yield


@contextmanager
def _onednn_products() -> Iterator[None]:
    products = cast(Any, torch.backends.mkldnn).matmul
    before, products.fp32_precision = products.fp32_precision, "bf16"
    try:
        yield
    finally:
        products.fp32_precision = before


@cache
def _onednn_stays_float32() -> bool:
    """The only switch to oneDNN also allows it to round to bfloat16. Without AMX it does not, which this confirms."""
    if not torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return False
    fine = torch.full((256, 256), 1 + 2**-20, dtype=torch.float32, device="cpu")
    with _onednn_products(), torch.autocast("cpu", enabled=False):
        return torch.equal(fine @ torch.eye(256, dtype=torch.float32, device="cpu"), fine)
