"""The networks that are timed, with random data of the right shape."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torchvision
from torch import Tensor, nn

from imm.models.builtin import cnn, mlp

CLASSES = 10


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]

    def model(self, device: torch.device) -> nn.Module:
        torch.manual_seed(0)
        return self.build().to(device)

    def data(self, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        torch.manual_seed(1)
        return torch.rand(count, *self.shape).to(device), torch.randint(CLASSES, (count,)).to(device)


MLP = Workload("MLP", lambda: mlp([784], CLASSES, input_dropout=0.2, dropout=0.5), (784,))
CNN = Workload("CNN", lambda: cnn([3, 32, 32], CLASSES), (3, 32, 32))
RESNET = Workload("ResNet-18", lambda: torchvision.models.resnet18(num_classes=CLASSES), (3, 64, 64))
