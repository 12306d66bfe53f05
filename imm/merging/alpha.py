"""Mixing weights."""

import math
from collections.abc import Sequence

from imm.errors import ImmError

Alpha = Sequence[float] | float | None


def mixing_weights(alpha: Alpha, count: int) -> list[float]:
    """Return `count` weights that sum to 1.

    None gives equal weights. One number is the last task's weight, and the others share the rest equally.
    A sequence has a weight for each task, and is scaled to sum to 1.
    """
    if alpha is None:
        return [1 / count] * count
    if isinstance(alpha, int | float):
        if not 0 <= alpha <= 1:
            raise ImmError(f"A single alpha is the last task's weight, from 0 to 1, not {alpha}.")
        return [(1 - alpha) / (count - 1)] * (count - 1) + [float(alpha)] if count > 1 else [1.0]
    weights = [float(weight) for weight in alpha]
    if len(weights) != count:
        raise ImmError(f"alpha needs one weight for each of the {count} tasks, but has {len(weights)}.")
    if not all(0 <= weight < math.inf for weight in weights):
        raise ImmError(f"alpha must be finite and not negative, but is {weights}.")
    if not (whole := math.fsum(weights)):
        raise ImmError("alpha is all zeros: give at least one task some weight.")
    # Weights that were scaled before stay as they are, so that a recorded merge repeats bit for bit.
    return weights if math.isclose(whole, 1, rel_tol=1e-14) else [weight / whole for weight in weights]
