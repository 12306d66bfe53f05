"""One small model of each torchvision classification family and of many timm families, and the usual wrappers.

All have random weights. `ARCHITECTURES` maps a name to a factory and the side of its input images.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import peft
import pytest
import timm
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torchvision import models, transforms
from torchvision.models.convnext import CNBlockConfig
from torchvision.models.efficientnet import FusedMBConvConfig, MBConvConfig
from torchvision.models.regnet import BlockParams
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.models.swin_transformer import PatchMergingV2, SwinTransformerBlockV2

from imm.models.head import with_head


class Architecture(NamedTuple):
    build: Callable[[], nn.Module]
    side: int = 32


def from_torchvision(name, side=32, **options):
    return Architecture(partial(models.get_model, name, num_classes=2, **options), side)


def shrunk(family, *arguments, side=32, **options):
    """A family's own class, with a block or two in each stage."""
    return Architecture(partial(family, *arguments, num_classes=2, **options), side)


def from_timm(name, side=32, **options):
    return Architecture(partial(timm.create_model, name, num_classes=2, **options), side)


def small_vit():
    return timm.create_model("test_vit", num_classes=2, img_size=32, depth=2)


def narrowed(name, first, second, **options):
    """AlexNet and VGG have tens of millions of weights in their two hidden linear layers."""
    model = models.get_model(name, num_classes=2, **options)
    layers = model.classifier
    layers[first], layers[second] = nn.Linear(layers[first].in_features, 16), nn.Linear(16, 4096)
    return model


def checkpointed(name, **options):
    model = timm.create_model(name, num_classes=2, **options)
    model.set_grad_checkpointing()
    return model


def with_wrapped_block():
    model = small_vit()
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    return model


def with_lora(**options):
    return peft.get_peft_model(small_vit(), peft.LoraConfig(r=2, **options))


def without_head():
    return with_head(timm.create_model("test_vit", num_classes=0, img_size=32, depth=2), torch.zeros(1, 3, 32, 32), 2)


def efficientnet(first_block):
    return shrunk(models.EfficientNet, [first_block(2, 3, 2, 8, 16, 2), MBConvConfig(2, 3, 2, 16, 24, 2)], 0.2)


def resnet(block, **options):
    return shrunk(models.ResNet, block, [1, 1, 1, 1], **options)


def swin(**options):
    return shrunk(models.SwinTransformer, [4, 4], 16, [2, 2], [2, 2], [2, 2], **options)


