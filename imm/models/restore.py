"""Turning a posterior back into a working classifier."""

from torch import nn

from imm.errors import ImmError
from imm.models.head import load_posterior
from imm.moments.heads import use_moment_head
from imm.posterior import Posterior


def restore(model: nn.Module, posterior: Posterior) -> nn.Module:
    """Load the posterior's mean, with as many outputs as it has classes and any deep or quadratic head."""
    try:
        load_posterior(model, posterior)
    except (RuntimeError, AttributeError) as error:
        raise ImmError(f"The stored weights do not fit the model: {' '.join(str(error).split())[:300]}") from error
    if posterior.head:
        use_moment_head(model, posterior)
    return model
