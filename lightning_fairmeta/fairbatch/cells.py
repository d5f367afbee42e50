"""A user's labels and groups, as codes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_fairmeta.errors import InputError, check_aligned, quoted, warn

_MOST_CODES, _LEAST_ROWS_OF_A_CODE = 20, 10


@dataclass(frozen=True)
class CellLayout:
    """The cells, without their rows.

    Attributes:
        labels: Sorted, as the columns of the logits are.
        groups: In the order of their first rows, so that no result depends on their names.
        sizes: (labels, groups), the rows of each cell, or any multiple of that.
        positive: The favourable label's place, or None where there are more than two and none was named.
    """

    labels: list[Any]
    groups: list[Any]
    sizes: np.ndarray
    positive: int | None

    @property
    def natural(self) -> np.ndarray:
        """Each cell's share of the data."""
        return self.sizes / self.sizes.sum()

    def named(self, values: np.ndarray) -> dict[tuple[Any, Any], float]:
        """Give the value of each cell that has rows, by (label, group)."""
        return {(self.labels[y], self.groups[z]): float(values[y, z]) for y, z in np.argwhere(self.sizes > 0)}

    def where(self, chosen: np.ndarray) -> str:
        """Name some cells for a message."""
        return quoted((self.labels[y], self.groups[z]) for y, z in np.argwhere(chosen))

    def check(self, criterion: str) -> None:
        """Refuse cells on which the criterion has no meaning, and name those that are empty."""
        present = self.sizes > 0
        if present.any(0).sum() < 2:
            raise InputError(f"groups holds only {quoted(self.groups)}. A gap needs at least two groups.")
        if self.positive is None and criterion in ("equal_opportunity", "demographic_parity"):
            raise InputError(
                f"criterion={criterion!r} is about one favourable label, but targets holds {len(self.labels)} "
                f"classes: {quoted(self.labels)}. Name it with positive=, or use 'equalized_odds' or 'loss_parity'."
            )
        shared = present.sum(1) >= 2
        if criterion != "loss_parity" and not (shared[self.positive] if "opportunity" in criterion else shared.any()):
            raise InputError(
                f"The (label, group) cells {self.where(~present)} are empty, which leaves criterion={criterion!r} "
                "no two groups to trade rows between. Add such rows, or merge groups."
            )
        if not present.all():
            warn(
                f"The (label, group) cells {self.where(~present)} are empty. They cannot be drawn, and a gap "
                "within a label compares only the groups that have it."
            )


@dataclass(frozen=True)
class Columns:
    """Each row's label and group, as plain values."""

    targets: list[Any]
    groups: list[Any]

    @classmethod
    def read(cls, targets: Any, groups: Any, rows: int | None = None, **beside: Any) -> "Columns":
        """Read sequences, arrays, tensors or frames. Several protected attributes give their intersections.

        ``beside`` names other values of the same rows, such as their features.
        """
        # Several protected columns come as a dict or a list. A long list holds rows.
        listed = enumerate(groups[:_MOST_CODES] if isinstance(groups, list | tuple) else [])
        several = groups.items() if isinstance(groups, Mapping) else listed
        check_aligned(**beside, targets=targets, groups=groups, **{f"groups[{key!r}]": part for key, part in several})
        labels = _values("targets", targets)
        if labels and isinstance(labels[0], tuple):
            raise InputError(f"A row of targets is {labels[0]!r}. Give one label a row; use argmax on one-hot rows.")
        names = _values("groups", groups)
        if len(names) != len(labels) and all(isinstance(name, tuple) and len(name) == len(labels) for name in names):
            names = list(zip(*names, strict=True))
        columns = cls(labels, names)
        columns.check_length(rows)
        for name, values in (("targets", labels), ("groups", names)):
            if missing := {value for value in set(values) if _is_missing(value)}:
                places = [place for place, value in enumerate(values) if value in missing]
                raise InputError(
                    f"{name} has {len(places)} missing values, in rows {quoted(places)}. Drop those rows, or give "
                    "them a value such as 'unknown'."
                )
        _check_binned(names)
        return columns

    def check_length(self, rows: int | None) -> None:
        """Refuse columns that cannot belong to a data set of so many rows, or to each other."""
        if rows is None and len(self.targets) != len(self.groups):
            raise InputError(
                f"targets has {len(self.targets)} values and groups has {len(self.groups)}. Give one of each for "
                "every training row."
            )
        for name, values in (("targets", self.targets), ("groups", self.groups)):
            if rows is not None and len(values) != rows:
                raise InputError(
                    f"{name} has {len(values)} values, but the training data has {rows} rows. Give one for every "
                    f"row, in its order; for a Subset, that is {name}[subset.indices]."
                )

    def distinct(self) -> tuple[list[Any], list[Any]]:
        """Give the labels and the groups that occur, in the order of their first rows."""
        return list(dict.fromkeys(self.targets)), list(dict.fromkeys(self.groups))

    def code(
        self, positive: Any, known: Sequence[tuple[list[Any], list[Any]]] | None = None
    ) -> tuple[CellLayout, np.ndarray]:
        """Give the layout, and each row's place in it once flattened.

        Args:
            known: `distinct` of every process, where they hold different rows.
        """
        known = known or [self.distinct()]
        labels = _sorted_labels({label for names, _ in known for label in names})
        groups = list(dict.fromkeys(group for _, names in known for group in names))
        cells = _codes(self.targets, labels) * len(groups) + _codes(self.groups, groups)
        sizes = np.bincount(cells, minlength=len(labels) * len(groups)).reshape(len(labels), -1)
        return CellLayout(labels, groups, sizes, _find_positive(positive, labels)), cells


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        return value
    return _plain(value[0]) if len(value) == 1 else tuple(map(_plain, value))


