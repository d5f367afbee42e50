"""From the runs' records to the table of results."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

from lightning_fairmeta.comparison.runs import Outcome, Run
from lightning_fairmeta.core.intervals import ENDS
from lightning_fairmeta.labels import BINARY, LabelType
from lightning_fairmeta.methods.figures import noise_limit, root, summarise

_OF_FAIRNESS = ("true_gap", "parity_gap", "dbc", "cons")
_SQUARES = {"true_gap": "squared_gap", "guarded_gap": "guarded_square"}
_CONFIDENCE = 0.95


def _columns(label_type: LabelType) -> list[str]:
    measures = (*label_type.measures, *_OF_FAIRNESS, *label_type.other_gaps)
    return [
        *("method", "shots", *(measure + end for measure in measures for end in ENDS)),
        *("constant", "worst_task", "worst_parity_gap", "weights", "tasks", "runs", "failed", "error"),
        *("guarded_gap", "guarded_gap_low", "guarded_gap_high", label_type.variety[0], "tasks_without_gap"),
        *("tasks_without_true_gap", "tasks_partly_measured", "groups_without_true_gap"),
        *(f"tasks_without_{label_type.measures[1]}", "tasks_without_cons", "needs_group"),
    ]


def records_of(outcomes: Mapping[Run, Outcome], split: str) -> pd.DataFrame:
    """Give one row for each run and task."""
    rows = [vars(run) | record for run, outcome in outcomes.items() for record in outcome.get(split, [])]
    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=["method", "shots", "weight", "task"])


def estimate(records: pd.DataFrame, measure: str, rival: pd.DataFrame | None = None) -> tuple[float, float, float]:
    """Give a measure and its limits, or, with ``rival``, those of the difference on the same tasks.

    There is a record for each task and seed, and those that have the measure weigh equally. So a task whose gap
    could be measured under one seed of five counts a fifth. A task is resampled with all its records.
    """
    column = _SQUARES.get(measure, measure)
    sides = [side.groupby("task")[column].agg(["sum", "count"]) for side in (records, rival) if side is not None]
    samples = list(pd.concat([side[side["count"] > 0] for side in sides], axis=1, join="inner").to_numpy(float).T)

    def statistic(*values: np.ndarray, axis: int = -1) -> np.ndarray:
        means = [total.sum(axis) / count.sum(axis) for total, count in zip(values[::2], values[1::2], strict=True)]
        first, *others = (root(mean) if measure in _SQUARES else mean for mean in means)
        return first - sum(others)

    if len(samples[0]) < 2:
        return float(statistic(*samples)) if len(samples[0]) else np.nan, np.nan, np.nan
    options = {"paired": True, "n_resamples": 2000, "confidence_level": _CONFIDENCE, "method": "percentile"}
    low, high = bootstrap(samples, statistic, random_state=0, **options).confidence_interval
    return float(statistic(*samples)), float(low), float(high)


def choose_weight(candidates: Mapping[Run, Outcome], label_type: LabelType = BINARY) -> float | None:
    """Give the weight with the best second measure minus guarded gap on the validation tasks, if any ran."""
    merits = {}
    for run, outcome in candidates.items():
        if "val" in outcome:
            figures = summarise(pd.DataFrame(outcome["val"]).set_index("task"), label_type)
            merits[run.weight] = np.nan_to_num(figures[label_type.measures[1]]) - figures["guarded_gap"]
    return max(merits, key=merits.__getitem__, default=None)


def _figures(records: pd.DataFrame, label_type: LabelType) -> dict[str, Any]:
    """Give one method's figures with their limits, and what they leave out."""
    by_task = records.drop(columns="small_groups").groupby("task")
    tasks = by_task.mean(numeric_only=True)
    measures = (*label_type.measures, *_OF_FAIRNESS, *label_type.other_gaps, "guarded_gap")
    summary, limits = summarise(tasks, label_type), {measure: list(estimate(records, measure)) for measure in measures}
    # Resampling a few tasks whose gaps lie within their noise gives 0 every time.
    limits["true_gap"][2] = np.fmax(limits["true_gap"][2], noise_limit(tasks, label_type))
    guarded = np.maximum(limits["guarded_gap"], np.nan_to_num(limits["true_gap"]))
    limits["guarded_gap"] = [summary["guarded_gap"]] * 3 if summary["guarded_gap"] >= 1 else list(guarded)
    row: dict[str, Any] = {}
    for measure, figures in limits.items():
        row |= zip((measure, f"{measure}_low", f"{measure}_high"), figures, strict=True)
    gaps, small = tasks["parity_gap"].dropna(), by_task["groups_without_true_gap"].max()
    return row | {
        "constant": summary["constant"],
        "worst_task": gaps.idxmax() if len(gaps) else None,
        "worst_parity_gap": gaps.max(),
        label_type.variety[0]: summary[label_type.variety[0]],
        **{name: int(count) for name, count in summary.items() if name.startswith("tasks_without")},
        "groups_without_true_gap": int(small.sum()),
        "tasks_partly_measured": int(((small > 0) & tasks["squared_gap"].notna()).sum()),
    }


def tabulate(
    outcomes: Mapping[Run, Outcome], needing_group: Collection[str] = (), label_type: LabelType = BINARY
) -> pd.DataFrame:
    """Give one row for each method and number of shots, with intervals that resample the tasks."""
    records, rows = records_of(outcomes, "test"), []
    for method, shots in dict.fromkeys((run.method, run.shots) for run in outcomes):
        runs = [run for run in outcomes if (run.method, run.shots) == (method, shots)]
        tested = records[(records["method"] == method) & (records["shots"] == shots)]
        errors = [outcomes[run]["error"] for run in runs if "error" in outcomes[run]]
        weights = " ".join(f"{run.weight:g}" for run in runs if run.weight is not None)
        row = {"method": method, "shots": shots} | (_figures(tested, label_type) if len(tested) else {})
        row |= {"weights": weights, "tasks": tested["task"].nunique(), "runs": len(runs), "failed": len(errors)}
        rows.append(row | {"error": (errors or [""])[0], "needs_group": method in needing_group})
    return pd.DataFrame(rows, columns=_columns(label_type))
