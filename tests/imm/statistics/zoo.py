"""Small models that every Fisher path must get right. Each case gives a model and its inputs."""

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

CASES = {}
CLASSES = 3
N = 4  # the examples, and on purpose also the traps' tokens, windows and widths


def case(function):
    CASES[function.__name__] = function
    return function


def build(name):
    torch.manual_seed(0)
    model, inputs = CASES[name]()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.running_mean.normal_(std=0.1)
            module.running_var.uniform_(0.5, 1.5)
    examples = len(inputs["input_ids"] if isinstance(inputs, dict) else inputs)
    return model, inputs, torch.arange(examples) % CLASSES


class Net(nn.Module):
    """`body(self, x)` over the named parts, then a linear head."""

    def __init__(self, body, width=N, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x):
        return self.head(self.body(self, x).tanh().reshape(len(x), -1))


def stack(shape, *layers):
    inputs = torch.randn(N, *shape)
    body = nn.Sequential(*layers)
    return Net(lambda m, x: m.layers(x), body(inputs)[0].numel(), layers=body), inputs


def trap(body, shape=(N,), width=N, **parts):
    return Net(body, width, a=nn.Linear(N, N), b=nn.Linear(N, N), **parts), torch.randn(N, *shape)


def tokens():
    return torch.tensor([[1, 1, 0, 2], [0, 3, 3, 3], [4, 0, 0, 1], [2, 4, 1, 0]])


@case
def mlp():
    layers = [nn.Linear(20, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 5)]
    return nn.Sequential(*layers), torch.randn(33, 20)


@case
def cnn():
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 5)), torch.randn(9, 3, 16, 16)


@case
def resnet18():
    return torchvision.models.resnet18(num_classes=CLASSES), torch.randn(8, 3, 32, 32)


@case
def vit():
    model = torchvision.models.VisionTransformer(8, 4, 2, 2, 16, 32, num_classes=CLASSES)
    nn.init.normal_(model.heads.head.weight, std=0.2)
    nn.init.normal_(model.class_token)
    return model, torch.randn(5, 3, 8, 8)


@case
def lstm():
    parts = {"embed": nn.Embedding(5, 6), "rnn": nn.LSTM(6, N, num_layers=2, batch_first=True)}
    return Net(lambda m, x: m.rnn(m.embed(x))[0][:, -1], **parts), tokens()


@case
def gru():
    return trap(lambda m, x: m.rnn(m.a(x).transpose(0, 1))[1][0], (N, N), rnn=nn.GRU(N, N))


@case
def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=5, num_labels=CLASSES, initializer_range=0.2, **sizes)
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0], [1, 1, 0, 0], [1, 1, 1, 1]])
    return transformers.BertForSequenceClassification(config), {"input_ids": tokens(), "attention_mask": mask}


@case
def conv1d():
    return stack((4, 11), nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2), nn.Conv1d(6, 2, 4, padding="same"))


@case
def conv2d():
    return stack(
        (4, 9, 8),
        nn.Conv2d(4, 8, (3, 2), (2, 1), (1, 2), (1, 2), groups=4, padding_mode="reflect"),
        nn.Conv2d(8, 4, 3, padding=1, padding_mode="circular", bias=False),
        nn.Conv2d(4, 4, (2, 3), padding="same", dilation=(3, 1)),
        nn.Conv2d(4, 2, 3, padding="valid"),
    )


@case
def conv3d():
    return stack((2, 4, 5, 6), nn.Conv3d(2, 4, (2, 3, 2), (1, 2, 3), 1, groups=2, padding_mode="replicate"))


@case
def wide_conv_on_few_positions():
    return stack((64, 2, 2), nn.Conv2d(64, 128, 3, padding=1, groups=2))


@case
def normalisations():
    norms = [nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm((3, 5)), nn.RMSNorm(5)]
    for norm in norms:
        nn.init.normal_(norm.weight)
    return stack((4, 3, 5), *norms, nn.Flatten(), nn.BatchNorm1d(60), nn.LayerNorm(60, bias=False))


@case
def layers_without_rules():
    return stack((2, 3, 3), nn.ConvTranspose2d(2, 4, 2), nn.PReLU(4), nn.InstanceNorm2d(4, affine=True))


@case
def embedding():
    return Net(lambda m, x: m.embed(x), 8, embed=nn.Embedding(5, 2, padding_idx=0, sparse=True)), tokens()


@case
def embedding_options():
    parts = {"a": nn.Embedding(5, 2, max_norm=0.5), "b": nn.Embedding(5, 2, scale_grad_by_freq=True)}
    return Net(lambda m, x: m.a(x) + m.b(x), 8, **parts), tokens()


