"""Turning a posterior back into a working classifier."""

import copy
from dataclasses import replace

from torch import nn

from imm.errors import ImmError
from imm.hardware import device_of
from imm.migration import with_readout
from imm.models.classifier import Classifier, LinearHead, features_in, part_of
from imm.models.head import load_posterior
from imm.models.novelty import Novelty
from imm.models.quadratic import QuadraticHead
from imm.posterior import Posterior


def restore(model: nn.Module, posterior: Posterior) -> nn.Module:
    """Have the model answer as the posterior does, with one output for each of its classes, and return it.

    If the posterior has a head of its own, the model becomes a `Classifier`, whose `backbone` is the network.
    """
    network, posterior = backbone_of(model), with_readout(posterior)
    # The network has no output for a class that arrived after its last training.
    rows = (
        posterior.shape("mean", posterior.head[0])[0] if posterior.head and posterior.head[0] in posterior.mean else 0
    )
    try:
        load_posterior(network, replace(posterior, classes=posterior.classes[:rows]) if rows else posterior)
    except (RuntimeError, AttributeError) as error:
        raise ImmError(f"The stored weights do not fit the model: {' '.join(str(error).split())[:300]}") from error
    if posterior.readout:
        own, novelty = part_of(posterior.readout, "head."), part_of(posterior.readout, "novelty.")
        head = QuadraticHead(own) if "scales" in own else LinearHead(own)
        backbone = copy.copy(model) if network is model else network
        classifier = Classifier(backbone, features_in(posterior), head, Novelty(novelty) if novelty else None)
        classifier.training = network.training
        _become(model, classifier.to(device_of(network)))
    elif network is not model:
        _become(model, network)
    return model


def backbone_of(model: nn.Module) -> nn.Module:
    return model.backbone if isinstance(model, Classifier) else model


def _become(model: nn.Module, other: nn.Module) -> None:
    """Change the object itself, so that every reference that its owner holds gives the same answers."""
    object.__setattr__(model, "__class__", type(other))
    object.__setattr__(model, "__dict__", vars(other))
