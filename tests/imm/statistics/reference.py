"""The Fisher by its definition: a float64 loop over examples and classes."""

import copy

import torch
from torch.utils._pytree import tree_map


def loop_fisher(model, inputs, labels, estimator="exact", outputs=None):
    model = copy.deepcopy(model).double().eval().requires_grad_()
    parameters = dict(model.named_parameters())
    fisher = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    inputs = tree_map(lambda x: x.double() if x.is_floating_point() else x, inputs)
    for index, label in enumerate(labels.tolist()):
        example = rows(inputs, index, index + 1)
        logits = (model(**example).logits if isinstance(example, dict) else model(example)).flatten()
        columns = outputs or list(range(len(logits)))
        for column, log_p in zip(columns, logits[columns].log_softmax(0), strict=True):
            weight = log_p.exp().item() if estimator == "exact" else float(column == label)
            gradients = torch.autograd.grad(log_p, list(parameters.values()), retain_graph=True, allow_unused=True)
            for name, gradient in zip(parameters, gradients, strict=True):
                if gradient is not None:
                    fisher[name].addcmul_(gradient.to_dense(), gradient.to_dense(), value=weight / len(labels))
    return fisher


def rows(inputs, start, stop):
    return tree_map(lambda x: x[start:stop].clone(), inputs)


def batches_of(inputs, labels, size):
    return (rows((inputs, labels), start, start + size) for start in range(0, len(labels), size))


def relative_error(fisher, expected):
    error = sum((fisher[name] - expected[name]).square().sum() for name in expected)
    return float((error / sum(value.square().sum() for value in expected.values())).sqrt())


def assert_same_fisher(fisher, expected, tolerance=1e-4):
    """Tensor by tensor, so that a large layer cannot hide a wrong small one."""
    assert list(fisher) == list(expected)
    floor = 1e-9 * max(value.norm() for value in expected.values())
    for name, value in expected.items():
        assert fisher[name].shape == value.shape, name
        assert (fisher[name] - value).norm() <= tolerance * value.norm() + floor, name
