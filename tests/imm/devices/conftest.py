"""These tests run on the accelerator that torch finds. `test_pretend.py` runs them on a pretend one."""

import os
import warnings

import pytest
import torch

PRETEND = bool(os.environ.get("IMM_PRETEND_DEVICE"))


@pytest.fixture
def pretend():
    from tests.imm.devices.pretend import Pretend

    with Pretend() as mode:
        yield mode


@pytest.fixture
def device(request):
    if PRETEND:
        if {"lstm", "gru"} & set(request.node.keywords):
            pytest.skip("the CPU lacks the fused cells that torch gives an accelerator")
        request.getfixturevalue("pretend")
        return torch.device("pretend:0")
    if not torch.accelerator.is_available():
        pytest.skip("no GPU")
    return torch.empty(0, device=torch.accelerator.current_accelerator()).device


@pytest.fixture
def tf32_allowed():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture
def waits_in(device, request):
    """A function that does some work, and returns how often the host had to wait for the device."""

    def on_pretend(work):
        mode = request.getfixturevalue("pretend")
        before = mode.waits
        work()
        return mode.waits - before

    def on_cuda(work):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(one.message) for one in caught)

    if device.type == "mps":
        pytest.skip("MPS does not report waits")
    return on_pretend if PRETEND else on_cuda
