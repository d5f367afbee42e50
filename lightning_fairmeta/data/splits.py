"""Which tasks train, validate and test."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from lightning_fairmeta.core.codebook import as_list, joint_key, normalise
from lightning_fairmeta.data.table import TaskTable
from lightning_fairmeta.errors import InputError, quoted, warn

SPLITS = ("train", "val", "test")
LEFT_OUT = "left out"
HeldOut = float | Sequence[Any]

ROWS_TO_JUDGE = 30


def check_held_out(name: str, value: HeldOut) -> None:
    """Refuse what is neither a share, a count nor names."""
    if isinstance(value, Real) and not isinstance(value, bool):
        if 0 <= float(value) < 1 or (float(value) >= 1 and float(value).is_integer()):
            return
    elif value is not None and not isinstance(value, bool):
        return
    raise InputError(f"{name}={value!r} is neither a share below 1, a whole number of tasks, nor a list of names.")


def held_out_count(share_or_count: float, total: int, least: int) -> int:
    """Return how many of ``total`` to hold out: a count as it is, or for a share at least ``least``."""
    if 0 < share_or_count < 1:
        return max(least, round(share_or_count * total))
    return int(share_or_count)


def is_mixed(counts: np.ndarray) -> np.ndarray:
    """Say which tasks, from counts of (task, label, group), hold two groups or more."""
    return (counts.sum(1) > 0).sum(1) >= 2


def can_be_judged(counts: np.ndarray) -> np.ndarray:
    """Say which tasks are large and mixed enough to show a gap."""
    return (counts.sum((1, 2)) >= ROWS_TO_JUDGE) & is_mixed(counts)


def split_tasks(table: TaskTable, val_tasks: HeldOut, test_tasks: HeldOut, min_rows: int, seed: int) -> np.ndarray:
    """Return each task's split. It depends on the tasks' names and counts, not on the order of the rows."""
    usable = table.counts.sum((1, 2)) >= min_rows
    splits = np.where(usable, "train", LEFT_OUT).astype(object)
    wishes = {"test": test_tasks, "val": val_tasks}
    for split, wish in wishes.items():
        if not isinstance(wish, Real):
            for task in find_tasks(table, wish, f"{split}_tasks"):
                if splits[task] != "train":
                    why = f"has fewer than min_rows={min_rows} rows" if not usable[task] else "is a test task too"
                    raise InputError(f"{split}_tasks names {table.task_names[task]!r}, which {why}. Name another.")
                splits[task] = split

    # A held-out task that cannot show a gap would make the model look fair, so those that can come first.
    order = np.random.default_rng(seed).permutation(len(splits))
    order = order[np.argsort(~can_be_judged(table.counts)[order], kind="stable")]
    order = order[splits[order] == "train"]
    # Training needs a task with two groups as well.
    reserved = order[is_mixed(table.counts)[order]][-1:]
    free = [task for task in order if task not in reserved] + list(reserved)
    for split, wish in wishes.items():
        if isinstance(wish, Real):
            count = held_out_count(float(wish), usable.sum(), least=1)
            if count > len(free):
                raise _too_few(table, splits, f"{split}_tasks={wish!r} asks for more than are left")
            splits[free[:count]] = split
            free = free[count:]
    return splits


def find_tasks(table: TaskTable, names: Any, argument: str) -> list[int]:
    """Return the codes of the tasks that an argument names."""
    places = {normalise(name): place for place, name in enumerate(table.task_names)}
    places |= {key: place for place, key in enumerate(table.task_keys)}
    if unknown := [name for name in as_list(names) if joint_key(name) not in places]:
        raise InputError(f"{argument} names {quoted(unknown)}, but the tasks are {quoted(table.task_names, 20)}.")
    return sorted({places[joint_key(name)] for name in as_list(names)})


def _too_few(table: TaskTable, splits: np.ndarray, problem: str) -> InputError:
    usable = [name for name, split in zip(table.task_names, splits, strict=True) if split != LEFT_OUT]
    return InputError(
        f"Too few tasks: {quoted(table.roles.task)} gives {len(usable)} with at least min_rows rows "
        f"({quoted(usable) or 'none'}), and {problem}. Lower val_tasks and test_tasks, or check task=."
    )


def check_training_tasks(table: TaskTable, splits: np.ndarray) -> None:
    """Refuse a split from which no fair classifier can be learned."""
    training = splits == "train"
    if not training.any():
        raise _too_few(table, splits, "none is left to train on")
    if not (training & is_mixed(table.counts)).any():
        raise InputError(
            f"Every training task holds only one group of {quoted(table.roles.sensitive)}, so no gap can be "
            "measured within a task. Check sensitive= and task=, or hold out other tasks."
        )
    present = table.counts[training].any((0, 2))
    if present.sum() < min(2, len(present)):
        raise InputError(
            f"The training tasks hold only one class of {table.roles.target!r}. Hold out other tasks, or change seed=."
        )
    if absent := [name for name, there in zip(table.labels.class_names, present, strict=True) if not there]:
        warn(f"No training task has the class {quoted(absent)}, so the model cannot learn it. Check its spelling.")