@case
def tied_embedding():
    embed = nn.Embedding(5, 2, padding_idx=0)
    return Net(lambda m, x: F.linear(m.embed(x) + 1, m.embed.weight), 20, embed=embed), tokens()


@case
def position_embedding():
    return trap(lambda m, x: m.a(x + m.at(torch.arange(N))), (N, N), N * N, at=nn.Embedding(N, N))


@case
def sequence_first():
    return trap(lambda m, x: m.a(x.transpose(0, 1)).tanh().mean(0), (N, N))


@case
def folded_tokens():
    return trap(lambda m, x: m.a(x.reshape(-1, N)), (N, N), N * N)


@case
def folded_frames():
    parts = {"conv": nn.Conv2d(2, 4, 2), "norm": nn.GroupNorm(2, 4)}
    return trap(lambda m, x: m.norm(m.conv(x.flatten(0, 1))), (N, 2, 3, 3), 64, **parts)


@case
def reversed_examples():
    return trap(lambda m, x: m.b(m.a(x.flip(0)).flip(0)))


@case
def mixed_examples():
    return trap(lambda m, x: m.b(m.a(x) + m.a(x).mean(0)))


@case
def reused():
    return trap(lambda m, x: m.b(m.a(m.a(x).tanh())))


@case
def tied():
    model, inputs = trap(lambda m, x: m.b(m.a(x).tanh()))
    model.b.weight = model.a.weight
    return model, inputs


@case
def used_outside_its_forward():
    return trap(lambda m, x: m.b(x @ m.a.weight + m.a(x)) * m.b.bias)


@case
def aliased_in_a_list():
    model, inputs = trap(lambda m, x: m.a(x) @ m.aliases[0])
    model.aliases = [model.a.weight]
    return model, inputs


@case
def bare_parameters():
    parts = {"scale": nn.Parameter(torch.tensor(0.7)), "query": nn.Parameter(torch.randn(N, N))}
    return trap(lambda m, x: m.a(x) @ m.b(m.query) * m.scale, **parts)


class Squared(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.square(), self.bias)


@case
def subclassed():
    return stack((N,), Squared(N, N))


@case
def hooked():
    model, inputs = trap(lambda m, x: m.b(m.a(x)))
    model.a.register_forward_hook(lambda module, args, output: 3 * output.sin())
    model.b.register_forward_pre_hook(lambda module, args: args[0] * module.bias)
    return model, inputs


@case
def parametrized():
    return stack((2, 5), weight_norm(nn.Conv1d(2, 3, 2)), weight_norm(nn.Linear(4, 4)))


@case
def in_place():
    return trap(lambda m, x: m.b(m.a(x).relu_()).mul_(2), (N, N), N * N)


@case
def writes_to_its_input():
    return trap(lambda m, x: m.a(x.mul_(2)))


@case
def views_a_convolution():
    return trap(lambda m, x: m.conv(x).relu_().view(len(x), -1), (2, 3, 3), 12, conv=nn.Conv2d(2, 3, 2))


@case
def branches_on_data():
    model, inputs = trap(lambda m, x: m.a(x) if x.sum() > 0 else m.b(m.a(m.a(x))))
    return model, inputs.abs() * torch.tensor([[9], [-1], [1], [-1]])


@case
def routes_examples():
    def route(m, x):
        chosen, output = x[:, 0] > 0, torch.zeros_like(x)
        output[chosen], output[~chosen] = m.a(x[chosen]).to(x), m.b(x[~chosen]).to(x)
        return output

    return trap(route)


@case
def stops_gradients():
    return trap(lambda m, x: torch.no_grad()(m.a)(x) + m.a(x) + m.b(x).detach())


@case
def checkpointed():
    return trap(lambda m, x: checkpoint(lambda y: m.b(m.a(y).tanh()), x, use_reentrant=False))


class Scale(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, scale):
        return x * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return gradient * scale, (gradient * x).sum(0)


@case
def custom_function():
    return trap(lambda m, x: Scale.apply(m.a(x), m.a.bias))


@case
def squeezes_its_batch():
    class Squeeze(nn.Module):
        def forward(self, x):
            return x.squeeze()

    return nn.Sequential(nn.Conv2d(2, N, 3), Squeeze(), nn.Linear(N, CLASSES)), torch.randn(N, 2, 3, 3)


@case
def many_classes():
    return nn.Sequential(nn.Conv1d(2, 3, 2), nn.Flatten(), nn.Linear(12, 40)), torch.randn(N, 2, 5)


@case
def frozen_and_unused():
    model, inputs = trap(lambda m, x: m.a(x))
    model.a.requires_grad_(False)
    return model, inputs
