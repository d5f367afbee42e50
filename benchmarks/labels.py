"""What a new task's labelled rows add, with a head and with a shift alone, and what DecisionPDFM's inner loop adds.

    python -m benchmarks.labels [--parts head inner_loop] [--seeds 21 22 23] [--tables acs-income] [--out build/labels]

Each seed deals the tasks into three folds anew. At each unseen task of 1,000 rows or more, every model adapts to the
same labelled rows and 200 unlabelled ones, and is scored on the same others. Finished folds are kept in ``--out``.
"""

import argparse
import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from pytorch_lightning import Trainer, seed_everything

from benchmarks.steering_streams import FOLDS, LARGE_TASK, scored
from benchmarks.tables import header, row
from lightning_fairmeta import AdaptedModel, DecisionPDFM, EpisodicDataModule, TaskCorrection
from lightning_fairmeta.correction import prior

DRAWS = {"acs-income": 1, "adult-occupation": 3, "nypd-stops-race": 6, "nypd-stops-sex": 6}
"""The draws at each task. A table with few large tasks needs more."""
LABELLED = (0, 20, 100, 500)
UNLABELLED = 200
MOST_SCORED = 1000
STEPS = 1000
# The protocol's condition for a group to count in the true gap.
LEAST_GROUP_ROWS = 5

Models = Iterator[tuple[str, Any]]


def with_and_without_head(earlier: pd.DataFrame, score: str, seed: int) -> Models:
    data = EpisodicDataModule(earlier, "task", "label", sensitive="group", test_tasks=0, seed=seed)
    fair = TaskCorrection(score).fit(data, verbose=False, check=False)
    shift_alone = copy.deepcopy(fair)
    shift_alone.fitted[1].correction.heads.variances.zero_()
    yield "Shift alone", shift_alone
    yield "Head", fair


def one_group_model() -> AbstractContextManager[Any]:
    """Let fits on the same rows share their model of the group, which takes most of a fit's time."""
    fit_group_model = prior.fit_group_model
    fitted = []

    def fit_once(*arguments: Any) -> Any:
        if not fitted:
            fitted.append(fit_group_model(*arguments))
        return fitted[0]

    return patch.object(prior, "fit_group_model", fit_once)


def with_and_without_inner_loop(earlier: pd.DataFrame, score: str, seed: int) -> Models:
    sharing = one_group_model()
    rows = earlier.drop(columns=score)
    for name, steps in {"5 inner steps": 5, "No inner loop": 0}.items():
        seed_everything(seed, verbose=False)
        data = EpisodicDataModule(rows, "task", "label", sensitive="group", test_tasks=0, seed=seed, check=False)
        model = DecisionPDFM(inner_steps=steps)
        with sharing:
            Trainer(accelerator="cpu", max_steps=STEPS, limit_val_batches=0, barebones=True).fit(model, data)
        yield name, model


PARTS = {"head": with_and_without_head, "inner_loop": with_and_without_inner_loop}


def figures(site: AdaptedModel, rows: pd.DataFrame, rng: np.random.Generator) -> dict[str, float]:
    """Return the accuracy, the squared gap less its sampling variance, and whether the site's forecast covers it."""
    decisions = rows["decision"]
    accuracy = {"accuracy": (decisions == rows["label"]).mean()}
    groups = decisions.groupby(rows["group"]).agg(["mean", "size"])
    if len(groups) < 2 or groups["size"].min() < LEAST_GROUP_ROWS:
        return accuracy
    gap = np.ptp(groups["mean"])
    variance = (groups["mean"] * (1 - groups["mean"]) / (groups["size"] - 1)).sum()
    # The forecast is of the true gap, so the scored rows' noise is added to it.
    differences = site.forecaster.draw_rates().diff().flatten().numpy()
    low, high = np.quantile(abs(rng.normal(differences, variance**0.5)), [0.05, 0.95])
    return accuracy | {"squared_gap": gap**2 - variance, "covered": float(low <= gap <= high)}


def records(part: str, name: str, seed: int, fold: int) -> Iterator[dict[str, Any]]:
    """Fit on the other folds, and score each model at each draw of this fold's large tasks."""
    table, (score,) = scored(name, seed)
    is_tested = table["fold"] == fold
    table = table.drop(columns="fold")
    rng = np.random.default_rng([seed, fold])
    draws = {
        f"{task} draw {draw}": (task, rows.sample(frac=1, random_state=rng))
        for task, rows in table[is_tested].groupby("task")
        for draw in range(DRAWS[name])
        if len(rows) >= LARGE_TASK
    }
    if not draws:
        return
    start = UNLABELLED + max(LABELLED)
    given = pd.concat([rows[:start].assign(task=key) for key, (_, rows) in draws.items()], ignore_index=True)
    later = pd.concat(
        [rows[start : start + MOST_SCORED].assign(task=key) for key, (_, rows) in draws.items()], ignore_index=True
    )
    places = given.groupby("task").cumcount()
    for model_name, model in PARTS[part](table[~is_tested], score, seed):
        for count in LABELLED:
            labelled = given[places.between(UNLABELLED, UNLABELLED + count - 1)] if count else None
            unlabelled = given[places < UNLABELLED].drop(columns="label")
            sites = model.adapt_all(labelled, unlabelled, verbose=False, check=False)
            decided = later[["task", "group", "label"]].assign(decision=sites.predict(later, check=False).astype(int))
            for key, rows in decided.groupby("task"):
                task, _ = draws[key]
                found = figures(sites[key], rows, rng)
                yield {"table": name, "seed": seed, "task": task, "model": model_name, "labelled": count} | found


def report(results: pd.DataFrame) -> None:
    """Print means over tasks for each table and for all. The gain's standard error is over the tasks."""
    first, second = results["model"].unique()
    keys = ["labelled", "model", "table", "task"]
    of_tasks = results.groupby(keys)[["accuracy", "squared_gap", "covered"]].mean().unstack("model")
    print(f"\nSeeds {results['seed'].unique().tolist()}. Each cell has {first!r}, and then {second!r}.")
    header("Table", "Labelled rows", "Accuracy", "Gain", "True gap", "90% interval held")
    tables = [("All", of_tasks), *of_tasks.groupby("table")]
    for (name, of_table), count in product(tables, LABELLED):
        tasks = of_table.loc[count]
        means = tasks.mean().unstack()[[first, second]]
        gains = tasks["accuracy", second] - tasks["accuracy", first]
        row(
            f"{name} ({len(tasks)} tasks)",
            count,
            ", ".join(f"{value:.3f}" for value in means.loc["accuracy"]),
            f"{gains.mean():+.4f} ± {gains.sem():.4f}",
            ", ".join(f"{max(value, 0) ** 0.5:.3f}" for value in means.loc["squared_gap"]),
            ", ".join(f"{value:.0%}" for value in means.loc["covered"]),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    parser.add_argument("--tables", nargs="+", choices=DRAWS, default=list(DRAWS))
    parser.add_argument("--out", type=Path, default=Path("build/labels"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        results = []
        for seed, name, fold in product(arguments.seeds, arguments.tables, range(FOLDS)):
            path = arguments.out / f"{part}-{name}-{seed}-{fold}.json"
            if not path.exists():
                pd.DataFrame(records(part, name, seed, fold)).to_json(path, orient="records")
            results.append(pd.read_json(path))
        report(pd.concat(results))


if __name__ == "__main__":
    main()
