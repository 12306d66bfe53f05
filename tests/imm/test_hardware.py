import pytest
import torch

from imm import hardware
from imm.hardware import fast_attention, fast_products


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_is_off_inside_and_as_the_user_had_it_afterwards(allowed, monkeypatch):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn

    def switches():
        precisions = [one.fp32_precision == "tf32" for one in (matmul, cudnn.conv, cudnn.rnn)]
        return {matmul.allow_tf32, cudnn.allow_tf32, *precisions}

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        with fast_products():
            assert switches() == {False}
        assert switches() == {allowed}
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = False, True


def test_attention_alone_goes_past_onednn(monkeypatch):
    products, seen = torch.backends.mkldnn.matmul, []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(products.fp32_precision)

    monkeypatch.setattr(hardware, "_onednn_stays_float32", lambda: True)
    rows, before = torch.ones(1, 2, 2).as_subclass(Watched), products.fp32_precision
    with torch.no_grad(), fast_products(), fast_attention():
        torch.nn.functional.scaled_dot_product_attention(rows, rows, rows)
        torch.nn.functional.linear(rows, rows)
    assert seen == ["ieee", "bf16"]
    assert products.fp32_precision == before
