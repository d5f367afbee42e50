"""Whether `tradeoff` agrees with separate fits at three bounds, and how long it takes.

    python -m benchmarks.tradeoff [--tables nypd-stops-race adult-occupation]

The curve is of one fit on all tasks. Each separate fit leaves out a third of them, which then adapt on as many rows
as the curve assumes, and are scored on their others. The errors are standard errors over those tasks.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd

from benchmarks.steering_streams import FOLDS, fitted, scored
from benchmarks.tables import header, row
from lightning_fairmeta import TaskCorrection

BOUNDS = (0.02, 0.05, 0.1)
ROWS = 200
DRAWS = 3
LEAST_GROUP_ROWS = 5


def at_unseen_tasks(fair: TaskCorrection, rows: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return each task's accuracy, and its squared gap less the sampling variance."""
    rows = rows.sample(frac=1, random_state=seed)
    tasks = rows.groupby("task")
    adapts = tasks.cumcount() < (tasks["task"].transform("size") // 2).clip(upper=ROWS)
    sites = fair.adapt_all(unlabelled=rows[adapts].drop(columns="label"), verbose=False, check=False)
    later = rows[~adapts]
    decisions = sites.predict(later, check=False)
    groups = decisions.groupby([later["task"], later["group"]])
    rates, sizes = groups.mean().unstack(), groups.size().unstack()
    squares = rates.diff(axis=1).iloc[:, 1] ** 2 - (rates * (1 - rates) / (sizes - 1)).sum(axis=1)
    accuracy = (decisions == later["label"]).groupby(later["task"]).mean()
    return pd.DataFrame({"accuracy": accuracy, "square": squares.where(sizes.min(axis=1) >= LEAST_GROUP_ROWS)})


def separate_fits(name: str, bound: float, group_aware: bool) -> list[str]:
    table, _ = scored(name)
    parts = []
    for fold in range(FOLDS):
        fair = fitted(name, fold, max_gap=bound, group_aware=group_aware)
        parts += [at_unseen_tasks(fair, table[table["fold"] == fold], draw) for draw in range(DRAWS)]
    tasks = pd.concat(parts).groupby("task").mean()
    square, error = tasks["square"].mean(), tasks["square"].sem()
    low, gap, high = np.sqrt(np.maximum([square - error, square, square + error], 0))
    return [f"{gap:.3f} ± {(high - low) / 2:.3f}", f"{tasks['accuracy'].mean():.3f} ± {tasks['accuracy'].sem():.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", default=["nypd-stops-race", "adult-occupation"])
    warnings.simplefilter("ignore")
    for name in parser.parse_args().tables:
        scored(name)
        start = time.process_time()
        # No task is of this fold.
        fair = fitted(name, fold=-1)
        fit_seconds = time.process_time() - start
        curve = fair.tradeoff(rows=ROWS).set_index(["group_aware", "max_gap"])
        curve_seconds = time.process_time() - start - fit_seconds
        print(f"\n{name}: a fit takes {fit_seconds:.1f} CPU seconds, and its curve {curve_seconds:.1f}.")
        header("Group at prediction", "Bound", "Gap of the curve", "of fits", "Accuracy of the curve", "of fits")
        for group_aware in (False, True):
            for bound in BOUNDS:
                own = curve.loc[group_aware, bound]
                gap, accuracy = separate_fits(name, bound, group_aware)
                row(group_aware, bound, f"{own['gap']:.3f}", gap, f"{own['accuracy']:.3f}", accuracy)


if __name__ == "__main__":
    main()
