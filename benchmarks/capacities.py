"""A capacity that is given at adaptation, beside a fit with that capacity.

    FAIRMETA_DATA=FOLDER python -m benchmarks.capacities [TABLE ...]

Up to 16 large tasks of each table are kept from the fit. Each adapts on 200 rows, of which 20 have a label, and is
scored on its others. The score is that of boosted trees which did not train on the row's task.
"""

import argparse
import os
import time
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import GroupKFold, cross_val_predict

from benchmarks.tables import header, row
from lightning_fairmeta import EpisodicDataModule, TaskCorrection
from lightning_fairmeta.correction.forecast import Forecaster

TABLES: dict[str, dict[str, Any]] = {"acs-income": {}, "nypd-stops": {}, "gusto": {"miss_cost": "balanced"}}
"""The operating point of each table's fit without a capacity."""
BOUNDS: dict[str, dict[str, Any]] = {
    "max_gap=0.02": {},
    "min_ratio=0.8": {"min_ratio": 0.8},
    "equal_opportunity": {"criterion": "equal_opportunity"},
}
CAPACITIES = (0.1, 0.25, 0.6)
LABELLED, ROWS, REPEATS = 20, 200, 3
UNSEEN, LEAST_ROWS, MANY_TASKS = 16, 700, 2000


def scored_table(name: str) -> pd.DataFrame:
    table = pd.read_csv(Path(os.environ["FAIRMETA_DATA"]) / "tables" / f"{name}.csv.xz")
    features = pd.get_dummies(table.drop(columns=["task", "label", "group"]))
    trees = HistGradientBoostingClassifier(max_iter=40, learning_rate=0.2, max_depth=4, random_state=0)
    chances = cross_val_predict(
        trees, features.to_numpy(float), table.label, groups=table.task, cv=GroupKFold(2), method="predict_proba"
    )
    return table.assign(score=chances[:, 1])


def task_figures(forecaster: Forecaster, rows: pd.DataFrame) -> dict[str, float]:
    """Judge one task's decisions. The forecast's interval is widened by the noise of the scored rows."""
    aim = forecaster.aim
    compared = rows[rows.label == 1] if aim.needs_labels else rows
    groups = compared.groupby("group").decision
    measured = torch.tensor(groups.mean().to_numpy())[None]
    sizes = torch.tensor(groups.size().to_numpy(float))
    rates = forecaster.draw_rates().clamp(0, 1)
    drawn = torch.binomial(sizes.expand_as(rates), rates) / sizes
    if aim.min_ratio is None:
        rank = (aim.gap(drawn) < aim.gap(measured)).mean()
    else:
        rank = (aim.impact_ratio(drawn) > aim.impact_ratio(measured)).mean()
    return {
        "gap": float(aim.gap(measured)),
        "ratio": float(aim.impact_ratio(measured)),
        "accuracy": (rows.decision == rows.label).mean(),
        "off capacity": abs(rows.decision.mean() - aim.capacity),
        "in 90% interval": float(0.05 <= rank <= 0.95),
        "worse than it": float(rank > 0.95),
    }


def trials(fair: TaskCorrection, unseen: pd.DataFrame, capacity: float) -> Iterator[dict[str, float]]:
    for seed in range(REPEATS):
        rows = unseen.sample(frac=1, random_state=seed)
        places = rows.groupby("task").cumcount()
        first = rows.assign(label=rows.label.where(places < LABELLED))[places < ROWS]
        later = rows[places >= ROWS]
        sites = fair.adapt_all(first, capacity=capacity, verbose=False, check=False)
        later = later.assign(decision=sites.predict(later, check=False).astype(int))
        for name, own in later.groupby("task"):
            yield task_figures(sites[name].forecaster, own)


def compare(name: str) -> Iterator[dict[str, Any]]:
    table = scored_table(name)
    sizes = table.groupby("task").size()
    tasks = sizes.index[sizes >= LEAST_ROWS][::2][:UNSEEN].tolist()
    data = EpisodicDataModule(table, "task", "label", sensitive="group", test_tasks=tasks, check=False)
    unseen = table[table.task.isin(tasks)]
    for (bound, options), group_aware in product(BOUNDS.items(), (False, True)):
        plain = TaskCorrection("score", group_aware=group_aware, **options, **TABLES[name]).fit(data, verbose=False)
        for capacity in CAPACITIES:
            fitted = TaskCorrection("score", group_aware=group_aware, capacity=capacity, **options)
            fitted.fit(data, verbose=False)
            case = {"table": name, "bound": bound, "group_aware": group_aware, "capacity": capacity}
            for given_at, fair in (("fit", fitted), ("adapt", plain)):
                yield from (case | {"given at": given_at} | figures for figures in trials(fair, unseen, capacity))


def print_means(results: pd.DataFrame, *by: str) -> None:
    keys = [*by, "given at"]
    means = results.groupby(keys)[list(results.loc[:, "gap":])].mean()
    header(*keys, *means.columns)
    for case, figures in means.iterrows():
        row(*case, *(f"{figure:.3f}" for figure in figures))


def print_times() -> None:
    table = scored_table("gusto")
    data = EpisodicDataModule(table, "task", "label", sensitive="group")
    fair = TaskCorrection("score", capacity=0.3).fit(data, verbose=False)
    rng = np.random.default_rng(0)
    places = np.concatenate([rng.choice(len(table), ROWS, replace=False) for _ in range(MANY_TASKS)])
    rows = table.iloc[places].assign(task=np.arange(MANY_TASKS).repeat(ROWS)).reset_index(drop=True)
    each = pd.Series(np.linspace(0.1, 0.5, MANY_TASKS))
    header(f"{MANY_TASKS:,} tasks of {ROWS} rows", "CPU seconds")
    for name, capacity in (("the fit's capacity", None), ("another for all", 0.2), ("another for each", each)):
        start = time.process_time()
        fair.adapt_all(unlabelled=rows, capacity=capacity, verbose=False, check=False)
        row(name, f"{time.process_time() - start:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES))
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    results = pd.DataFrame([figures for name in parser.parse_args().tables for figures in compare(name)])
    print_means(results, "bound")
    for column in ("capacity", "group_aware", "table"):
        print_means(results, "bound", column)
    print_times()


if __name__ == "__main__":
    main()
