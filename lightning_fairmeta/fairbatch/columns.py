"""A user's labels and groups: finding them in a data set, and reading them as plain values."""

import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lightning_fairmeta.errors import InputError, check_aligned, quoted, warn

_MOST_CODES, _LEAST_ROWS_OF_A_CODE = 20, 10
_ITEMS_TO_COMPARE = 8
_MAYBE_MISSING = {"", "?", "unknown", "missing", "n/a", "na", "nan", "none", "null"}


def from_dataset(argument: str, given: Any, dataset: Any) -> Any:
    """Give the values that an argument stands for: those of a column, of several, of a function, or itself."""
    if callable(given):
        return given(dataset)
    if isinstance(given, list | tuple) and 0 < len(given) <= _MOST_CODES and len(given) != len(dataset):
        named = [_column(dataset, name) if isinstance(name, str) else None for name in given]
        return given if any(column is None for column in named) else dict(zip(given, named, strict=True))
    if not isinstance(given, str | int) or isinstance(given, bool):
        _check_order(argument, given, dataset)
        return given
    if (column := _column(dataset, given)) is not None:
        return column.reset_index(drop=True) if hasattr(column, "iloc") else column
    try:
        function = pkgutil.resolve_name(given if isinstance(given, str) and {*given} & {*".:"} else "")
    except (ValueError, ImportError, AttributeError) as error:
        item = dataset[0]
        has = f"the keys {quoted(item)}" if isinstance(item, Mapping) else "no keys"
        raise InputError(
            f"{argument}={given!r} is no column or key of the data set, whose items have {has}, and no function that "
            "can be imported. Give such a name, a place in an item's tuple, or a value for every row. A column counts "
            f"only if it has the data set's {len(dataset):,} rows."
        ) from error
    return function(dataset) if callable(function) else function


def _check_order(argument: str, given: Any, dataset: Any) -> None:
    """Warn where a pandas column has the rows of the data set's own frame in another order."""
    for frame in getattr(dataset, "__dict__", {}).values() if hasattr(given, "iloc") else ():
        if hasattr(frame, "iloc") and len(frame) == len(given) and given.index.isin(frame.index).all():
            check_aligned(dataset=frame, **{argument: given})
            return


def _column(dataset: Any, name: str | int, rows: list[int] | None = None) -> Any:
    """Read a column, or some rows of it, where it is stored, and else from each item. It may be None."""
    if isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__:
        return _column(dataset.dataset, name, plain_values("indices", _take(dataset.indices, rows)))
    if isinstance(dataset, ConcatDataset):
        parts = [_column(part, name) for part in dataset.datasets]
        found = all(part is not None for part in parts)
        return _take([value for part in parts for value in plain_values("", part)], rows) if found else None
    in_items = _has(dataset[0], name)
    for stored in (own for own in _stored(dataset, name) if len(own) == len(dataset)):
        # An item may hold a code of what is stored, or the data set may have its own order.
        places = np.linspace(0, len(dataset) - 1, _ITEMS_TO_COMPARE * in_items, dtype=int).tolist()
        if _same(plain_values("", _take(stored, places)), [plain(dataset[place][name]) for place in places]):
            return _take(stored, rows)
    return [plain(dataset[place][name]) for place in rows or range(len(dataset))] if in_items else None


def _has(item: Any, name: str | int) -> bool:
    if isinstance(name, int):
        return isinstance(item, list | tuple) and -len(item) <= name < len(item)
    return isinstance(item, Mapping) and name in item


def _stored(dataset: Any, name: str | int) -> Iterator[Any]:
    """Give what may be the column: in a Hugging Face data set, an attribute, or a frame that the data set holds."""
    if isinstance(name, int):
        yield from dataset.tensors[name:][:1] if isinstance(dataset, TensorDataset) else ()
    elif hasattr(dataset, "with_format") and name in dataset.column_names:
        yield dataset.with_format(None).select_columns([name])[:][name]
    else:
        for attribute, held in getattr(dataset, "__dict__", {}).items():
            if attribute == name and hasattr(held, "__len__") and not isinstance(held, str | Mapping):
                yield held
            elif hasattr(held, "with_format") and hasattr(held, "column_names"):
                yield from _stored(held, name)
            elif name in (held if isinstance(held, Mapping) else getattr(held, "columns", ())):
                yield from [held[name]] * hasattr(held[name], "__len__")


def _take(column: Any, rows: list[int] | None) -> Any:
    if rows is None:
        return column
    if hasattr(column, "iloc"):
        return column.iloc[rows]
    return column[rows] if hasattr(column, "shape") else [column[row] for row in rows]


def _same(first: list[Any], second: list[Any]) -> bool:
    return all(
        one == other or (is_missing(one) and is_missing(other)) for one, other in zip(first, second, strict=True)
    )


