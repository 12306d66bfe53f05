"""The `auto:` section of a study or project file."""

from pydantic import Field

from imm_flows.config.section import Section


class Auto(Section):
    """What `auto`, `frozen` and `untrained` cannot know from the data."""

    decay: float = Field(default=1.0, gt=0, le=1)
    """The share of its weight that earlier evidence keeps at each new task. Below 1 for drifting data."""
    plain_head: bool = False
    """Use only heads that a state dict holds, so that it is the whole model. They are less accurate."""
