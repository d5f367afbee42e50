"""Figures over tasks, with intervals that resample the tasks."""

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

CONFIDENCE = 0.95


def by_task(records: pd.DataFrame, measure: str) -> pd.Series:
    """Give each task's mean over its records."""
    return records.groupby("task")[measure].mean().dropna()


def estimate(records: pd.DataFrame, measure: str, rival: pd.DataFrame | None = None) -> tuple[float, float, float]:
    """Give a measure and its limits, or, with ``rival``, those of the difference on the same tasks.

    There is a record for each task and seed, and those that have the measure weigh equally. So a task whose gap
    could be measured under one seed of five counts a fifth. A task is resampled with all its records.
    """
    column = "squared_gap" if measure == "true_gap" else measure
    sides = [side.groupby("task")[column].agg(["sum", "count"]) for side in (records, rival) if side is not None]
    samples = list(pd.concat([side[side["count"] > 0] for side in sides], axis=1, join="inner").to_numpy(float).T)

    def statistic(*values: np.ndarray, axis: int = -1) -> np.ndarray:
        means = [total.sum(axis) / count.sum(axis) for total, count in zip(values[::2], values[1::2], strict=True)]
        first, *others = (np.sqrt(np.maximum(mean, 0)) if measure == "true_gap" else mean for mean in means)
        return first - sum(others)

    if len(samples[0]) < 2:
        return float(statistic(*samples)) if len(samples[0]) else np.nan, np.nan, np.nan
    options = {"paired": True, "n_resamples": 2000, "confidence_level": CONFIDENCE, "method": "percentile"}
    low, high = bootstrap(samples, statistic, random_state=0, **options).confidence_interval
    return float(statistic(*samples)), float(low), float(high)