@dataclass(frozen=True)
class Columns:
    """Each row's label and group, as plain values. A group that is not known is None.

    Attributes:
        order: The labels in the order of a pandas Categorical, if they came as one.
    """

    targets: list[Any]
    groups: list[Any]
    order: list[Any] | None = None

    @classmethod
    def read(cls, targets: Any, groups: Any, rows: int | None = None, **beside: Any) -> "Columns":
        """Read sequences, arrays, tensors or frames. Several protected attributes give their intersections.

        ``beside`` names other values of the same rows, such as their features.
        """
        # Several protected columns come as a dict or a list. A long list holds rows.
        listed = enumerate(groups[:_MOST_CODES] if isinstance(groups, list | tuple) else [])
        several = groups.items() if isinstance(groups, Mapping) else listed
        check_aligned(**beside, targets=targets, groups=groups, **{f"groups[{key!r}]": part for key, part in several})
        labels, categories = (
            read_labels("targets", targets),
            getattr(getattr(targets, "dtype", None), "categories", None),
        )
        order = None if categories is None else [label for label in categories.tolist() if label in set(labels)]
        columns = cls(labels, read_groups("groups", groups, len(labels)), order)
        columns.check_length(rows)
        return columns

    def check_length(self, rows: int | None) -> None:
        """Refuse columns that cannot belong to a data set of so many rows, or to each other."""
        if rows is None and len(self.targets) != len(self.groups):
            raise InputError(
                f"targets has {len(self.targets)} values and groups has {len(self.groups)}. Give one of each for "
                "every training row."
            )
        for name, values in (("targets", self.targets), ("groups", self.groups)) if rows is not None else ():
            check_length(name, values, rows, "training")

    def distinct(self) -> tuple[list[Any], list[Any]]:
        """Give the labels and the known groups that occur, in the order of their first rows."""
        return list(dict.fromkeys(self.targets)), [group for group in dict.fromkeys(self.groups) if group is not None]


def check_length(name: str, values: list[Any], rows: int | None, split: str) -> None:
    if len(values) != rows:
        raise InputError(
            f"{name} has {len(values)} values, but the {split} data has {rows} rows. Give one for every "
            f"row, in its order; for a Subset, that is {name}[subset.indices], or the name of a column."
        )


def read_labels(name: str, given: Any) -> list[Any]:
    """Give one label for each row, and refuse any that is missing."""
    labels = plain_values(name, given)
    if labels and isinstance(labels[0], tuple):
        raise InputError(f"A row of {name} is {labels[0]!r}. Give one label a row; use argmax on one-hot rows.")
    if any(map(is_missing, set(labels))):
        places = [place for place, label in enumerate(labels) if is_missing(label)]
        raise InputError(f"{name} has {len(places)} missing values, in rows {quoted(places)}. Drop those rows.")
    return labels


def read_groups(name: str, given: Any, rows: int) -> list[Any]:
    """Give one group for each of so many rows, or None where any of its columns is missing."""
    groups = plain_values(name, given)
    if len(groups) != rows and all(isinstance(column, tuple) and len(column) == rows for column in groups):
        groups = list(zip(*groups, strict=True))
    if missing := {group for group in set(groups) if is_missing(group)}:
        groups = [None if group in missing else group for group in groups]
    distinct = set(groups) - {None}
    _check_binned(distinct, len(groups))
    parts = {part for group in distinct for part in (group if isinstance(group, tuple) else [group])}
    if vague := [part for part in parts if str(part).strip().lower() in _MAYBE_MISSING or (part == -1 and 0 in parts)]:
        warn(f"{quoted(vague)} counts as a group in {name}. If it means that the group is not known, give None or NaN.")
    return groups


def plain(value: Any) -> Any:
    """Give a value of a tensor or an array as Python's own, and several as a tuple."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        return value
    return plain(value[0]) if len(value) == 1 else tuple(map(plain, value))


def plain_values(name: str, given: Any) -> list[Any]:
    """Give `plain` of each row of a sequence, a frame or a dict of columns."""
    if isinstance(given, Mapping):
        columns = [plain_values(name, column) for column in given.values()]
        if len(lengths := {len(column) for column in columns}) > 1:
            raise InputError(f"The columns of {name} have {quoted(sorted(lengths))} values. Give equal lengths.")
        given = list(zip(*columns, strict=True))
    if isinstance(given, str | bytes | set) or not hasattr(given, "__len__") or getattr(given, "ndim", 1) == 0:
        raise InputError(f"{name}={given!r} is no sequence. Give one value for every row, in their order.")
    if hasattr(given, "columns") and hasattr(given, "to_numpy"):
        given = given.to_numpy()
    values = given.tolist() if hasattr(given, "tolist") else list(given)
    return values if set(map(type, values)) <= {int, float, bool, str, type(None)} else list(map(plain, values))


def is_missing(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(is_missing, value))
    # NaN differs from itself, and pandas' NA answers with NA.
    return value is None or (value == value) is not True


def _check_binned(groups: set[Any], rows: int) -> None:
    """Refuse a measurement in place of groups, whose cells are too small to show a gap. Whole numbers may be codes."""
    for values in map(set, zip(*groups, strict=False)) if isinstance(next(iter(groups), None), tuple) else [groups]:
        if len(values) > _MOST_CODES and all(isinstance(value, int | float) for value in values):
            problem = (
                f"groups holds {len(values):,} different numbers, from {min(values):g} to {max(values):g}, and each "
                "would be a group. Cut a continuous column such as age into a few bands, as with pandas.cut."
            )
            if any(value % 1 for value in values) or len(values) > rows / _LEAST_ROWS_OF_A_CODE:
                raise InputError(problem)
            warn(problem)
        elif len(values) > max(_MOST_CODES, rows / _LEAST_ROWS_OF_A_CODE):
            warn(
                f"groups holds {len(values):,} different values in {rows:,} rows, too few rows each to show a "
                "gap. Give the protected groups, not an identifier, a date or a measurement."
            )
