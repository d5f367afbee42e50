"""N-way tasks from a data set of many classes. They are drawn once, as a table of tasks like any other."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import CodedColumn, as_list, code_column, digest, normalise, places_by_code
from lightning_fairmeta.data.splits import SPLITS, HeldOut, held_out_count
from lightning_fairmeta.data.table import TaskTable
from lightning_fairmeta.errors import InputError, check_counts, quoted, warn
from lightning_fairmeta.features.checks import warn_left_out
from lightning_fairmeta.labels import ClassLabel
from lightning_fairmeta.tables import limits

_TASKS = {"train": 5000, "val": 100, "test": 300}
# The usual benchmarks score this many rows of each class.
_SCORED = 15
_MOST_ROWS = 2_000_000


class WaysTable(TaskTable):
    """N-way tasks, indexed by each row's item of the data set. A model remembers their classes in place of tasks."""

    splits_are_fixed = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.positions = self.frame.index.to_numpy()

    def hashes(self, tasks: Iterable[int]) -> dict[str, Any]:
        names = self.frame["class"][np.isin(self.tasks, list(tasks))].unique()
        return {digest(normalise(name)): name for name in names}


def ways_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that N-way episodes have, and refuse others."""
    fixed = {"target_type": ClassLabel.name, "balance_classes": True}
    for name, value in fixed.items():
        if options.get(name, value) != value:
            raise InputError(f"N-way episodes have {name}={value!r}. Leave it out, or give tasks=.")
    return fixed


def draw_tasks(
    items: pd.DataFrame, ways: int, shots: int, val_tasks: HeldOut, test_tasks: HeldOut, seed: int
) -> tuple[pd.DataFrame, dict[str, list[Any]]]:
    """Return the rows of a `WaysTable`, from each item's ``targets`` and ``groups``, and each split's tasks."""
    check_counts(2, ways=ways)
    limits.check_limit(ways, limits.CLASSES, "ways", "Give fewer.")
    classes = code_column(items["targets"])
    usable = (classes.codes >= 0) & (code_column(items["groups"]).codes >= 0)
    if not usable.all():
        warn_left_out(items.index[~usable], ["targets", "groups"])
    members = places_by_code(np.where(usable, classes.codes, -1), len(classes.keys))[1:]
    large = [code for code in range(len(classes.keys)) if len(members[code]) >= 2 * shots]
    if small := [classes.names[code] for code in np.setdiff1d(range(len(classes.keys)), large)]:
        warn(f"The classes {quoted(small)} have fewer than {2 * shots} items, twice shots, and are left out.")
    splits = _split_classes(classes, large, ways, {"test": test_tasks, "val": val_tasks}, seed)

    rows = shots + max(_SCORED, 2 * shots)
    parts = []
    names = {}
    for split, pool in splits.items():
        generator = np.random.default_rng([seed, SPLITS.index(split)])
        count = min(_TASKS[split], max(1, _MOST_ROWS // (ways * rows))) if pool else 0
        names[split] = [f"{split} {number}" for number in range(count)]
        for task in names[split]:
            for way, code in enumerate(generator.choice(pool, ways, replace=False)):
                parts.append((task, way, generator.choice(members[code], min(rows, len(members[code])), replace=False)))
    tasks, targets, chosen = zip(*parts, strict=True)
    sizes = list(map(len, chosen))
    table = items.iloc[np.concatenate(chosen)].rename(columns={"targets": "class"})
    return table.assign(tasks=pd.Categorical(tasks).repeat(sizes), targets=np.repeat(targets, sizes)), names


def _split_classes(
    classes: CodedColumn, usable: list[int], ways: int, wishes: dict[str, HeldOut], seed: int
) -> dict[str, list[int]]:
    """Divide classes as `split_tasks` does tasks. A share gives at least ``ways`` of them."""
    free = np.random.default_rng(seed).permutation(usable).tolist()
    splits = {}
    # Named classes come first, so that no share takes them.
    for split, wish in sorted(wishes.items(), key=lambda pair: isinstance(pair[1], Real)):
        if isinstance(wish, Real):
            splits[split] = free[: held_out_count(float(wish), len(usable), least=ways)]
        else:
            codes = {classes.keys[code]: code for code in free}
            if unknown := [name for name in as_list(wish) if normalise(name) not in codes]:
                raise InputError(f"{split}_tasks names {quoted(unknown)}, but no such class is left to hold out.")
            splits[split] = sorted({codes[normalise(name)] for name in as_list(wish)})
        free = [code for code in free if code not in splits[split]]
    splits["train"] = free
    if len(free) < ways or any(0 < len(pool) < ways for pool in splits.values()):
        counts = ", ".join(f"{len(splits[split])} for {split}" for split in SPLITS)
        raise InputError(
            f"Too few classes: {len(usable)} have enough items, which gives {counts}, but each needs ways={ways}. "
            "Lower ways, or change val_tasks and test_tasks, which count classes here and may be 0."
        )
    return splits
