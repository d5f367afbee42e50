"""Reading the rows of a new task by a model's schema."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_fairmeta.core.codebook import (
    UNKNOWN_GROUP,
    CodedColumn,
    code_columns,
    find_columns,
    joint_key,
    missing_beside,
    normalise,
)
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.features.columns import EMPTY, UNSEEN, is_empty
from lightning_fairmeta.features.dataset_columns import from_dataset, has_columns, plain_values
from lightning_fairmeta.features.embedder import Embedder
from lightning_fairmeta.features.encoding import CompactRows, Encoder, ReadColumn
from lightning_fairmeta.features.hashing import row_hashes
from lightning_fairmeta.features.items import as_items
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import VALUES_AT_ONCE, Rows, check_rows, map_rows
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import Dialect, Notation, Table
from lightning_fairmeta.tables.formats import with_index_as_columns
from lightning_fairmeta.tables.reading import TableLike, read_table

# Narrow rows still widen inside a network or its trees.
_MOST_ROWS_AT_ONCE = 2**14


class EncodedRows(NamedTuple):
    """Rows without padding. A missing target is NaN, and a missing group -1.

    Attributes:
        features: A table's features stay compact, so `take` them a few at a time.
        group_names: The model's groups, and after them any that it has not seen.
        unread: The other columns of the rows' tables, which may name their task.
        read: The columns of a profile, as far as they were read.
        spare_targets: The labels of rows that were given as unlabelled. They only serve to check the scores.
        hash_items: Hashes the items behind an encoder's output. That loads them again, which `predict` is spared.
    """

    features: Tensor | CompactRows
    targets: Tensor
    groups: Tensor
    index: pd.Index
    group_names: list[Any]
    unread: tuple[pd.DataFrame, ...] = ()
    read: Sequence[ReadColumn] = ()
    spare_targets: Tensor | None = None
    hash_items: Callable[[], np.ndarray] | None = None

    @property
    def row_size(self) -> int:
        return self.features.shape[1:].numel() if isinstance(self.features, Tensor) else self.features.width

    def hashes(self) -> np.ndarray:
        """Return each row's hash, by which copies and reused rows are recognised."""
        return row_hashes(self.features) if self.hash_items is None else self.hash_items()

    def take(self, places: np.ndarray) -> Tensor:
        """Return the features of some rows, as a network takes them."""
        if isinstance(self.features, Tensor):
            return self.features[places]
        return torch.from_numpy(self.features.spread(places))

    def in_chunks(self, places: np.ndarray) -> list[np.ndarray]:
        """Cut some rows' places into as many at a time as memory allows."""
        step = min(max(1, VALUES_AT_ONCE // max(1, self.row_size)), _MOST_ROWS_AT_ONCE)
        return [places[start : start + step] for start in range(0, len(places), step)]

    def followed_by(self, other: "EncodedRows") -> "EncodedRows":
        """Join the rows of two tables. Groups that the model has not seen lose their names."""
        if isinstance(self.features, CompactRows) and isinstance(other.features, CompactRows):
            features: Tensor | CompactRows = self.features.followed_by(other.features)
        else:
            features = torch.cat([rows.take(np.arange(len(rows.index))) for rows in (self, other)])
        read = []
        if len(self.read) == len(other.read):
            for first, second in zip(self.read, other.read, strict=True):
                read.append(ReadColumn(pd.concat([first.cells, second.cells]), np.r_[first.values, second.values]))
        targets = torch.cat([self.targets, other.targets])
        groups = torch.cat([self.groups, other.groups])
        index = self.index.append(other.index)
        joined = EncodedRows(features, targets, groups, index, self.group_names, self.unread + other.unread, read)
        if self.hash_items is None:
            return joined
        return joined._replace(hash_items=lambda: np.concatenate([self.hashes(), other.hashes()]))


def require_table(schema: Schema) -> Encoder:
    """Return the encoder of a model, and refuse a model that has none."""
    if schema.encoder is None:
        given = "items as in training" if schema.embedder else "Rows(features, targets, groups), or a tensor to predict"
        raise InputError(f"This model was not fitted on a table. Give it one task's {given}.")
    return schema.encoder


def is_table(schema: Schema, rows: Any) -> bool:
    """Say whether rows are to be read as a table, and are neither tensors nor items for an encoder."""
    return not (schema.embedder or isinstance(rows, Rows | Tensor))


def read_for(schema: Schema, rows: Any, dialect: Dialect) -> Table:
    """Read a table whose rows a model is to encode."""
    require_table(schema)
    return read_table(rows, dialect, schema.expected_columns)


def encode_rows(
    schema: Schema,
    rows: TableLike | Table | Rows | Tensor,
    dialect: Dialect,
    *,
    labels: bool | None,
    groups: bool | None,
) -> EncodedRows:
    """Encode rows, with their labels and groups where asked. None asks for them if the rows have any."""
    if schema.embedder:
        return _from_items(schema, schema.embedder, rows, labels, groups)
    if isinstance(rows, Rows | Tensor):
        return _from_tensors(schema, rows, labels, groups)
    encoder = require_table(schema)
    frame, notation = rows if isinstance(rows, Table) else read_for(schema, rows, dialect)
    unread = with_index_as_columns(frame.loc[:, frame.columns.isin(schema.other_columns(frame))])
    headers = set(map(normalise, frame.columns))
    labels = normalise(schema.label_type.column) in headers if labels is None else labels
    groups = headers.issuperset(map(normalise, schema.sensitive)) if groups is None else groups
    roles = [schema.label_type.column, *schema.sensitive]
    find_columns(frame, list(encoder.kinds), "the model's inputs", taken=roles)
    read = encoder.read(frame, notation)
    features = encoder.compact(read)
    targets, codes, names = _labels_and_groups(schema, frame, notation, labels, groups)
    if groups:
        read.append(_read_groups(codes.numpy(), names, schema.num_groups, frame.index))
    return EncodedRows(features, targets, codes, frame.index, names, (unread,), read)


def _labels_and_groups(
    schema: Schema, frame: pd.DataFrame, notation: Notation, labels: bool, groups: bool
) -> tuple[Tensor, Tensor, list[Any]]:
    """Return the ``targets``, ``groups`` and ``group_names`` of `EncodedRows`, as far as they are asked for."""
    targets = np.full(len(frame), np.nan)
    codes = np.full(len(frame), -1)
    names = list(schema.group_names)
    if labels:
        role = "the label. Give rows without labels as unlabelled="
        taken = [*(schema.encoder.keys if schema.encoder else ()), schema.label_type.column, *schema.sensitive]
        (column,) = find_columns(frame, [schema.label_type.column], role, taken=taken)
        targets = schema.label_type.transform(frame[column], notation)
    if groups:
        protected = find_columns(frame, schema.sensitive, "the protected group")
        limits.check_distinct(frame, protected, 2 * limits.GROUPS, "groups", "Write the groups as in training.")
        coded = code_groups(schema, frame, protected)
        codes = coded.recode([*schema.group_keys, *(key for key in coded.keys if key not in schema.group_keys)])
        names += coded.outside(schema.group_keys)
    return torch.tensor(targets).float(), torch.from_numpy(codes).long(), names


def code_groups(schema: Schema, cells: pd.DataFrame, protected: Sequence[Any]) -> CodedColumn:
    """Code the groups in the ``protected`` columns, with keys that are spelled as the model's."""
    missing = missing_beside(schema.group_keys, UNKNOWN_GROUP)
    return code_columns(cells, protected, missing).spelled_as(schema.group_keys)


def _read_groups(codes: np.ndarray, names: list[Any], num_groups: int, index: pd.Index) -> ReadColumn:
    cells = pd.Series(np.array([*names, None], dtype=object)[codes], index, dtype=object)
    return ReadColumn(cells, np.select([codes < 0, codes >= num_groups], [EMPTY, UNSEEN], codes))


def encode_ordinary_row(schema: Schema, cells: Mapping[str, Any], with_group: bool) -> EncodedRows | None:
    """Encode one row, by normalised header, without pandas. Return None if any cell needs parsing or a check."""
    encoder = require_table(schema)
    if encoder.estimator:
        return None
    values = []
    for key, column, usual in zip(encoder.keys, *schema.profiled, strict=False):
        value = column.read_ordinary(cells[key]) if key in cells else None
        if value is None or usual.are_wild(value):
            return None
        values.append(value)
    group = joint_key([cells.get(normalise(name)) for name in schema.sensitive]) if with_group else None
    if (with_group and group not in schema.group_keys) or all(map(is_empty, cells.values())):
        return None
    groups = torch.tensor([schema.group_keys.index(group) if group else -1])
    features = torch.from_numpy(encoder.transform_one(values))
    return EncodedRows(features, torch.tensor([torch.nan]), groups, pd.RangeIndex(1), schema.group_names)


def are_empty(cells: pd.DataFrame) -> np.ndarray:
    """Mark the rows that hold nothing at all."""
    empty = np.ones(len(cells), dtype=bool)
    for _, column in cells.items():
        if not empty.any():
            break
        rest = column[empty]
        # pyarrow refuses to look for text among numbers or dates.
        empty[empty] = (rest.isna() | (rest.dtype.kind in "OU" and rest.isin([""]))).to_numpy()
    return empty


def _from_items(
    schema: Schema, embedder: Embedder, items: Any, labels: bool | None, groups: bool | None
) -> EncodedRows:
    """Run items through the encoder. Their roles are in `Rows`, or under the keys that training named."""
    width = prod(schema.feature_shape or ())
    if isinstance(items, Rows):
        features = items.features if items.mask.ndim == 1 else items.features.flatten(0, 1)
        embedded = embedder.embed(features, width)
        if len(embedded) != items.mask.numel():
            raise InputError(f"These Rows hold {len(embedded)} items and {items.mask.numel()} labels.")
        rows = _from_tensors(schema, items._replace(features=embedded.view(*items.mask.shape, width)), labels, groups)
        hash_items = cache(lambda: embedder.hashes(features)[items.mask.flatten().cpu().numpy()])
        return rows._replace(unread=(pd.DataFrame(index=rows.index),), hash_items=hash_items)
    items = as_items(items, embedder.keys)
    frame = pd.DataFrame(index=pd.RangeIndex(len(items)))
    for role, is_wanted in {"tasks": None, "targets": labels, "groups": groups}.items():
        key = embedder.columns.get(role)
        if is_wanted is not False and key and len(items) and has_columns(items, [key]):
            frame[role] = plain_values(key, from_dataset(role, key, items))
        elif is_wanted and len(items):
            way_out = f"Give the items the key {key!r}" if key else "Give Rows(items, targets, groups)"
            raise InputError(f"This needs each item's {'label' if role == 'targets' else 'group'}. {way_out}.")
    targets, codes, names = _labels_and_groups(schema, frame, Notation(), "targets" in frame, "groups" in frame)
    unread = (frame.filter(["tasks"]),)
    features = embedder.embed(items, width)
    hash_items = cache(lambda: embedder.hashes(items))
    return EncodedRows(features, targets, codes, frame.index, names, unread, hash_items=hash_items)


def _from_tensors(schema: Schema, rows: Rows | Tensor, labels: bool | None, groups: bool | None) -> EncodedRows:
    if isinstance(rows, Tensor):
        if labels or groups:
            raise InputError(f"This needs each row's {'label' if labels else 'group'}. Give Rows instead of a tensor.")
        features = rows.detach().cpu()
        targets = torch.full((len(rows),), torch.nan)
        codes = torch.full((len(rows),), -1)
    else:
        task = map_rows(rows, lambda part: part.detach().cpu())
        if task.mask.ndim == 1:
            task = map_rows(task, lambda part: part[None])
        # Only where labels are optional does NaN stand for none.
        known = task.targets.nan_to_num() if labels is None else task.targets
        checked = task._replace(targets=torch.zeros_like(known) if labels is False else known)
        check_rows(checked, schema.num_groups, schema.label_type, "rows")
        if len(task.mask) != 1:
            raise InputError(f"These Rows hold {len(task.mask)} tasks. Give one.")
        features = task.features[task.mask]
        codes = task.groups[task.mask]
        if labels is False:
            targets = torch.full((len(codes),), torch.nan)
        else:
            targets = schema.label_type.from_users(task.targets[task.mask].double()).float()
    if schema.feature_shape is not None and list(features.shape[1:]) != schema.feature_shape:
        raise InputError(
            f"A row has shape {tuple(features.shape[1:])}, but the model takes {tuple(schema.feature_shape)}."
        )
    if not features.isfinite().all():
        raise InputError("The features hold NaN or infinity. Fill in missing values first.")
    return EncodedRows(features, targets, codes.long(), pd.RangeIndex(len(features)), list(schema.group_names))
