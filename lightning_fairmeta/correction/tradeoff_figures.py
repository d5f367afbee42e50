"""The figures of one bound, from decisions on rows that no rule has seen."""

import math

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_fairmeta.core import gaps
from lightning_fairmeta.core.sums import GroupMeans, divide
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.functional.episodes import Rows

# The true gap is taken without the smallest groups and with them, so that they may raise it and never lower it.
_LEAST_ROWS = (gaps.LEAST_ROWS, 1)


def record_draws(aim: Aim, logits: Tensor, unbounded: Tensor, rows: Rows, num_groups: int) -> pd.DataFrame:
    """Return the figures of each draw, from its logits under a bound and under none."""
    label_type = aim.label_type
    count = len(rows.mask)
    draws = rows.mask.nonzero()[:, 0].numpy()
    targets = rows.targets[rows.mask].double().numpy()
    decisions = label_type.decide(logits)[rows.mask].double().numpy()
    differences = decisions - label_type.decide(unbounded)[rows.mask].double().numpy()
    sums = label_type.sum_decisions(decisions, targets, (draws, rows.groups[rows.mask].numpy()), (count, num_groups))

    def means(values: np.ndarray) -> np.ndarray:
        return divide(np.bincount(draws, values, count), np.bincount(draws, minlength=count))

    figures = label_type.performance(decisions, targets, [draws], [count])
    figures["changed"] = means(abs(differences) * label_type.unit if label_type.is_amount else differences != 0)
    if label_type.has_favourable:
        figures["selected"] = means(decisions)
        figures["missed"] = means(targets > decisions)
        figures |= _squared_relative_gaps(sums.compared(), aim.adverse)
    compared = sums.compared(aim.criterion)
    # Two groups' differences add up to 0 over the classes, so no one square exceeds this share of their sum.
    share = 1 - 1 / label_type.num_outputs if label_type.shape else 1
    for least in _LEAST_ROWS:
        for number, squares in enumerate(gaps.squared_gap_estimates(compared, label_type.num_outputs, least)):
            figures[f"square_{least}_{number}"] = squares
        figures[f"bound_{least}"] = share * gaps.squared_gap_bounds(compared, least).sum(-1)
        figures[f"variance_{least}"] = gaps.widest_gap_variance(compared, label_type.num_outputs, least)
    return pd.DataFrame(figures)


def _squared_relative_gaps(selected: GroupMeans, adverse: bool) -> dict[str, np.ndarray]:
    """Return estimates of each squared true gap, in units of the favourable rate midway between the extreme groups."""
    rates = np.where(selected.rows >= gaps.LEAST_ROWS, selected.means, np.nan)[:, 0]
    midway = (np.fmax.reduce(rates, axis=-1) + np.fmin.reduce(rates, axis=-1)) / 2
    unit = (1 - midway if adverse else midway) ** 2
    return {
        "relative_square": divide(gaps.squared_gaps(selected)[:, 0], unit),
        "relative_bound": divide(gaps.squared_gap_bounds(selected)[:, 0], unit),
    }


def summarise_draws(draws: pd.DataFrame, aim: Aim) -> dict[str, float]:
    """Return the figures of a typical task, from `record_draws` with each draw's ``task``. Tasks weigh equally."""
    tasks = draws.groupby("task").mean()
    means = tasks.mean()
    gap, limit = np.fmax.reduce([_true_gap(tasks, least, aim.label_type.widest_gap) for least in _LEAST_ROWS])
    # Rates of 1 - d / 2 and 1 + d / 2 have a relative gap of d.
    half = np.sqrt(np.clip(means.filter(like="relative_").min(), 0, 4)) / 2
    shown = [name for name in (*aim.label_type.measures, "changed", "selected", "missed") if name in means]
    return (
        {"gap": gap, "gap_high": limit, "impact_ratio": (1 - half) / (1 + half)}
        | {name: means[name] for name in shown}
        | {"rows": round(means["rows"]), "tasks": len(tasks)}
    )


def _true_gap(tasks: pd.DataFrame, least_rows: int, widest: float) -> tuple[float, float]:
    """Return the true gap and its upper limit. Draws share their rows, so each task counts once toward that."""
    variances = tasks[f"variance_{least_rows}"]
    estimates = tasks.filter(like=f"square_{least_rows}_")[variances.notna()].dropna()
    if estimates.empty:
        return math.nan, math.nan
    # Each estimate errs upward on average, so the one with the smaller mean is the closer.
    squares = estimates[estimates.mean().idxmin()]
    limit = gaps.true_gap_limit(squares.to_numpy(), variances[squares.index].to_numpy(), widest)
    closest = min(squares.mean(), tasks[f"bound_{least_rows}"].mean())
    return math.sqrt(max(closest, 0)), limit
