"""Accuracy and calibration of `auto` on each stream, beside its controls.

    python -m benchmarks.accuracy [STREAM...] [--part test] [--seeds 0,1,2] [--workers 2]

`frozen` has the same features and head on a backbone that stays. `unmerged` serves the last batch's own weights.
`all data` is `auto` given everything as one batch, and `boosting` is scikit-learn's, likewise, for tables.
The stream `electricity/same` drifts: each of its 20 batches is scored before it is learnt.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

from benchmarks.streams import STREAMS, batches_of, read_part
from imm import IncrementalClassifier, RejectedError
from imm.evaluation.reliability import reliability_of

METHODS = {"auto": {}, "frozen": {"method": "frozen"}, "unmerged": {"alpha": 1.0}, "all data": {}, "boosting": None}
TABLES = ("letter", "adult", "churn", "electricity")
DRIFTING, DRIFTING_BATCHES = "electricity/same", 20
WITH_A_RARE_CLASS = "churn/same"


def absorbed(classifier, batch):
    try:
        classifier.partial_fit(batch.inputs, batch.labels)
    except RejectedError:
        return False
    return True


def scores(classifier, part):
    """Accuracy and calibration error, in points."""
    chances, truth = classifier.predict_proba(part.inputs), pd.Index(classifier.classes_).get_indexer(part.labels)
    error = reliability_of(torch.tensor(chances), torch.tensor(truth)).error
    return 100 * (chances.argmax(1) == truth).mean(), 100 * error


def novelty(classifier, part):
    """How well the novelty score finds the classes that have not come yet, and how many others it flags."""
    unseen, score = ~np.isin(part.labels, classifier.classes_), classifier.novelty(part.inputs)
    return {"AUROC": roc_auc_score(unseen, score), "flagged": 100 * (score[~unseen] > 1).mean()}


def estimate_error(classifier, part, classes):
    """How far the gate's mean accuracy for these classes lies above the measured one, in points."""
    part = part[np.isin(part.labels, classes)]
    right = pd.Series(classifier.predict(part.inputs) == part.labels).groupby(part.labels).mean()
    return 100 * np.mean([classifier.records_[name].accuracy - right[name] for name in right.index])


def boosted(train, inputs, seed):
    """Text columns with few values become categories. Ids and dates are left out."""
    texts = train.inputs.select_dtypes(exclude=["number", "bool"])
    kinds = {name: pd.CategoricalDtype(one.dropna().unique()) for name, one in texts.items() if one.nunique() < 200}

    def coded(frame):
        return frame.drop(columns=list(set(texts) - set(kinds))).astype(kinds)

    return (
        HistGradientBoostingClassifier(random_state=seed).fit(coded(train.inputs), train.labels).predict(coded(inputs))
    )


def measure(stream, method, seed, part, **options):
    data, arrival = stream.split("/")
    scored = read_part(data, part)
    if method == "boosting":
        return {"accuracy": 100 * (boosted(read_part(data, "train"), scored.inputs, seed) == scored.labels).mean()}
    batches = [read_part(data, "train")] if method == "all data" else batches_of(stream, seed)
    classifier, row = IncrementalClassifier(seed=seed, **METHODS[method] | options), {"rejected": 0, "seconds": 0.0}
    rarest, shares = pd.Series(scored.labels).value_counts().idxmin(), []
    for number, batch in enumerate(batches):
        start = time.perf_counter()
        row["rejected"] += not absorbed(classifier, batch)
        row["seconds"] += time.perf_counter() - start
        if arrival == "new" and method == "auto" and number == len(batches) - 2:
            row |= novelty(classifier, scored)
        if stream == WITH_A_RARE_CLASS:
            shares.append((classifier.predict(scored.inputs) == rarest).mean())
    if len(shares) > 1:
        row["rare class's largest jump"] = np.exp(np.abs(np.diff(np.log(shares))).max())
    if arrival == "new" and method == "auto":
        row["estimate's error"] = estimate_error(classifier, scored, batches[0].labels)
    row["accuracy"], row["calibration"] = scores(classifier, scored)
    row["first classes' calibration"] = scores(classifier, scored[np.isin(scored.labels, batches[0].labels)])[1]
    return row


def measure_drifting(method, seed, **options):
    """`boosting` is refitted on all rows so far, and also on the last batch alone."""
    batches, train = batches_of(DRIFTING, count=DRIFTING_BATCHES), read_part("electricity", "train")
    classifier, rows, seen = IncrementalClassifier(seed=seed, **(METHODS[method] or {}) | options), [], 0
    for last, coming in zip(batches, batches[1:], strict=False):
        seen += len(last.labels)
        if method == "boosting":
            fits = {"accuracy": train[:seen], "on the last batch": last}
            rows.append(
                {k: 100 * (boosted(one, coming.inputs, seed) == coming.labels).mean() for k, one in fits.items()}
            )
        else:
            rejected = (len(batches) - 1) * (not absorbed(classifier, last))
            rows.append({"accuracy": 100 * classifier.score(coming.inputs, coming.labels), "rejected": rejected})
    return dict(pd.DataFrame(rows).mean())


def run(job):
    stream, method, seed, part, options = job
    row = measure_drifting(method, seed, **options) if stream == DRIFTING else measure(*job[:-1], **options)
    return {"stream": stream, "method": method, "seed": seed} | row


def applies(stream, method):
    return stream.startswith(TABLES) if method == "boosting" else (stream, method) != (DRIFTING, "all data")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("streams", nargs="*", default=[*STREAMS, DRIFTING])
    parser.add_argument("--part", choices=["val", "test"], default="val")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--methods", default=",".join(METHODS))
    parser.add_argument("--model", help="another backbone, such as vit_small_patch14_dinov2.lvd142m")
    parser.add_argument("--image-size", type=int, help="the side in pixels that this backbone is given")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--workers", type=int, default=1, help="processes, each with one thread")
    parser.add_argument("--csv", help="write a row for each run here")
    given = parser.parse_args()
    chosen = product(given.streams, given.methods.split(","), map(int, given.seeds.split(",")))
    options = {"model": given.model, "image_size": given.image_size, "device": given.device}
    jobs = [(*one, given.part, options) for one in chosen if applies(*one[:2])]
    rows = []
    with ProcessPoolExecutor(given.workers, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for row in pool.map(run, jobs):
            rows.append(row)
            if given.csv:
                pd.DataFrame(rows).to_csv(given.csv, index=False)
    print(pd.DataFrame(rows).drop(columns="seed").groupby(["stream", "method"], sort=False).mean().round(2).to_string())
