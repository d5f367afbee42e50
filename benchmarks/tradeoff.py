"""Whether `tradeoff` agrees with separate fits at three bounds, and how long it takes.

    python -m benchmarks.tradeoff [--tables nypd-stops-race adult-occupation] [--seeds 21 22 23]

Each seed deals the tasks into three folds anew. The curve is of one fit on all tasks. Each separate fit leaves out a
fold, whose tasks then adapt on as many rows as the curve assumes, and are scored on their others. One draw of those
rows moves a table's gap by about 0.015, so there are many. The errors are standard errors over the tasks.
"""

import argparse
import time
import warnings
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.labels import LEAST_GROUP_ROWS, one_group_model
from benchmarks.steering_streams import FOLDS, scored
from benchmarks.tables import header, row
from lightning_fairmeta import TaskCorrection

BOUNDS = (0.02, 0.05, 0.1)
ROWS = 200
DRAWS = 8
# The curve judges no smaller task.
LEAST_TASK_ROWS = 20
KEYS = ["group_aware", "max_gap"]


def fitted(rows: pd.DataFrame, score: str, seed: int, **options: Any) -> TaskCorrection:
    roles = {"task": "task", "target": "label", "sensitive": "group"}
    return TaskCorrection(score, **options).fit(rows.drop(columns="fold"), **roles, seed=seed, verbose=False)


def at_unseen_tasks(fair: TaskCorrection, rows: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Return the accuracy of each draw of each task, and its squared gap less the sampling variance."""
    draws = [rows.sample(frac=1, random_state=rng).assign(draw=draw) for draw in range(DRAWS)]
    rows = pd.concat(draws, ignore_index=True).rename(columns={"task": "name"})
    rows["task"] = rows["name"] + " draw " + rows["draw"].astype(str)
    tasks = rows.groupby("task")
    adapts = tasks.cumcount() < (tasks["task"].transform("size") // 2).clip(upper=ROWS)
    sites = fair.adapt_all(unlabelled=rows[adapts].drop(columns="label"), verbose=False, check=False)
    later = rows[~adapts]
    decisions = sites.predict(later, check=False)
    groups = decisions.groupby([later["task"], later["group"]])
    rates, sizes = groups.mean().unstack(), groups.size().unstack()
    squares = rates.diff(axis=1).iloc[:, 1] ** 2 - (rates * (1 - rates) / (sizes - 1)).sum(axis=1)
    return pd.DataFrame(
        {
            "name": tasks["name"].first(),
            "accuracy": (decisions == later["label"]).groupby(later["task"]).mean(),
            "square": squares.where(sizes.min(axis=1) >= LEAST_GROUP_ROWS),
        }
    )


def separate_fits(name: str, seed: int) -> Iterator[pd.DataFrame]:
    table, (score,) = scored(name, seed)
    is_judged = table.groupby("task")["task"].transform("size") >= LEAST_TASK_ROWS
    for fold in range(FOLDS):
        is_unseen = table["fold"] == fold
        with one_group_model():
            for group_aware, bound in product((False, True), BOUNDS):
                fair = fitted(table[~is_unseen], score, seed, max_gap=bound, group_aware=group_aware)
                figures = at_unseen_tasks(fair, table[is_unseen & is_judged], np.random.default_rng([seed, fold]))
                yield figures.assign(group_aware=group_aware, max_gap=bound)


def timed_curve(name: str, seed: int) -> pd.DataFrame:
    """Return a curve, with the CPU seconds of it and of a fit without and with the group."""
    table, (score,) = scored(name, seed)
    times = [time.process_time()]
    fair = fitted(table, score, seed)
    times.append(time.process_time())
    fitted(table, score, seed, group_aware=True)
    times.append(time.process_time())
    curve = fair.tradeoff(rows=ROWS)
    times.append(time.process_time())
    return curve.assign(**dict(zip(("fit", "aware_fit", "curve"), np.diff(times), strict=True)))


def report(name: str, curves: pd.DataFrame, fits: pd.DataFrame) -> None:
    seconds = curves[["fit", "aware_fit", "curve"]].mean()
    print("\n{}: CPU seconds of a fit {:.1f}, of one with the group {:.1f}, of a curve {:.1f}.".format(name, *seconds))
    header("Group at prediction", "Bound", "Gap of each curve", "of all", "of fits", "Accuracy of curves", "of fits")
    for key, draws in fits.groupby(KEYS):
        own = curves.groupby(KEYS).get_group(key)
        tasks = draws.groupby("name")[["square", "accuracy"]].mean()
        square, error = tasks["square"].mean(), tasks["square"].sem()
        low, gap, high = np.sqrt(np.maximum([square - error, square, square + error], 0))
        row(
            *key,
            ", ".join(f"{value:.3f}" for value in own["gap"]),
            f"{(own['gap'] ** 2).mean() ** 0.5:.3f}",
            f"{gap:.3f} ± {(high - low) / 2:.3f}",
            f"{own['accuracy'].mean():.3f}",
            f"{tasks['accuracy'].mean():.3f} ± {tasks['accuracy'].sem():.3f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=["nypd-stops-race", "adult-occupation"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in arguments.tables:
        curves = pd.concat(timed_curve(name, seed) for seed in arguments.seeds)
        fits = pd.concat(figures for seed in arguments.seeds for figures in separate_fits(name, seed))
        report(name, curves, fits)


if __name__ == "__main__":
    main()
