"""Figures over tasks, with intervals that resample the tasks."""

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

CONFIDENCE = 0.95


def _statistic(values: np.ndarray, measure: str, axis: int = -1) -> np.ndarray:
    means = np.mean(values, axis=axis)
    return np.sqrt(np.maximum(means, 0)) if measure == "true_gap" else means


def by_task(records: pd.DataFrame, measure: str) -> pd.Series:
    """Give each task's mean over its records. A task that occurs under several seeds still counts once."""
    return records.groupby("task")["squared_gap" if measure == "true_gap" else measure].mean().dropna()


def estimate(records: pd.DataFrame, measure: str, rival: pd.DataFrame | None = None) -> tuple[float, float, float]:
    """Give a measure and its limits, or, with ``rival``, those of the difference on the same tasks."""
    sides = [by_task(side, measure) for side in ([records] if rival is None else [records, rival])]
    samples = list(pd.concat(sides, axis=1, join="inner").to_numpy().T)

    def statistic(*values: np.ndarray, axis: int = -1) -> np.ndarray:
        own, *others = (_statistic(side, measure, axis) for side in values)
        return own - sum(others)

    if len(samples[0]) < 2:
        return float(statistic(*samples)) if len(samples[0]) else np.nan, np.nan, np.nan
    options = {"paired": True, "n_resamples": 2000, "confidence_level": CONFIDENCE, "method": "percentile"}
    low, high = bootstrap(samples, statistic, random_state=0, **options).confidence_interval
    return float(statistic(*samples)), float(low), float(high)
