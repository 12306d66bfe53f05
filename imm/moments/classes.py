"""The count, mean and covariance of each class's features."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from imm.errors import ImmError
from imm.posterior import Posterior

# With more numbers than this in all classes' covariances, or more features than this, they are pooled into one.
MOST_NUMBERS, WIDEST = 2**25, 1024
# Features are summed in chunks of about this many, since an update costs the same for a few.
CHUNK = 4096
# oneDNN keeps a kernel for each shape and scale of a product, which would come to a gigabyte.
ROWS_ROUNDED_TO = 64


@dataclass(frozen=True)
class Moments:
    """Float32 tensors with a row for each output of the head. A class that was never seen has count 0."""

    counts: Tensor
    """[classes]: the evidence, in examples."""
    means: Tensor
    """[classes, features]."""
    covariances: Tensor
    """[classes, features, features] about each class's mean, or [1, features, features] when pooled."""
    sizes: Tensor
    """[classes]: how many examples of equal weight would give as steady a mean. Without decay, the counts."""

    @classmethod
    def empty(cls, classes: int, width: int) -> "Moments":
        kept = classes if classes * width**2 <= MOST_NUMBERS and width <= WIDEST else 1
        return cls(
            torch.zeros(classes), torch.zeros(classes, width), torch.zeros(kept, width, width), torch.zeros(classes)
        )

    @classmethod
    def of(cls, posterior: Posterior) -> "Moments":
        if not posterior.moments:
            raise ImmError("This posterior has no class moments. Calibrate it on the current task's data.")
        return cls(*(posterior.moments[name] for name in ("counts", "means", "covariances", "sizes")))

    def grown(self, classes: int) -> "Moments":
        """The same moments with empty rows added, pooled if that makes too many covariances."""
        rows = len(self.counts)
        if classes == rows:
            return self
        grown = self.empty(classes, self.width)
        grown.counts[:rows], grown.means[:rows], grown.sizes[:rows] = self.counts, self.means, self.sizes
        if grown.is_pooled or self.is_pooled:
            return replace(grown, covariances=self.pooled()[None])
        grown.covariances[:rows] = self.covariances
        return grown

    def first(self, width: int) -> "Moments":
        """The moments of the first `width` features alone."""
        return replace(self, means=self.means[:, :width], covariances=self.covariances[:, :width, :width])

    def tensors(self) -> dict[str, Tensor]:
        return dict(vars(self))

    @property
    def width(self) -> int:
        return self.means.shape[1]

    @property
    def is_pooled(self) -> bool:
        return len(self.covariances) < len(self.counts)

    @property
    def mean_weight(self) -> float:
        """Of an example, over all the evidence: 1 without decay."""
        return float((self.counts.square() / self.sizes.clamp_min(1)).sum() / self.counts.sum())

    def pooled(self) -> Tensor:
        """The covariance within classes, each weighted by its count."""
        if self.is_pooled:
            return self.covariances[0]
        pooled: Tensor = torch.tensordot(self.counts / self.counts.sum().clamp_min(1e-30), self.covariances, 1)
        return pooled

    def decayed(self, decay: float) -> "Moments":
        """The same moments as `decay` times the evidence."""
        if not 0 < decay <= 1:
            raise ImmError(f"decay must be above 0 and at most 1, not {decay}.")
        # However long ago a class was last seen, it stays known.
        return replace(self, counts=torch.where(self.counts > 0, (self.counts * decay).clamp_min(1e-6), 0))

    def add(self, batches: Iterable[tuple[Tensor, Tensor]]) -> "Moments":
        """The moments of the earlier examples and these features and labels together (Chan's update)."""
        counts, means, covariances, sizes = (tensor.clone() for tensor in vars(self).values())
        for features, labels in _chunks(batches):
            earlier, spreads = counts.clone(), {}
            for label in labels.unique().tolist():
                own = features[labels == label]
                before, added, mean = float(counts[label]), len(own), own.mean(0)
                shift, share = mean - means[label], added / (before + added)
                spreads[label] = torch.cat([own - mean, shift[None] * (before * share) ** 0.5])
                means[label] += share * shift
                counts[label] += added
                sizes[label] = 1 / ((1 - share) ** 2 / sizes[label].clamp_min(1) + share**2 / added)
            if self.is_pooled:
                spreads = {0: torch.cat([*spreads.values()])}
            for row, spread in spreads.items():
                before, now = (float(one.sum() if self.is_pooled else one[row]) for one in (earlier, counts))
                padded = torch.nn.functional.pad(spread, (0, 0, 0, -len(spread) % ROWS_ROUNDED_TO))
                covariances[row].mul_(before).add_(padded.T @ padded).div_(now)
        return Moments(counts, means, covariances, sizes)


def with_ridge(covariance: Tensor, ridge: float) -> Tensor:
    """The covariance in float64, with `ridge` added to its diagonal."""
    widened = covariance.to(torch.float64, copy=True)
    widened.diagonal().add_(ridge)
    return widened


def _chunks(batches: Iterable[tuple[Tensor, Tensor]]) -> Iterable[tuple[Tensor, Tensor]]:
    features: list[Tensor] = []
    labels: list[Tensor] = []
    for batch_features, batch_labels in batches:
        features.append(batch_features)
        labels.append(batch_labels)
        if sum(map(len, labels)) >= CHUNK:
            yield torch.cat(features), torch.cat(labels)
            features, labels = [], []
    if labels:
        yield torch.cat(features), torch.cat(labels)
