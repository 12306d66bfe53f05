import pytest
import torch

from imm.hardware import fast_products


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
