"""A seeded trial of the gate: are clean batches absorbed, and do harmful ones that get in do harm?

    python -m benchmarks.gate [--projects 48] [--workers 1] [--csv FILE]

Each project learns one clean batch, and is then offered pairs of a clean batch and a spoilt copy of it. A spoilt
batch's cost is the most true accuracy that any class has less after it than after its clean twin. As a control, one
clean batch is also learnt with another seed, which shows how much two equally good models differ by that measure.
"""

import argparse
import copy
import multiprocessing
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from PIL import Image

from imm import IncrementalClassifier

HARMS = ("outliers", "swap", "label noise", "changed units")
PAIRS = 5
MOST_HARM = 0.05
SCREENED, SUSPECTS, MEASURED = 150, 4, 1500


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


def offered(champion, world, values, labels, **settings):
    """The project after this batch, whatever the gate says, and the checks that it failed."""
    project = copy.deepcopy(champion).set_params(**settings).partial_fit(world.inputs(values), labels, accept=True)
    return project, "; ".join(check.name for check in project.checks_ if not check.passed)


def cost(world, twin, other):
    """The worst of many noisy figures overstates the truth, so the worst classes are measured again on new examples."""

    def losses(classes, count):
        truth = classes.repeat(count)
        inputs = world.inputs(world.values(truth))
        lost = (twin.predict(inputs) == truth).astype(int) - (other.predict(inputs) == truth)
        return lost.reshape(-1, count).mean(1)

    classes = np.arange(len(world.centres))
    suspects = losses(classes, SCREENED).argsort()[-SUSPECTS:] if len(classes) > SUSPECTS else classes
    return losses(suspects, MEASURED).max()


def between(random, low, high):
    return round(np.exp(random.uniform(np.log(low), np.log(high))))


def trial(seed):
    torch.set_num_threads(1)
    random = np.random.default_rng(seed)
    images, classes = seed % 4 == 3, between(random, 2, 100)
    world = World.draw(images, classes, random)
    first = random.integers(classes, size=min(5000, classes * between(random, 10, 200)))
    project = {"seed": seed, "images": images, "classes": classes, "first": len(first)}
    champion = IncrementalClassifier("cnn" if images else None, seed=seed, device="cpu")
    champion, failed = offered(champion, world, world.values(first), first)
    rows = [project | {"size": len(first), "harm": "none", "failed": failed}]
    for pair in range(PAIRS):
        size, harm = between(random, 20, 5000), HARMS[(seed // 4 + pair) % len(HARMS)]
        values, labels = world.batch(size)
        while len(set(labels)) < 2:
            values, labels = world.batch(size)
        twin, failed = offered(champion, world, values, labels)
        rows.append(project | {"size": size, "harm": "none", "failed": failed})
        others = {harm: offered(champion, world, *world.spoilt(harm, values, labels))}
        if pair == 0:
            others["another seed"] = offered(champion, world, values, labels, seed=seed + 1)
        for name, (other, failed) in others.items():
            rows.append(project | {"size": size, "harm": name, "failed": failed, "cost": cost(world, twin, other)})
    return rows


def summary(found):
    absorbed, costly = found["failed"] == "", found["cost"] > MOST_HARM
    figures = {"batches": True, "absorbed": absorbed, "costly": costly, "costly and absorbed": costly & absorbed}
    found = found.assign(**figures, worst=found["cost"].where(absorbed))
    return found.groupby("harm").agg(dict.fromkeys(figures, "sum") | {"worst": "max"}).round(3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--projects", type=int, default=48)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1, help="processes, each of which needs about 2 GB")
    parser.add_argument("--csv", help="write a row for each batch here")
    given = parser.parse_args()
    rows = []
    with multiprocessing.get_context("spawn").Pool(given.workers) as pool:
        for own in pool.imap_unordered(trial, range(given.first_seed, given.first_seed + given.projects)):
            rows += own
            found = pd.DataFrame(rows).sort_values("seed", kind="stable")
            if given.csv:
                found.to_csv(given.csv, index=False)
    print(summary(found).to_string())
    print("\nWhere the first batch had at least 50 examples a class:")
    print(summary(found.query("first >= 50 * classes")).to_string())
    print("\nClean batches failed:", found.query("harm == 'none' and failed != ''")["failed"].value_counts().to_dict())


if __name__ == "__main__":
    main()
