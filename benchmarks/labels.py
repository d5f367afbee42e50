"""What a new task's labelled rows add to DecisionPDFM, and what its unlabelled rows add.

    python -m benchmarks.labels [--seeds 21 22 23]

One trained model is adapted to each unseen occupation of Adult in several ways, and all are scored on the same rows.
"""

import argparse
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from pytorch_lightning import Trainer, seed_everything

from benchmarks.tables import header, row
from lightning_fairmeta import DecisionPDFM, EpisodicDataModule

DATA, FOLDS, STEPS, DRAWS = "adult-occupation", 3, 1000, 3
LABELLED, MOST_SCORED = 20, 1500
# The protocol's conditions for a task to be tested, and for a group to count in the true gap.
LEAST_TASK_ROWS, LEAST_GROUP_ROWS = 30, 5


def figures(decisions: pd.Series, rows: pd.DataFrame) -> dict[str, float]:
    """Give the accuracies, and the squared parity gap less its sampling variance."""
    right = decisions == rows["income"]
    groups = (decisions == ">50K").groupby(rows["sex"]).agg(["mean", "size"])
    variance = (groups["mean"] * (1 - groups["mean"]) / (groups["size"] - 1)).sum()
    measurable = len(groups) == 2 and groups["size"].min() >= LEAST_GROUP_ROWS
    return {
        "accuracy": right.mean(),
        "balanced_accuracy": right.groupby(rows["income"]).mean().mean(),
        "squared_gap": np.ptp(groups["mean"]) ** 2 - variance if measurable else np.nan,
    }


def adaptations(model: DecisionPDFM, rows: pd.DataFrame, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    """Draw a task's rows once, and score each way of adapting to them."""
    rows = rows.sample(frac=1, random_state=rng)
    middle = (len(rows) + LABELLED) // 2
    labelled, unlabelled = rows[:LABELLED], rows[LABELLED:middle].drop(columns="income")
    scored = rows[middle : middle + MOST_SCORED]
    ways = {
        "None": (None, None),
        f"{LABELLED} labelled rows": (labelled, None),
        "The unlabelled rows": (None, unlabelled),
        "Both": (labelled, unlabelled),
    }
    for way, given in ways.items():
        yield {"way": way, **figures(model.adapt(*given).predict(scored), scored)}


def records(seed: int) -> Iterator[dict[str, Any]]:
    """Cross-validate over the tasks."""
    rng, sizes = np.random.default_rng(seed), EpisodicDataModule(DATA).describe().set_index("task")["rows"]
    for tested in np.array_split(rng.permutation(sizes.index[sizes >= LEAST_TASK_ROWS]), FOLDS):
        seed_everything(seed, verbose=False)
        data, model = EpisodicDataModule(DATA, test_tasks=list(tested), seed=seed), DecisionPDFM()
        Trainer(accelerator="cpu", max_steps=STEPS, limit_val_batches=0, barebones=True).fit(model, data)
        for task in tested:
            for _ in range(DRAWS):
                yield from adaptations(model, data.rows_of(task), rng)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    seeds = parser.parse_args().seeds
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    results = pd.DataFrame([record for seed in seeds for record in records(seed)])
    header("Rows given to `adapt`", "Accuracy", "Balanced accuracy", "True gap")
    for way, means in results.groupby("way", sort=False).mean().iterrows():
        true_gap = max(means["squared_gap"], 0) ** 0.5
        row(way, *(f"{figure:.3f}" for figure in (means["accuracy"], means["balanced_accuracy"], true_gap)))


if __name__ == "__main__":
    main()
