"""Each row's label and group, by the codebook. A value is named as its first row spells it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import MISSING, UNKNOWN_GROUP, code_columns, matching, normalise
from lightning_fairmeta.errors import InputError, check_aligned, quoted, warn
from lightning_fairmeta.features.dataset_columns import MOST_COLUMNS, from_dataset, plain, plain_values
from lightning_fairmeta.processes import Processes

WAY_OUT = "Give forward= a function of (module, batch) that returns the logits, or the name of such a method."
IGNORED = -100
"""The label of rows that torch's losses leave out."""
_MOST_CODES = 20
_LEAST_ROWS_OF_A_CODE = 10


def _parts(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _code(values: Iterable[Any], missing: Collection[str] = ()) -> np.ndarray:
    """Number values, or tuples of them, in the order of their first rows. Null and ``missing`` ones get -1."""
    rows, cells = pd.factorize(np.fromiter(values, dtype=object))
    width = max(map(len, map(_parts, cells)), default=1)
    padded = [(*parts, *[""] * (width - len(parts))) for parts in map(_parts, cells)]
    by_key = code_columns(pd.DataFrame(padded, columns=range(width), dtype=object), range(width), missing).codes
    by_first_row, _ = pd.factorize(np.where(by_key >= 0, by_key, np.nan))
    return np.append(by_first_row, -1)[rows]


def distinct(values: Sequence[Any]) -> list[Any]:
    """Return the first spelling of each value that is not null.

    >>> distinct(["M", "f", None, "m ", "F"])
    ['M', 'f']
    """
    cells = list(dict.fromkeys(values))
    codes, firsts = np.unique(_code(cells), return_index=True)
    return [cells[first] for first in firsts[codes >= 0]]


def places(values: Sequence[Any], names: Sequence[Any]) -> np.ndarray:
    """Return each value's place among some `distinct` names, or -1."""
    codes = _code([*names, *values])[len(names) :]
    return np.where(codes < len(names), codes, -1)


def outside(values: Sequence[Any], names: Sequence[Any]) -> list[Any]:
    """Return the values that are not among some `distinct` names."""
    return distinct([*names, *values])[len(names) :]


class Codes(dict[Any, int]):
    """A cache of `places`, since each batch brings the same few values."""

    def __init__(self, names: Sequence[Any]) -> None:
        self.names = list(names)

    def __missing__(self, value: Any) -> int:
        self[value] = int(places([value], self.names)[0])
        return self[value]

    def of(self, values: Sequence[Any]) -> np.ndarray:
        return np.fromiter(map(self.__getitem__, values), int, len(values))


class LabelCodes:
    """Maps labels to a model's outputs: one label of some classes, or several independent ones of 0 and 1.

    Attributes:
        names: The classes, in the order of the logits.
        outputs: The name of each independent label, or one empty name.
    """

    def __init__(self, names: Sequence[Any], outputs: Sequence[str] = ("",)) -> None:
        self.names = list(names)
        self.outputs = list(outputs)
        self._codes = Codes(names)
        # Batches may hold a label one-hot, or the number of one that is named in words.
        numbers = range(len(names))
        self._codes.update({tuple(int(other == place) for other in numbers): place for place in numbers})
        if (places(numbers, names) < 0).all():
            self._codes.update(zip(numbers, numbers, strict=True))

    @classmethod
    def found_in(cls, targets: Sequence[Any], classes: Sequence[Any] | None, keys: Sequence[Any] = ()) -> "LabelCodes":
        """Take the classes from the labels that occur. ``keys`` may name the independent ones."""
        if targets and isinstance(targets[0], tuple):
            width = len(targets[0])
            return cls([0, 1], [str(key) for key in (keys if len(keys) == width else range(width))])
        return cls(ordered_labels([target for target in dict.fromkeys(targets) if target != IGNORED], classes))

    def of(self, targets: Sequence[Any]) -> np.ndarray:
        """Return the labels' places as (rows, outputs), with -1 for those that the loss leaves out."""
        values = targets
        if len(self.outputs) > 1:
            # NaN, which is not equal to itself, becomes None.
            values = [part if part == part else None for row in targets for part in _parts(row)]
        codes = self._codes.of(values)
        if unknown := {values[place] for place in np.flatnonzero(codes < 0).tolist()} - {IGNORED, None}:
            raise InputError(
                f"Some rows have the labels {quoted(unknown)}, but training has {quoted(self.names)}. Give each row "
                "one of those or -100, neither mixed nor smoothed, or name the model's classes with classes=."
            )
        return codes.reshape(len(targets), len(self.outputs))

    def split(self, logits: np.ndarray, rows: int) -> list[np.ndarray]:
        """Return each output's logits as (rows, 1) or (rows, classes), and refuse any other shape."""
        if len(self.outputs) > 1:
            count = len(self.outputs)
            shapes: list[tuple[int, ...]] = [(rows, count)]
        else:
            count = len(self.names)
            shapes = [(rows,), (rows, 1), (rows, 2)] if count == 2 else [(rows, count)]
        is_squeezed = rows == 1 and (1, *logits.shape) in shapes
        if logits.shape not in shapes and not is_squeezed:
            raise InputError(
                f"The logits of {rows} rows have shape {logits.shape}, but the {count} labels in targets need "
                f"{' or '.join(map(str, shapes))}. If the model has further classes, name them all with classes=, and "
                f"if it has several independent labels, give them all as targets. {WAY_OUT}"
            )
        return np.split(logits.reshape(rows, -1), len(self.outputs), axis=1)


@dataclass(frozen=True)
class TrainingRows:
    """Each row's label and group, as plain values. A group that is not known is None.

    Attributes:
        order: The labels in the order of a pandas Categorical, if they came as one.
    """

    targets: list[Any]
    groups: list[Any]
    order: list[Any] | None = None

    @classmethod
    def read(cls, targets: Any, groups: Any, rows: int | None = None, **beside: Any) -> "TrainingRows":
        """Read sequences, arrays, tensors or frames. Several protected attributes give their intersections.

        ``beside`` names other values of the same rows, such as their features.
        """
        check_aligned(**beside, targets=targets, **group_columns("groups", groups))
        labels = read_labels("targets", targets)
        categories = getattr(getattr(targets, "dtype", None), "categories", None)
        order = None if categories is None else distinct(categories[categories.isin(labels)].tolist())
        training_rows = cls(labels, read_groups("groups", groups, len(labels)), order)
        check_groups(training_rows.groups, len(training_rows.groups))
        if rows is not None:
            training_rows.check_length(rows)
        elif len(labels) != len(training_rows.groups):
            raise InputError(
                f"targets has {len(labels)} values and groups has {len(training_rows.groups)}. Give one of each for "
                "every training row."
            )
        return training_rows

    @classmethod
    def of_dataset(cls, targets: Any, groups: Any, data: Any) -> "TrainingRows":
        """Read the labels and groups that `FairBatch`'s arguments give or name for a data set."""
        return cls.read(from_dataset("targets", targets, data), from_dataset("groups", groups, data), len(data))

    @property
    def has_several_labels(self) -> bool:
        return bool(self.targets) and isinstance(self.targets[0], tuple)

    def check_length(self, rows: int) -> None:
        """Refuse labels or groups that cannot belong to a data set of so many rows."""
        check_length("targets", self.targets, rows, "training")
        check_length("groups", self.groups, rows, "training")


def group_columns(name: str, groups: Any) -> dict[str, Any]:
    """Name the protected columns for `check_aligned`. Several come as a dict or a list."""
    if isinstance(groups, list | tuple):
        groups = dict(enumerate(groups[:MOST_COLUMNS]))
    if isinstance(groups, Mapping):
        return {f"{name}[{key!r}]": column for key, column in groups.items()}
    return {name: groups}


def check_length(name: str, values: list[Any], rows: int, split: str) -> None:
    """Refuse values that are not one for each row."""
    if len(values) != rows:
        raise InputError(
            f"{name} has {len(values)} values, but the {split} data has {rows} rows. Give one for every "
            f"row, in its order; for a Subset, that is {name}[subset.indices], or the name of a column."
        )


def are_independent(labels: Sequence[Any]) -> bool:
    """Say whether tuples hold several labels of 0 and 1, and are no one-hot form of a single one."""
    rows = set(labels)
    are_binary = all(part in (0, 1, IGNORED, None) or part != part for row in rows for part in _parts(row))
    return are_binary and len(set(map(len, map(_parts, rows)))) == 1 and any(row.count(1) != 1 for row in rows)


def read_labels(name: str, given: Any) -> list[Any]:
    """Return each row's label, or a tuple of its independent labels, and refuse any that is null."""
    labels = plain_values(name, given)
    if labels and isinstance(labels[0], tuple) and not are_independent(labels):
        raise InputError(
            f"A row of {name} is {labels[0]!r}. Give one label a row, or several independent ones of 0 and 1; use "
            "argmax on one-hot rows."
        )
    null = np.flatnonzero(pd.isna(np.fromiter(labels, dtype=object)))
    if len(null):
        raise InputError(f"{name} has {len(null)} missing values, in rows {quoted(null)}. Drop those rows.")
    return labels


def read_groups(name: str, given: Any, rows: int) -> list[Any]:
    """Return one group for each of so many rows, or None where any of its columns is not known."""
    spelled = plain_values(name, given)
    if len(spelled) != rows and all(isinstance(column, tuple) and len(column) == rows for column in spelled):
        spelled = list(zip(*spelled, strict=True))
    codes = _code(spelled, UNKNOWN_GROUP)
    groups = [None if code < 0 else group for code, group in zip(codes.tolist(), spelled, strict=True)]
    left_out = {part for row in np.flatnonzero(codes < 0) for part in _parts(spelled[row]) if isinstance(part, str)}
    if "NA" in left_out:
        warn(
            f"Rows with 'NA' in {name} have no group, and are not measured. Rename a group of that name, or give None."
        )
    return groups


def check_groups(groups: Sequence[Any], rows: int) -> None:
    """Refuse a measurement or an identifier in place of groups, whose cells are too small to show a gap."""
    for column in zip(*map(_parts, distinct(groups)), strict=False):
        _check_group_values(set(column), rows)


def _check_group_values(values: set[Any], rows: int) -> None:
    too_many = len(values) > max(_MOST_CODES, rows / _LEAST_ROWS_OF_A_CODE)
    are_numbers = len(values) > _MOST_CODES and all(isinstance(value, int | float) for value in values)
    if are_numbers and (too_many or any(value % 1 for value in values)):
        raise InputError(
            f"groups holds {len(values):,} different numbers, from {min(values):g} to {max(values):g}, and each "
            "would be a group. Cut a continuous column such as age into a few bands, as with pandas.cut."
        )
    if too_many:
        raise InputError(
            f"groups holds {len(values):,} different values in {rows:,} rows, too few rows each to show a gap. Give "
            "the protected groups, not an identifier or a date, and merge rare ones."
        )
    if {-1, 0} <= values:
        warn("-1 counts as a group in groups. If it means that the group is not known, give None or NaN.")


def spellings(values: Sequence[Any], processes: Processes) -> list[Any]:
    """Return each spelling that occurs on any process, in the order of their first rows."""
    return [value for of_process in processes.gather(list(dict.fromkeys(values))) for value in of_process]


def ordered_labels(targets: Sequence[Any], classes: Sequence[Any] | None) -> list[Any]:
    """Return the labels in the order of the model's outputs: that of ``classes``, or else sorted."""
    if targets and isinstance(targets[0], tuple):
        raise InputError(
            "targets has several labels for each row, which no choice of rows can serve. Give one label, or use the "
            "FairBatch callback without lever='sampling'."
        )
    found = distinct(targets)
    if classes is not None and (unnamed := outside(found, classes)):
        raise InputError(f"targets holds {quoted(unnamed)}, but classes= names only {quoted(classes)}.")
    labels = _sorted_labels(found, set(targets)) if classes is None else list(classes)
    if len(found) < 2:
        raise InputError(
            f"targets holds only {quoted(found) or 'no value'}. A classifier needs two classes, not one class."
        )
    if len(labels) > 2 and any(isinstance(label, float) and not label.is_integer() for label in labels):
        raise InputError(f"targets holds {quoted(labels)}, which are no classes. FairBatch serves classifiers only.")
    return [int(label) if isinstance(label, float) and label.is_integer() else label for label in labels]


def _sorted_labels(labels: list[Any], spelled: set[Any]) -> list[Any]:
    if missing := [label for label, code in zip(labels, _code(labels, MISSING), strict=True) if code < 0]:
        raise InputError(
            f"targets holds {quoted(missing)}, which means that a label is missing. Drop those rows or, if it is a "
            "class, rename it."
        )
    try:
        ordered = sorted(spelled)
    except TypeError:
        raise InputError(f"targets mixes types that have no order: {quoted(spelled)}. Give one type.") from None
    # Where a label has several spellings, the one that happens to come first must not decide the order.
    return ordered if len(ordered) == len(labels) else sorted(labels, key=normalise)


def find_positive(positive: Any, labels: list[Any]) -> int | None:
    """Return the favourable label's place, or None where there are more than two and none is named."""
    if positive is None and len(labels) > 2:
        return None
    if positive is None and 1 not in labels:
        raise InputError(f"targets holds {quoted(labels)}. Say which is the favourable label with positive=.")
    keys = [normalise(label) for label in labels]
    found = matching(1 if positive is None else plain(positive), keys)
    if not found:
        raise InputError(f"positive={positive!r} never occurs in targets. Choose among {quoted(labels)}.")
    return keys.index(found[0])
