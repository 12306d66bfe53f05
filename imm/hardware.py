"""The choice of device and precision."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, lru_cache
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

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


@lru_cache(maxsize=256)
def constant(values: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """The values on the device, copied there once, since a copy waits for all queued work. Never write to it."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def pick_precision(asked: Precision | Literal["auto"], device: torch.device) -> Precision:
    """Resolve `auto` to bfloat16 only where the hardware multiplies it natively; emulation is slower."""
    if asked != "auto":
        return asked
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        native = native and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # oneDNN can be missing, or held to AVX2
    return "bfloat16" if native else "float32"


@cache
def keep_freed_memory() -> None:
    """Have glibc keep up to 256 MB that was freed. Else each step's gradients fault their pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**28)
        # The larger size fits the head's covariance. glibc refuses it before release 2.35.
        for size in (2**25, 2**26):
            ctypes.CDLL(None).mallopt(mmap_threshold, size)


@contextmanager
def fast_products() -> Iterator[None]:
    """Multiply float32 tensors in the fastest way that keeps all their digits.

    On AMD that is oneDNN, since MKL leaves its AVX-512 idle.
    """
    with ExitStack() as stack:
        if _onednn_stays_float32():
            stack.enter_context(_onednn_products())
        if torch.cuda.is_initialized():
            cudnn: Any = torch.backends.cudnn
            stack.enter_context(_without_tf32(cudnn, cudnn.conv, cudnn.rnn))
            stack.enter_context(_without_tf32(torch.backends.cuda.matmul, torch.backends.cuda.matmul))
        yield


def fast_attention() -> AbstractContextManager[object]:
    """For an encoder inside `fast_products`. Attention is many tiny products, and oneDNN is slow to begin each."""
    is_plain_inference = not (torch.compiler.is_compiling() or torch.is_grad_enabled())
    return _AttentionByMkl() if is_plain_inference and _onednn_stays_float32() else nullcontext()


class _AttentionByMkl(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _onednn_products(on=False) if func is nn.functional.scaled_dot_product_attention else nullcontext():
            return func(*args, **kwargs or {})


@contextmanager
def _without_tf32(backend: Any, *operations: Any) -> Iterator[None]:
    """TF32 keeps three digits, which a solve with a small ridge cannot spare. cuDNN uses it by default."""
    before = [operation.fp32_precision for operation in operations]

    def switch(precisions: list[str]) -> None:
        # torch has an old and a new switch, and refuses to read them if they disagree.
        if "tf32" in before:
            backend.allow_tf32 = "tf32" in precisions
            for operation, precision in zip(operations, precisions, strict=True):
                operation.fp32_precision = precision

    switch(["ieee"] * len(operations))
    try:
        yield
    finally:
        switch(before)


@contextmanager
def _onednn_products(*, on: bool = True) -> Iterator[None]:
    products = cast(Any, torch.backends.mkldnn).matmul
    before, products.fp32_precision = products.fp32_precision, "bf16" if on else "ieee"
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
