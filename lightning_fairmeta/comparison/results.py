"""From the runs' records to the table of results, and to what it shows."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

from lightning_fairmeta.comparison.rivals import RIVALS
from lightning_fairmeta.comparison.runs import Outcome, Run
from lightning_fairmeta.methods.figures import MOSTLY, summarise

MEASURES = ("accuracy", "balanced_accuracy", "true_gap", "disc", "dbc", "cons")
_CONFIDENCE, _NOISE = 0.95, 0.02


def records_of(outcomes: Mapping[Run, Outcome], split: str) -> pd.DataFrame:
    """Give one row for each run and task."""
    rows = [vars(run) | record for run, outcome in outcomes.items() for record in outcome.get(split, [])]
    columns = ["method", "shots", "weight", "task", "squared_gap", "constant", *MEASURES]
    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=columns, dtype=float)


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
    options = {"paired": True, "n_resamples": 2000, "confidence_level": _CONFIDENCE, "method": "percentile"}
    low, high = bootstrap(samples, statistic, random_state=0, **options).confidence_interval
    return float(statistic(*samples)), float(low), float(high)


def choose_weight(candidates: Mapping[Run, Outcome]) -> float | None:
    """Give the weight with the best balanced accuracy minus true gap on the validation tasks.

    Mostly constant predictors count as having a gap of 1. None where every run failed.
    """
    merits = {}
    for run, outcome in candidates.items():
        if "val" in outcome:
            figures = summarise(pd.DataFrame(outcome["val"]).set_index("task"))
            merits[run.weight] = np.nan_to_num(figures["balanced_accuracy"] - figures["guarded_gap"])
    return max(merits, key=merits.__getitem__, default=None)


def tabulate(outcomes: Mapping[Run, Outcome]) -> pd.DataFrame:
    """Give one row for each method and number of shots, with intervals that resample the tasks."""
    records, rows = records_of(outcomes, "test"), []
    for method, shots in dict.fromkeys((run.method, run.shots) for run in outcomes):
        runs = [run for run in outcomes if (run.method, run.shots) == (method, shots)]
        tested = records[(records["method"] == method) & (records["shots"] == shots)]
        row: dict[str, object] = {"method": method, "shots": shots}
        for measure in MEASURES:
            row |= zip((measure, f"{measure}_low", f"{measure}_high"), estimate(tested, measure), strict=True)
        tasks = tested.groupby("task")[["disc", "constant"]].mean()
        gaps, errors = tasks["disc"].dropna(), [outcomes[run]["error"] for run in runs if "error" in outcomes[run]]
        row |= {"constant": tasks["constant"].mean(), "worst_task": gaps.idxmax() if len(gaps) else None}
        weights = " ".join(f"{run.weight:g}" for run in runs if run.weight is not None)
        row |= {"worst_disc": gaps.max(), "weights": weights}
        rows.append(row | {"tasks": len(tasks), "runs": len(runs), "failed": len(errors), "error": (errors or [""])[0]})
    return pd.DataFrame(rows)


def finding(results: pd.DataFrame) -> str:
    """Say which method to use, from the results at one number of shots, and what its fairness costs.

    Of the methods that predict something, it is the most accurate among those whose true gap is near the smallest.
    """
    whole = results[results["failed"] == 0].set_index("method")
    edge = whole["balanced_accuracy"] - 0.5
    # A model that has given up on predicting has no gap either.
    useful = whole[(whole["constant"] < MOSTLY) & (edge >= max(edge.max() / 2, _NOISE))]
    if useful.empty:
        return "No method predicted much better than a constant, so their gaps show nothing."
    if useful["true_gap"].isna().all():
        return "No task had 5 scored rows in each of two groups, so no gap could be measured."
    merit = useful["accuracy"] + useful["balanced_accuracy"]
    name, sharpest = merit[useful["true_gap"] <= useful["true_gap"].min() + _NOISE].idxmax(), merit.idxmax()
    best, other = useful.loc[name], useful.loc[sharpest]
    verdict = (
        f"{'A simple rival wins: ' if name in RIVALS else 'Use '}{name}, with a true gap of {best['true_gap']:.3f} "
        f"({best['true_gap_low']:.3f} to {best['true_gap_high']:.3f}) at accuracy {best['accuracy']:.3f}"
    )
    others = useful.drop(index=name)
    if close := list(others.index[others["true_gap_low"] <= best["true_gap"]]):
        verdict += f"; the intervals do not rule out as small a gap for {', '.join(close)}"
    if name == sharpest:
        return f"{verdict}. No method predicted better, so its fairness costs nothing here."
    return (
        f"{verdict}. Against {sharpest}, which predicts best and has a gap of {other['true_gap']:.3f}, accuracy "
        f"changes by {best['accuracy'] - other['accuracy']:+.3f} and balanced accuracy by "
        f"{best['balanced_accuracy'] - other['balanced_accuracy']:+.3f}."
    )
