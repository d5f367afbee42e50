"""Telling the label, the group and the lot of each row of a batch: from the batch itself, or by the rows' indices."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.fairbatch.label_check import reorders
from lightning_fairmeta.fairbatch.loaders import SideLoader
from lightning_fairmeta.features.dataset_columns import MOST_COLUMNS, plain_values

_HASHED_VALUES = 512
_PROBED_ROWS = 16
_LEAST_COPIES = 4
"""The copies expected in a sample of 8 * sqrt(rows), if one row in eight has a copy."""
_ROWS_TO_TELL_KINDS = 128


class Rows(NamedTuple):
    """A batch, with its rows' labels and groups as plain values."""

    batch: Any
    targets: list[Any]
    groups: list[Any]
    lots: np.ndarray


def keys_of(given: Any) -> list[Any]:
    """Return the names, or the one place, that an argument gives. Values and functions give none."""
    if isinstance(given, str | int):
        return [given]
    are_names = isinstance(given, list | tuple) and len(given) <= MOST_COLUMNS
    return list(given) if are_names and all(isinstance(name, str) for name in given) else []


def _entry(batch: Any, key: Any) -> Any:
    if isinstance(batch, Mapping):
        # Hugging Face's collators rename "label".
        return batch.get(key, batch.get("labels") if key == "label" else None)
    if not isinstance(batch, list | tuple):
        return None
    if isinstance(key, int):
        return batch[key] if -len(batch) <= key < len(batch) else None
    return next((part[key] for part in batch if isinstance(part, Mapping) and key in part), None)


def holds(batch: Any, given: Any) -> bool:
    """Say whether a batch has what an argument names."""
    keys = keys_of(given)
    return bool(keys) and all(_entry(batch, key) is not None for key in keys)


def _values(batch: Any, argument: str, given: Any) -> list[Any]:
    if not holds(batch, given):
        found = f"the keys {quoted(batch)}" if isinstance(batch, Mapping) else f"the type {type(batch).__name__}"
        raise InputError(
            f"FairBatch cannot tell which rows this loader draws, so it reads {argument} from each batch, but a batch "
            f"has {found}. Put that column into the batches, and give its key or its place as {argument}=."
        )
    columns = [plain_values(argument, _entry(batch, key)) for key in keys_of(given)]
    # No NaN equals another.
    columns = [[value if value == value else None for value in column] for column in columns]
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def tensors_in(batch: Any) -> list[Tensor]:
    """Return the tensors of a batch, however they are nested."""
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, list | tuple):
        return [tensor for part in batch for tensor in tensors_in(part)]
    return [batch] if isinstance(batch, Tensor) and batch.ndim else []


@cache
def _multipliers() -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=_HASHED_VALUES, dtype=np.uint64)


def content_lots(batch: Any, rows: int) -> np.ndarray:
    """Return a lot for each row from its inputs, whatever padding follows them."""
    parts = [part for part in tensors_in(batch) if len(part) == rows]
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    total = np.zeros(rows, dtype=np.uint64)
    for part in [part for part in parts if part.ndim > 1] or parts:
        if isinstance(mask, Tensor) and mask.shape == part.shape:
            part = part * mask
        flat = part.reshape(rows, -1)
        # Pictures have blank corners, so values are taken from all over. Sequences may differ in length.
        step = flat.shape[1] // _HASHED_VALUES + 1 if part.ndim > 3 else 1
        bits = flat[:, ::step][:, :_HASHED_VALUES].float().contiguous().view(torch.int32).numpy(force=True)
        total = pd.util.hash_array(total + bits.astype(np.uint64) @ _multipliers()[: bits.shape[1]])
    return total / 2.0**64


def has_few_kinds(lots: np.ndarray) -> bool:
    """Say whether most of the first rows are copies. New rows are then like those that a network has learned."""
    first = lots[:_ROWS_TO_TELL_KINDS]
    return len(np.unique(first)) < len(first) / 2


