"""Finding a user's labels and groups in a data set, and reading them as plain values."""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lightning_fairmeta.errors import InputError, check_aligned, quoted

MOST_COLUMNS = 20
"""A longer list holds a value for each row."""
_ITEMS_TO_COMPARE = 8


def from_dataset(argument: str, given: Any, dataset: Any) -> Any:
    """Return the values that an argument stands for: those of a column, of several, of a function, or itself."""
    if callable(given):
        return given(dataset)
    if isinstance(given, list | tuple) and 0 < len(given) <= MOST_COLUMNS and len(given) != len(dataset):
        columns = [_column(dataset, name) if isinstance(name, str) else None for name in given]
        return given if any(column is None for column in columns) else dict(zip(given, columns, strict=True))
    if not isinstance(given, str | int) or isinstance(given, bool):
        _check_order(argument, given, dataset)
        return given
    column = _column(dataset, given)
    if column is not None:
        return column.reset_index(drop=True) if hasattr(column, "iloc") else column
    is_path = isinstance(given, str) and ("." in given or ":" in given)
    try:
        function = pkgutil.resolve_name(str(given) if is_path else "")
    except (ValueError, ImportError, AttributeError) as error:
        item = dataset[0]
        keys = f"the keys {quoted(item)}" if isinstance(item, Mapping) else "no keys"
        raise InputError(
            f"{argument}={given!r} is no column or key of the data set, whose items have {keys}, and no function that "
            "can be imported. Give such a name, a place in an item's tuple, or a value for every row. A column counts "
            f"only if it has the data set's {len(dataset):,} rows."
        ) from error
    return function(dataset) if callable(function) else function


def has_columns(dataset: Any, names: list[str | int]) -> bool:
    """Say whether a data set has these columns, where a loader's batches may have others."""
    return all(_column(dataset, name, [0]) is not None for name in names)


def _check_order(argument: str, given: Any, dataset: Any) -> None:
    """Refuse a pandas column that has the rows of the data set's own frame in another order."""
    if not hasattr(given, "iloc"):
        return
    for frame in getattr(dataset, "__dict__", {}).values():
        if hasattr(frame, "iloc") and len(frame) == len(given) and given.index.isin(frame.index).all():
            check_aligned(dataset=frame, **{argument: given})
            return


def _column(dataset: Any, name: str | int, rows: list[int] | None = None) -> Any:
    """Read a column, or some rows of it, where it is stored, and else from each item. Return None if there is none."""
    if isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__:
        return _column(dataset.dataset, name, plain_values("indices", _take(dataset.indices, rows)))
    if isinstance(dataset, ConcatDataset):
        parts = [_column(part, name) for part in dataset.datasets]
        if any(part is None for part in parts):
            return None
        return _take([value for part in parts for value in plain_values(str(name), part)], rows)
    in_items = _has(dataset[0], name)
    for stored in _stored(dataset, name):
        if len(stored) == len(dataset) and (not in_items or _matches_items(stored, dataset, name)):
            return _take(stored, rows)
    if not in_items:
        return None
    return [plain(dataset[row][name]) for row in rows or range(len(dataset))]


def _has(item: Any, name: str | int) -> bool:
    if isinstance(name, int):
        return isinstance(item, list | tuple) and -len(item) <= name < len(item)
    return isinstance(item, Mapping) and name in item


def _stored(dataset: Any, name: str | int) -> Iterator[Any]:
    """Yield what may be the column: in a Hugging Face data set, an attribute, or a frame that the data set holds."""
    if isinstance(name, int):
        if isinstance(dataset, TensorDataset) and _has(dataset.tensors, name):
            yield dataset.tensors[name]
    elif hasattr(dataset, "with_format") and name in dataset.column_names:
        yield dataset.with_format(None).select_columns([name])[:][name]
    else:
        for attribute, held in getattr(dataset, "__dict__", {}).items():
            columns = held if isinstance(held, Mapping) else getattr(held, "columns", ())
            if attribute == name and hasattr(held, "__len__") and not isinstance(held, str | Mapping):
                yield held
            elif hasattr(held, "with_format") and hasattr(held, "column_names"):
                yield from _stored(held, name)
            elif name in columns and hasattr(held[name], "__len__"):
                yield held[name]


def _matches_items(stored: Any, dataset: Any, name: str | int) -> bool:
    """Compare a stored column with a few items, which may hold a code of it or have an order of their own."""
    rows = np.linspace(0, len(dataset) - 1, _ITEMS_TO_COMPARE, dtype=int).tolist()
    in_store = pd.Series(plain_values(str(name), _take(stored, rows)), dtype=object)
    in_items = pd.Series([plain(dataset[row][name]) for row in rows], dtype=object)
    return bool(in_store.dropna().equals(in_items.dropna()))


def _take(column: Any, rows: list[int] | None) -> Any:
    if rows is None:
        return column
    if hasattr(column, "iloc"):
        return column.iloc[rows]
    return column[rows] if hasattr(column, "shape") else [column[row] for row in rows]


def plain(value: Any) -> Any:
    """Return a value of a tensor or an array as Python's own, and several as a tuple."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        return value
    return plain(value[0]) if len(value) == 1 else tuple(map(plain, value))


def plain_values(name: str, given: Any) -> list[Any]:
    """Return `plain` of each row of a sequence, a frame or a dict of columns."""
    if isinstance(given, Mapping):
        columns = [plain_values(name, column) for column in given.values()]
        lengths = {len(column) for column in columns}
        if len(lengths) > 1:
            raise InputError(f"The columns of {name} have {quoted(sorted(lengths))} values. Give equal lengths.")
        given = list(zip(*columns, strict=True))
    if isinstance(given, str | bytes | set) or not hasattr(given, "__len__") or getattr(given, "ndim", 1) == 0:
        raise InputError(f"{name}={given!r} is no sequence. Give one value for every row, in their order.")
    if hasattr(given, "columns") and hasattr(given, "to_numpy"):
        given = given.to_numpy()
    values = given.tolist() if hasattr(given, "tolist") else list(given)
    are_plain = set(map(type, values)) <= {int, float, bool, str, type(None)}
    return values if are_plain else list(map(plain, values))
