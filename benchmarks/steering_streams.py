"""The streams behind `benchmarks.steering`: two years of rows at a site, drawn from tasks that the fit did not see."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from lightning_fairmeta import EpisodicDataModule, TaskCorrection

FOLDS = 3
"""The tasks of fold 0 served to tune the steering, and those of the others measure it."""
MONTHS = 24
ROWS = 200
DRIFTS = ("none", "gradual", "jump")
JUMP_MONTH = 4
JUMP = 0.25
"""In logits, or for a number in standard deviations of the label. Adapting once then leaves a mean gap near 0.05."""
LARGE_TASK = 1000
"""Streams come from tasks of so many rows. In a table that has none, they come from those of `SMALL_TASK` rows."""
SMALL_TASK = 150
TABLES = {
    "acs-income": ("acs-income", ["group"]),
    "adult-occupation": ("adult-occupation", ["group"]),
    "nypd-stops-race": ("nypd-stops", ["group"]),
    "nypd-stops-sex": ("nypd-stops", ["sex"]),
    "stroke-hospitals": ("stroke-hospitals", ["group"]),
    "acs-income-four": ("acs-income", ["group", "born_abroad"]),
    "crash-injuries": ("crash-injuries", ["group"]),
    "salaries": ("salaries", ["group"]),
}
"""The file of each table, and the columns whose intersections are its groups."""
TARGET_TYPES: dict[str, Any] = {"crash-injuries": "multiclass", "salaries": "continuous"}


@cache
def _read(name: str) -> pd.DataFrame:
    file, protected = TABLES[name]
    if file == "adult-occupation":
        adult = EpisodicDataModule(file).task_table
        table = adult.frame.rename(columns={"occupation": "task", "sex": "group"})
        table = table[["task", "group", *adult.kinds]].assign(label=adult.targets.astype(int))
    else:
        table = pd.read_csv(Path(os.environ["FAIRMETA_DATA"]) / "tables" / f"{file}.csv.xz")
    table = table.dropna(subset=["task", *protected])
    groups = table[protected].astype(str).agg(" ".join, axis=1)
    return table.drop(columns={"group", *protected}).assign(group=groups).reset_index(drop=True)


@cache
def scored(name: str, seed: int = 0) -> tuple[pd.DataFrame, list[str]]:
    """Return a table with each task's ``fold``, and the columns of its scores by trees that did not see that fold."""
    table = _read(name)
    features = table.drop(columns=["task", "label", "group"])
    features = features.astype(dict.fromkeys(features.select_dtypes(exclude="number"), "category"))
    tasks, _ = pd.factorize(table["task"])
    folds = np.random.default_rng(seed).permutation(tasks.max() + 1)[tasks] % FOLDS
    is_number = table["label"].dtype == float
    parts = []
    for fold in range(FOLDS):
        held_out = folds == fold
        estimator = HistGradientBoostingRegressor if is_number else HistGradientBoostingClassifier
        trees = estimator(max_iter=60, max_leaf_nodes=8, random_state=0)
        trees.fit(features[~held_out], table["label"][~held_out])
        scores = (trees.predict if is_number else trees.decision_function)(features[held_out])
        parts.append(pd.DataFrame(scores, table.index[held_out]).add_prefix("score_"))
    scores = pd.concat(parts)
    return table.join(scores).assign(fold=folds), list(scores)


def fitted(name: str, fold: int, **options: Any) -> TaskCorrection:
    """Fit a correction on the other folds."""
    table, scores = scored(name)
    earlier = table[table["fold"] != fold].drop(columns="fold")
    target_type = TARGET_TYPES.get(name, "binary")
    data = EpisodicDataModule(earlier, "task", "label", sensitive="group", test_tasks=0, target_type=target_type)
    return TaskCorrection(scores if len(scores) > 1 else scores[0], **options).fit(data, verbose=False)


@dataclass(frozen=True)
class Streams:
    """Each stream draws from one task of a fold, with replacement.

    A third stay as they are. A third turn into a second task, evenly over the two years. In the others one group's
    scores rise by ``jump`` from `JUMP_MONTH` on, while its labels stay.

    Attributes:
        pool: The rows of those tasks, sorted by task.
        plan: Each stream's ``drift``, its ``first`` and ``second`` task, and the group that ``jumps``.
    """

    pool: pd.DataFrame
    plan: pd.DataFrame
    score: str
    jump: float

    @classmethod
    def of(cls, name: str, fold: int, repeats: int, jump: float, generator: np.random.Generator) -> "Streams":
        """Give each task of a fold so many streams of each kind of drift."""
        table, scores = scored(name)
        sizes = table.groupby("task")["task"].transform("size")
        is_large = sizes >= (LARGE_TASK if sizes.max() >= LARGE_TASK else SMALL_TASK)
        pool = table[(table["fold"] == fold) & is_large].drop(columns="fold")
        pool = pool.assign(task=pd.factorize(pool["task"])[0]).sort_values("task", kind="stable", ignore_index=True)
        tasks = pool["task"].nunique()
        first = np.arange(tasks).repeat(repeats * len(DRIFTS))
        count = len(first)
        plan = {
            "drift": np.resize(DRIFTS, count),
            "first": first,
            "second": (first + generator.integers(1, tasks, size=count)) % tasks,
            "jumps": generator.choice(sorted(pool["group"].unique()), count),
        }
        return cls(pool, pd.DataFrame(plan), scores[0], jump)

    @property
    def unit(self) -> float | None:
        """The standard deviation of a label that is a number."""
        labels = self.pool["label"]
        return labels.std() if labels.dtype == float else None

    def draw(self, month: int, sizes: np.ndarray | int, generator: np.random.Generator) -> pd.DataFrame:
        """Return so many rows of each stream in a month, with the stream as their task. Month 0 is for adapting."""
        plan = self.plan.loc[self.plan.index.repeat(sizes)]
        has_turned = (plan["drift"] == "gradual") & (generator.random(len(plan)) < month / MONTHS)
        tasks = np.where(has_turned, plan["second"], plan["first"])
        lengths = np.bincount(self.pool["task"])
        places = (lengths.cumsum() - lengths)[tasks] + generator.integers(lengths[tasks])
        rows = self.pool.iloc[places].assign(task=plan.index).reset_index(drop=True)
        if month >= JUMP_MONTH:
            has_jumped = (plan["drift"] == "jump").to_numpy() & (rows["group"] == plan["jumps"].to_numpy())
            rows[self.score] += self.jump * (self.unit or 1) * has_jumped
        return rows
