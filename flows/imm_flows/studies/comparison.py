"""Paired differences between methods, seed by seed."""

import pandas as pd
from scipy import stats

from imm_flows.studies.frames import METHOD, by_seed
from imm_flows.studies.names import row_name


def accuracy_by_method(frame: pd.DataFrame) -> pd.DataFrame:
    """Final average accuracy, with a row for each seed and a column for each method."""
    seeds = by_seed(frame)
    seeds["method"] = [row_name(*method) for method in seeds[METHOD].itertuples(index=False)]
    return seeds.pivot_table("accuracy", "seed", "method", sort=False)


def paired_differences(frame: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    """Compare each method with the best that keeps no old data. Intervals are 95% Student's t, in points."""
    accuracy = 100 * accuracy_by_method(frame)
    fair = frame[~frame["tuned"] & (frame["learner"] != "joint")]
    reference = str(accuracy_by_method(fair if len(fair) else frame).mean().idxmax())
    differences = accuracy.drop(columns=reference).sub(accuracy[reference], axis=0)
    half = differences.sem() * stats.t.ppf(0.975, differences.count() - 1)
    mean = differences.mean()
    table = pd.DataFrame({"difference": mean, "low": mean - half, "high": mean + half})
    return reference, table.sort_values("difference", ascending=False).rename_axis("method").reset_index()
