"""The `auto:` section of a study or project file."""

from typing import Literal

from pydantic import Field

from imm_flows.config.section import Section


class AutoOptions(Section):
    """What `auto`, `frozen` and `untrained` cannot know from the data."""

    decay: float = Field(default=1.0, gt=0, le=1)
    """The share of its weight that earlier evidence keeps at each new task. Below 1 for drifting data."""
    plain_head: bool = False
    """Read only the last layer, so that the network's own state dict is the whole model. It is less accurate."""
    priors: Literal["seen", "equal"] = "seen"
    """Take classes to be as frequent as they have been so far, or all equally frequent."""
    alpha: float | None = Field(default=None, gt=0, le=1)
    """Each task's weight in the merge. By default it is chosen from the data; 1 serves the last task's weights."""
