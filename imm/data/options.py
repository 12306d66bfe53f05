"""How data is read, and how it is cut and prepared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from imm.data.images.pixels import ImagePreprocessing
from imm.data.kind import Preprocessing
from imm.data.names import DEFAULT_ENCODER, ColumnKind
from imm.errors import ImmError


@dataclass(frozen=True)
class ReadOptions:
    """What a user says about their files."""

    label: str = "label"
    ignore: Sequence[str] = ()
    columns: Mapping[str, ColumnKind] = field(default_factory=dict)
    """What to take a table's columns for, in place of what they look like."""
    classes: Sequence[str] = ()
    """Names that are certainly classes, even if they look like a missing value or a folder of classes."""
    skip_empty: bool = False
    """Whether an empty class folder is just a class without examples this time."""


@dataclass(frozen=True)
class Options:
    """What all kinds of sequence share."""

    validation: float = 0.1
    """The share of each class's training examples that is held out, where the source has no such part."""
    test: float = 0.2
    """The share of each class that is held out for testing, where the source has no such part."""
    seed: int = 0
    max_per_class: int | None = None
    order: Sequence[int] | None = None
    """The tasks to learn, numbered from 1."""
    preprocessing: Preprocessing | None = None
    """A stored one to use as it is. By default it is fitted on the first task's training examples."""
    images: ImagePreprocessing | None = None
    """A pretrained model's own, which replaces the fitted one unless the data is a Dataset of tensors."""
    image_size: int | None = None
    channels: int | None = None
    """The channels that the model takes, where it says so."""
    mean: tuple[float, ...] = ()
    """With `std`, replaces the fitted scaling: one value, or one for each channel or column."""
    std: tuple[float, ...] = ()
    centred: bool = False
    """Scale images to about zero mean and unit deviation, not to [0, 1]."""
    plain_tables: bool = True
    """Give a table of nothing but numbers one input for each column, as a model of your own expects."""
    encoder: str | None = DEFAULT_ENCODER
    """The Hugging Face model whose tokeniser reads text columns. With None they are left out."""
    max_memory_mb: float = 1024
    """Data that decodes to more than this is streamed."""

    def scaling(self, size: int) -> dict[str, tuple[float, ...]]:
        """The given mean and deviation for this many channels or columns, or nothing."""
        if not (self.mean or self.std):
            return {}
        mean, std = self.mean or (0.0,), self.std or (1.0,)
        if not {len(mean), len(std)} <= {1, size}:
            raise ImmError(f"`mean` and `std` need one value, or one for each of the {size} channels or columns.")
        return {"mean": mean, "std": std}

    def refuse_image_size(self) -> None:
        if self.image_size is not None:
            raise ImmError("`image_size` resizes images, not tables or a Dataset's tensors.")


DEFAULTS, AS_USUAL = Options(), ReadOptions()