TORCHVISION = {
    "alexnet": Architecture(partial(narrowed, "alexnet", 1, 4), 64),
    "convnext": shrunk(models.ConvNeXt, [CNBlockConfig(16, 32, 1), CNBlockConfig(32, None, 2)]),
    "densenet": shrunk(models.DenseNet, 8, (2, 2, 2), 16),
    "efficientnet": efficientnet(MBConvConfig),
    "efficientnet_v2": efficientnet(FusedMBConvConfig),
    "googlenet": from_torchvision("googlenet", init_weights=False),
    "inception": from_torchvision("inception_v3", 299, init_weights=False),
    "maxvit": shrunk(models.MaxVit, (32, 32), 16, 2, [16, 32], [1, 1], 8, 0.1),
    "mnasnet": from_torchvision("mnasnet0_5"),
    "mobilenet_v2": from_torchvision("mobilenet_v2", width_mult=0.25),
    "mobilenet_v3": from_torchvision("mobilenet_v3_small"),
    "regnet": shrunk(models.RegNet, BlockParams([1, 2], [16, 32], [8, 8], [1.0, 1.0], [2, 2], 0.25)),
    "resnet": resnet(BasicBlock),
    "resnext": resnet(Bottleneck, groups=4, width_per_group=4),
    "shufflenet": from_torchvision("shufflenet_v2_x0_5"),
    "squeezenet": from_torchvision("squeezenet1_1"),
    "swin": swin(),
    "swin_v2": swin(block=SwinTransformerBlockV2, downsample_layer=PatchMergingV2),
    "vgg": Architecture(partial(narrowed, "vgg11", 0, 3, init_weights=False)),
    "vit": shrunk(models.VisionTransformer, 32, 8, 2, 2, 16, 32),
    "wide_resnet": resnet(Bottleneck, width_per_group=80),
}
TIMM = {
    "beit": from_timm("beit_base_patch16_224", img_size=32, depth=1, embed_dim=48),
    "byobnet": from_timm("test_byobnet"),
    "cait": from_timm("cait_xxs24_224", img_size=32, depth=1),
    "coat": from_timm("coat_lite_tiny", img_size=32, serial_depths=[1, 1, 1, 1]),
    "convit": from_timm("convit_tiny", img_size=32, depth=2, local_up_to_layer=1),
    "convmixer": Architecture(partial(timm.models.ConvMixer, 16, 2, num_classes=2)),
    "convnext": from_timm("test_convnext"),
    "crossvit": from_timm("crossvit_tiny_240", 48, img_size=48, img_scale=(1.0, 1.0), depth=[[1, 1, 0]]),
    "deit_distilled": from_timm("deit_tiny_distilled_patch16_224", img_size=32, depth=1),
    "dla": from_timm("dla46_c"),
    "dpn": from_timm("dpn48b"),
    "edgenext": from_timm("edgenext_xx_small"),
    "efficientformer": from_timm("efficientformerv2_s0", 64, img_size=64, depths=(1, 1, 2, 2), mlp_ratios=2),
    "efficientnet": from_timm("test_efficientnet"),
    "efficientvit": from_timm("efficientvit_b0"),
    "eva": from_timm("eva02_tiny_patch14_224", 28, img_size=28, depth=1),
    "fastvit": from_timm("fastvit_t8", layers=(1, 1, 1, 1), embed_dims=(16, 32, 64, 128)),
    "ghostnet": from_timm("ghostnet_050"),
    "hgnet": from_timm("hgnetv2_b0"),
    "levit": from_timm("levit_128s", 64, img_size=64, depth=(1, 1, 1)),
    "mambaout": from_timm("test_mambaout"),
    "mixer": Architecture(partial(timm.models.MlpMixer, 2, 32, num_blocks=1, embed_dim=16)),
    "mobilenet_v4": from_timm("mobilenetv4_conv_small_035"),
    "mobilevit": from_timm("mobilevit_xxs", 64),
    "nfnet": from_timm("test_nfnet"),
    "pit_distilled": from_timm("pit_ti_distilled_224", img_size=32, depth=[1, 1, 1]),
    "poolformer": shrunk(timm.models.MetaFormer, depths=[1, 1, 1, 1], dims=[16, 32, 48, 64]),
    "pvt": from_timm("pvt_v2_b0", depths=(1, 1, 1, 1)),
    "regnet": from_timm("regnetx_002"),
    "repvit": from_timm("repvit_m0_9", embed_dim=(16, 32, 48, 64), depth=(1, 1, 2, 1)),
    "resnet": from_timm("test_resnet"),
    "sequencer": from_timm("sequencer2d_s", 28, layers=[1, 1, 1, 1]),
    "swin": from_timm("swin_tiny_patch4_window7_224", img_size=32, depths=(1, 1), num_heads=(3, 6)),
    "vit": Architecture(small_vit),
    "xcit": from_timm("xcit_nano_12_p16_224", depth=1),
}
WRAPPED = {
    "sequential": Architecture(lambda: nn.Sequential(transforms.Normalize([0.5] * 3, [0.5] * 3), small_vit())),
    "data_parallel": Architecture(lambda: nn.DataParallel(small_vit())),
    "compiled": Architecture(lambda: torch.compile(small_vit(), backend="eager")),
    "lora": Architecture(partial(with_lora, target_modules=["qkv"], modules_to_save=["head"])),
    "lora_on_the_head": Architecture(partial(with_lora, target_modules=["qkv", "head"])),
    "checkpointed_resnet": Architecture(partial(checkpointed, "test_resnet")),
    "checkpointed_vit": Architecture(partial(checkpointed, "test_vit", img_size=32, depth=2, drop_path_rate=0.2)),
    "checkpoint_wrapper": Architecture(with_wrapped_block),
    "headless": Architecture(without_head),
}
ARCHITECTURES = {
    f"{group}/{name}": architecture
    for group, members in {"wrapped": WRAPPED, "timm": TIMM, "torchvision": TORCHVISION}.items()
    for name, architecture in members.items()
}
ALWAYS = ("torchvision/squeezenet", "timm/deit_distilled", "wrapped/lora_on_the_head", "wrapped/checkpointed_resnet")

each_architecture = pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(one, id=name, marks=() if name in ALWAYS else pytest.mark.slow)
        for name, one in ARCHITECTURES.items()
    ],
)