def _values(name: str, given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        columns = [_values(name, column) for column in given.values()]
        if len(lengths := {len(column) for column in columns}) > 1:
            raise InputError(f"The columns of {name} have {quoted(sorted(lengths))} values. Give equal lengths.")
        given = list(zip(*columns, strict=True))
    if isinstance(given, str | bytes | set) or not hasattr(given, "__len__") or getattr(given, "ndim", 1) == 0:
        raise InputError(f"{name}={given!r} is no sequence. Give one value for every training row, in their order.")
    if hasattr(given, "columns") and hasattr(given, "to_numpy"):
        given = given.to_numpy()
    values = given.tolist() if hasattr(given, "tolist") else list(given)
    return values if set(map(type, values)) <= {int, float, bool, str} else [_plain(value) for value in values]


def _check_binned(groups: list[Any]) -> None:
    """Refuse a measurement in place of groups, whose cells are too small to show a gap. Whole numbers may be codes."""
    distinct = set(groups)
    for values in map(set, zip(*distinct, strict=False)) if groups and isinstance(groups[0], tuple) else [distinct]:
        if len(values) > _MOST_CODES and all(isinstance(value, int | float) for value in values):
            problem = (
                f"groups holds {len(values):,} different numbers, from {min(values):g} to {max(values):g}, and each "
                "would be a group. Cut a continuous column such as age into a few bands, as with pandas.cut."
            )
            if any(value % 1 for value in values) or len(values) > len(groups) / _LEAST_ROWS_OF_A_CODE:
                raise InputError(problem)
            warn(problem)
        elif len(values) > max(_MOST_CODES, len(groups) / _LEAST_ROWS_OF_A_CODE):
            warn(
                f"groups holds {len(values):,} different values in {len(groups):,} rows, too few rows each to show a "
                "gap. Give the protected groups, not an identifier, a date or a measurement."
            )


def _is_missing(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_missing, value))
    # NaN differs from itself, and pandas' NA answers with NA.
    return value is None or (value == value) is not True


def _sorted_labels(distinct: set[Any]) -> list[Any]:
    try:
        labels = sorted(distinct)
    except TypeError:
        raise InputError(f"targets mixes types that have no order: {quoted(distinct)}. Give one type.") from None
    if len(labels) < 2:
        raise InputError(f"targets holds only {quoted(labels) or 'no value'}. A classifier needs two classes.")
    if len(labels) > 2 and any(isinstance(label, float) and not label.is_integer() for label in labels):
        raise InputError(f"targets holds {quoted(labels)}, which are no classes. FairBatch serves classifiers only.")
    return [int(label) if isinstance(label, float) and label.is_integer() else label for label in labels]


def _codes(values: list[Any], names: list[Any]) -> np.ndarray:
    places = {name: place for place, name in enumerate(names)}
    return np.fromiter(map(places.__getitem__, values), dtype=np.int64, count=len(values))


def _find_positive(positive: Any, labels: list[Any]) -> int | None:
    if positive is None and len(labels) > 2:
        return None
    if positive is None and 1 not in labels:
        raise InputError(f"targets holds {quoted(labels)}. Say which is the favourable label with positive=.")
    wanted = 1 if positive is None else _plain(positive)
    if wanted not in labels:
        raise InputError(f"positive={positive!r} never occurs in targets. Choose among {quoted(labels)}.")
    return labels.index(wanted)
