"""From the runs' records to the table of results."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

from lightning_fairmeta.comparison.runs import Outcome, Run
from lightning_fairmeta.core.intervals import ENDS
from lightning_fairmeta.core.sums import GAP_NAMES, PARITY, divide
from lightning_fairmeta.labels import BINARY, LabelType
from lightning_fairmeta.methods.figures import root, summarise

_SQUARES = {"true_gap": "squared_gap", "guarded_gap": "guarded_square"}
_CONFIDENCE = 0.95


def _measures(label_type: LabelType, criterion: str) -> list[str]:
    """Return the figures that have an interval, apart from the guarded gap."""
    measured_gaps = dict.fromkeys([GAP_NAMES[criterion], GAP_NAMES[PARITY]])
    ratios = ["impact_ratio"] if label_type.has_favourable else []
    return [*label_type.measures, "true_gap", *measured_gaps, *ratios, "dbc", "cons", *label_type.other_gaps]


def _columns(label_type: LabelType, criterion: str) -> list[str]:
    return [
        *("method", "shots", *(measure + end for measure in _measures(label_type, criterion) for end in ENDS)),
        *("constant", "worst_task", f"worst_{GAP_NAMES[criterion]}", "weights", "tasks", "runs", "failed", "error"),
        *("guarded_gap", "guarded_gap_low", "guarded_gap_high", label_type.variety[0], "tasks_without_gap"),
        *("tasks_without_true_gap", "tasks_partly_measured", "groups_without_true_gap"),
        *(f"tasks_without_{label_type.measures[1]}", "tasks_without_cons", "needs_group", "criterion"),
    ]


def records_of(outcomes: Mapping[Run, Outcome], split: str) -> pd.DataFrame:
    """Return one row for each run and task."""
    rows = [vars(run) | record for run, outcome in outcomes.items() for record in outcome.get(split, [])]
    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=["method", "shots", "weight", "task"])


def estimate(records: pd.DataFrame, measure: str) -> tuple[float, float, float]:
    """Return a measure's mean, and its limits from resampling the tasks.

    There is a record for each task and seed, and those that have the measure weigh equally. So a task whose gap
    could be measured under one seed of five counts a fifth. A task is resampled with all its records.
    """
    tasks = records.groupby("task")[_SQUARES.get(measure, measure)].agg(["sum", "count"])
    totals, counts = tasks[tasks["count"] > 0].to_numpy(float).T

    def statistic(totals: np.ndarray, counts: np.ndarray, axis: int = -1) -> np.ndarray:
        mean = divide(totals.sum(axis), counts.sum(axis))
        return root(mean) if measure in _SQUARES else mean

    mean = float(statistic(totals, counts))
    if len(totals) < 2:
        return mean, np.nan, np.nan
    options = {"paired": True, "n_resamples": 2000, "confidence_level": _CONFIDENCE, "method": "percentile"}
    low, high = bootstrap((totals, counts), statistic, random_state=0, **options).confidence_interval
    return mean, float(low), float(high)


def choose_weight(candidates: Mapping[Run, Outcome], label_type: LabelType = BINARY) -> float | None:
    """Return the weight with the best second measure minus guarded gap on the validation tasks, if any ran."""
    merits = {}
    for run, outcome in candidates.items():
        if "val" in outcome:
            figures = summarise(pd.DataFrame(outcome["val"]).set_index("task"), label_type)
            merits[run.weight] = np.nan_to_num(figures[label_type.measures[1]]) - figures["guarded_gap"]
    return max(merits, key=merits.__getitem__, default=None)


def _figures(records: pd.DataFrame, label_type: LabelType, criterion: str) -> dict[str, Any]:
    """Return one method's figures with their limits, and what they leave out."""
    by_task = records.drop(columns="small_groups").groupby("task")
    tasks = by_task.mean(numeric_only=True)
    summary = summarise(tasks, label_type)
    measures = [*_measures(label_type, criterion), "guarded_gap"]
    limits = {measure: list(estimate(records, measure)) for measure in measures}
    # As in `summarise`, small groups may raise the true gap and never lower it.
    of_all_groups = estimate(records.assign(squared_gap=records["square_of_all_groups"]), "true_gap")
    limits["true_gap"] = list(np.fmax(limits["true_gap"], of_all_groups))
    # Resampling a few tasks whose gaps lie within their noise gives 0 every time.
    limits["true_gap"][2] = np.fmax(limits["true_gap"][2], summary["true_gap_high"])
    guarded = np.maximum(limits["guarded_gap"], np.nan_to_num(limits["true_gap"]))
    # A guarded gap of 1 or more marks a nearly constant model, and has no interval.
    if summary["guarded_gap"] >= 1:
        guarded[:] = summary["guarded_gap"]
    limits["guarded_gap"] = list(guarded)
    row: dict[str, Any] = {}
    for measure, figures in limits.items():
        row |= {measure + end: figure for end, figure in zip(ENDS, figures, strict=True)}
    gaps = tasks[GAP_NAMES[criterion]].dropna()
    small = by_task["groups_without_true_gap"].max()
    return row | {
        "constant": summary["constant"],
        "worst_task": gaps.idxmax() if len(gaps) else None,
        f"worst_{GAP_NAMES[criterion]}": gaps.max(),
        label_type.variety[0]: summary[label_type.variety[0]],
        **{name: int(count) for name, count in summary.items() if name.startswith("tasks_without")},
        "groups_without_true_gap": int(small.sum()),
        "tasks_partly_measured": int(((small > 0) & tasks["squared_gap"].notna()).sum()),
    }


def tabulate(
    outcomes: Mapping[Run, Outcome],
    needing_group: Collection[str] = (),
    label_type: LabelType = BINARY,
    criterion: str = PARITY,
) -> pd.DataFrame:
    """Return one row for each method and number of shots, with intervals that resample the tasks."""
    records = records_of(outcomes, "test")
    rows = []
    for method, shots in dict.fromkeys((run.method, run.shots) for run in outcomes):
        runs = [run for run in outcomes if (run.method, run.shots) == (method, shots)]
        tested = records[(records["method"] == method) & (records["shots"] == shots)]
        errors = [outcomes[run]["error"] for run in runs if "error" in outcomes[run]]
        weights = " ".join(f"{run.weight:g}" for run in runs if run.weight is not None)
        row = _figures(tested, label_type, criterion) if len(tested) else {}
        row |= {"method": method, "shots": shots, "criterion": criterion}
        row |= {"weights": weights, "tasks": tested["task"].nunique(), "runs": len(runs), "failed": len(errors)}
        rows.append(row | {"error": errors[0] if errors else "", "needs_group": method in needing_group})
    return pd.DataFrame(rows, columns=_columns(label_type, criterion))