@dataclass
class KeyReader:
    """Reads labels and groups from the batches of any loader. Without ``targets``, it reads no labels."""

    targets: Any
    groups: Any
    prefix: str = ""

    def read(self, batch: Any, rows: list[int] | None = None) -> Rows:
        groups = _values(batch, f"{self.prefix}groups", self.groups)
        targets = [] if self.targets is None else _values(batch, f"{self.prefix}targets", self.targets)
        if targets and len(targets) != len(groups):
            raise InputError(f"A batch has {len(targets)} labels and {len(groups)} groups. Give one of each per row.")
        return Rows(batch, targets, groups, content_lots(batch, len(groups)))


@dataclass
class IndexReader:
    """Looks labels and groups up by the rows' indices. Lots are spread evenly over each cell.

    Attributes:
        targets: Empty where the labels are not known.
        contents: Each row's lot by its content, for rows that have copies, or may come in another order next time.
    """

    targets: list[Any]
    groups: list[Any]
    contents: np.ndarray | None = None

    def __post_init__(self) -> None:
        order = np.random.default_rng(0).random(len(self.groups)) if self.contents is None else self.contents
        self._cells = pd.factorize(np.fromiter(self.groups, object))[0] + 1
        if self.targets:
            self._cells += (self._cells.max() + 1) * pd.factorize(np.fromiter(self.targets, object))[0]
        by_cell = pd.Series(order).groupby(self._cells)
        self.lots = ((by_cell.rank(method="min") - 0.5) / by_cell.transform("size")).to_numpy()

    def read(self, batch: Any, rows: Any) -> Rows:
        targets = [self.targets[row] for row in rows] if self.targets else []
        return Rows(batch, targets, [self.groups[row] for row in rows], self.lots[rows])

    def checksums(self) -> list[int]:
        """Return a checksum of the cells' sizes, and one of the order on which the lots depend."""
        sizes = zlib.crc32(np.sort(np.bincount(self._cells)).tobytes())
        return [sizes, zlib.crc32(self._cells.tobytes()) if self.contents is None else 0]


class Probe:
    """Loads a few rows of a map-style loader, to learn how it treats them.

    Attributes:
        keeps_order: Whether a batch has its rows in the order in which they were asked for.
        repeats: Whether a row has the same content in another batch, as it has not under augmentation.
    """

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader
        self._size = len(loader.dataset)  # type: ignore[arg-type]
        rows = np.unique(np.linspace(0, self._size - 1, _PROBED_ROWS, dtype=int)).tolist()
        some = rows[: len(rows) // 4 + 1]
        with torch.random.fork_rng(devices=[]):
            self.batch, backward, fewer = self._load([rows, rows[::-1], some])
        self.keeps_order = not reorders(self.batch, backward, len(rows))
        self.repeats = bool(np.isin(content_lots(fewer, len(some)), content_lots(self.batch, len(rows))).all())

    def _load(self, batches: list[list[int]]) -> Iterator[Any]:
        return SideLoader(self._loader, self._loader.num_workers).load(iter(batches))

    def contents(self, may_reorder: bool = False) -> np.ndarray | None:
        """Return each row's lot from a hash of its content, or None where lots go by index.

        That loads every row, so it is done only where rows may move, or where a held-back row may have copies.
        """
        if not (self.repeats and self.keeps_order):
            return None
        if not may_reorder:
            sample = self._lots(np.random.default_rng(0).permutation(self._size)[: int(8 * self._size**0.5)])
            if has_few_kinds(sample) or len(sample) - len(np.unique(sample)) < _LEAST_COPIES:
                return None
        return self._lots(np.arange(self._size))

    def _lots(self, rows: np.ndarray) -> np.ndarray:
        size = self._loader.batch_size or getattr(self._loader.batch_sampler, "batch_size", _PROBED_ROWS)
        batches = [batch.tolist() for batch in np.array_split(rows, len(rows) // max(2, size) + 1)]
        with torch.random.fork_rng(devices=[]):
            loaded = zip(self._load(batches), batches, strict=True)
            return np.concatenate([content_lots(batch, len(asked)) for batch, asked in loaded])
