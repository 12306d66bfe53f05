"""Turning a posterior back into a working classifier."""

from torch import nn

from imm.errors import ImmError
from imm.models.head import head_layer, load_posterior
from imm.moments.quadratic import use_quadratic_head
from imm.posterior import Posterior


def restore(model: nn.Module, posterior: Posterior) -> nn.Module:
    """Load the posterior's mean, with as many outputs as it has classes and its quadratic head if it has one."""
    try:
        load_posterior(model, posterior)
    except (RuntimeError, AttributeError) as error:
        raise ImmError(f"The stored weights do not fit the model: {' '.join(str(error).split())[:300]}") from error
    if posterior.head:
        use_quadratic_head(head_layer(model, posterior.head), posterior)
    return model
