"""A seeded trial of the gate: are clean batches absorbed, and do harmful ones that get in do harm?

    python -m benchmarks.gate [--projects 40]

Each project learns one clean batch, and is then offered pairs of a clean batch and a spoilt copy of it. True accuracy is
measured on fresh examples of every class.
"""

import argparse
import copy
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
from PIL import Image

from imm import IncrementalClassifier, RejectedError

HARMS = ("outliers", "swap", "label noise", "changed units")
PAIRS = 5
MOST_HARM = 0.05
TEST_EXAMPLES = 400


@dataclass
class World:
    """Gaussian classes: in 8 columns near 50 ± 10, or as 12 × 12 pictures."""

    images: bool
    centres: np.ndarray
    random: np.random.Generator

    @classmethod
    def draw(cls, images, classes, random):
        if images:
            coarse = random.normal(size=(classes, 3, 3, 3)) * random.uniform(0.25, 0.6)
            return cls(True, coarse.repeat(4, 1).repeat(4, 2), random)
        return cls(False, random.normal(size=(classes, 8)) * random.uniform(0.8, 2.0), random)

    def values(self, labels):
        return 50 + 10 * (self.centres[labels] + self.random.normal(size=self.centres[labels].shape))

    def batch(self, size):
        """Balanced, or with frequencies that differ about tenfold."""
        shares = self.random.dirichlet(np.full(len(self.centres), self.random.choice([2.0, 100.0])))
        labels = self.random.choice(len(shares), size, p=shares)
        return self.values(labels), labels

    def inputs(self, values):
        if self.images:
            return [Image.fromarray(one) for one in (2.5 * values).clip(0, 255).astype("uint8")]
        return pd.DataFrame(values).add_prefix("x")

    def spoilt(self, harm, values, labels):
        values, labels, random = values.copy(), labels.copy(), self.random
        if harm == "outliers":
            rows = random.choice(len(values), max(1, len(values) // 200), replace=False)
            values[rows, random.integers(8)] = 999999
        elif harm == "swap":
            first, second = random.choice(np.unique(labels), 2, replace=False)
            labels = np.where(labels == first, second, np.where(labels == second, first, labels))
        elif harm == "label noise":
            noisy = random.random(len(labels)) < random.uniform(0.2, 0.6)
            labels[noisy] = random.integers(len(self.centres), size=noisy.sum())
        else:
            values[..., random.integers(values.shape[-1])] *= random.choice([0.01, 0.45, 2.54, 100])
        return values, labels


def offered(champion, world, values, labels):
    """The project after this batch, and why the gate turned it down, if it did."""
    project = copy.deepcopy(champion).partial_fit(world.inputs(values), labels, accept=True)
    return project, [check.name for check in project.checks_ if not check.passed]


def trial(seed):
    random = np.random.default_rng(seed)
    images, classes = seed % 4 == 3, round(np.exp(random.uniform(np.log(2), np.log(100))))
    world = World.draw(images, classes, random)
    truth = np.arange(classes).repeat(min(TEST_EXAMPLES, 12_000 // classes))
    test = world.inputs(world.values(truth))

    def accuracy(project):
        return np.bincount(truth, project.predict(test) == truth) / np.bincount(truth)

    first = random.integers(classes, size=max(20, min(5000, classes * round(np.exp(random.uniform(2.3, 5.3))))))
    try:
        champion = IncrementalClassifier("cnn" if images else None, seed=seed).fit(
            world.inputs(world.values(first)), first
        )
    except RejectedError:
        yield {"seed": seed, "harm": "none", "absorbed": False, "checks": "the first batch"}
        return
    for pair in range(PAIRS):
        size, harm = round(np.exp(random.uniform(np.log(20), np.log(5000)))), HARMS[(seed // 4 + pair) % len(HARMS)]
        values, labels = world.batch(size)
        while len(set(labels)) < 2:
            values, labels = world.batch(size)
        row = {"seed": seed, "images": images, "classes": classes, "first": len(first), "size": size}
        twin, objections = offered(champion, world, values, labels)
        yield row | {"harm": "none", "absorbed": not objections, "checks": "; ".join(objections)}
        harmed, objections = offered(champion, world, *world.spoilt(harm, values, labels))
        cost = np.nan if objections else (accuracy(twin) - accuracy(harmed)).max()
        yield row | {"harm": harm, "absorbed": not objections, "cost": cost, "checks": "; ".join(objections)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--projects", type=int, default=40)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--csv", help="write a row for each batch here")
    given = parser.parse_args()
    rows = []
    for seed in range(given.first_seed, given.first_seed + given.projects):
        rows += trial(seed)
        if given.csv:
            pd.DataFrame(rows).to_csv(given.csv, index=False)
    found = pd.DataFrame(rows).assign(costly=lambda frame: frame["cost"] > MOST_HARM)
    figures = {"batches": ("absorbed", "size"), "absorbed": ("absorbed", "sum"), "costly": ("costly", "sum")}
    print(found.groupby("harm").agg(**figures, worst=("cost", "max")).round(3))
    print("Clean batches failed:", dict(Counter(found.query("harm == 'none' and not absorbed")["checks"])))
