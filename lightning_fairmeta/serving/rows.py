"""Reading the rows of a new task by a model's schema."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_fairmeta.core.codebook import UNKNOWN_GROUP, code_columns, find_columns, missing_beside, normalise
from lightning_fairmeta.errors import InputError, warn
from lightning_fairmeta.features.encoding import Encoder
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Rows, check_rows, map_rows
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import Dialect, Table
from lightning_fairmeta.tables.formats import with_index_as_columns
from lightning_fairmeta.tables.reading import TableLike, read_table


class EncodedRows(NamedTuple):
    """Rows without padding. A missing target is NaN, and a missing group -1.

    Attributes:
        group_names: Those of the model, and after them any that it has not seen.
        unread: The other columns of the rows' tables, which may name their task.
        empty_rows: How many of a file's were passed over.
    """

    features: Tensor
    targets: Tensor
    groups: Tensor
    index: pd.Index
    group_names: list[Any]
    unread: tuple[pd.DataFrame, ...] = ()
    empty_rows: int = 0

    def as_rows(self) -> Rows:
        return Rows(self.features, self.targets, self.groups, torch.ones(len(self.index), dtype=torch.bool))


def require_table(schema: Schema) -> Encoder:
    """Return the encoder of a model, and refuse a model that has none."""
    if schema.encoder is None:
        raise InputError("This model was not fitted on a table. Give it one task's Rows, or a tensor to predict.")
    return schema.encoder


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
    if isinstance(rows, Rows | Tensor):
        return _from_tensors(schema, rows, labels, groups)
    encoder = require_table(schema)
    frame, notation = rows if isinstance(rows, Table) else read_for(schema, rows, dialect)
    unread, headers = (
        with_index_as_columns(frame.loc[:, frame.columns.isin(schema.other_columns(frame))]),
        set(map(normalise, frame.columns)),
    )
    labels = normalise(schema.label_type.column) in headers if labels is None else labels
    groups = headers.issuperset(map(normalise, schema.sensitive)) if groups is None else groups
    features = torch.from_numpy(encoder.transform(frame, notation))
    targets, codes, names = np.full(len(frame), np.nan), np.full(len(frame), -1), list(schema.group_names)
    if labels:
        (column,) = find_columns(frame, [schema.label_type.column], "the label")
        targets = schema.label_type.transform(frame[column], notation)
    if groups:
        protected = find_columns(frame, schema.sensitive, "the protected group")
        limits.check_distinct(frame, protected, 2 * limits.GROUPS, "groups", "Write the groups as in training.")
        coded = code_columns(frame, protected, missing_beside(schema.group_keys, UNKNOWN_GROUP)).spelled_as(
            schema.group_keys
        )
        codes = coded.recode([*schema.group_keys, *(key for key in coded.keys if key not in schema.group_keys)])
        names += coded.outside(schema.group_keys)
    known = torch.tensor(targets).float()
    return EncodedRows(
        features, known, torch.from_numpy(codes).long(), frame.index, names, (unread,), notation.empty_rows or 0
    )


def warn_unscored(empty: int) -> None:
    """Warn that a file's empty rows put its predictions out of step with it."""
    if empty:
        warn(f"{empty:,} empty rows got no prediction. Remove them before setting the predictions beside the file.")


def _from_tensors(schema: Schema, rows: Rows | Tensor, labels: bool | None, groups: bool | None) -> EncodedRows:
    if isinstance(rows, Tensor):
        if labels or groups:
            raise InputError(f"This needs each row's {'label' if labels else 'group'}. Give Rows instead of a tensor.")
        features = rows.detach().cpu()
        targets, codes = torch.full((len(rows),), torch.nan), torch.full((len(rows),), -1)
    else:
        task = map_rows(rows, lambda part: part.detach().cpu()[None] if rows.mask.ndim == 1 else part.detach().cpu())
        # Only where labels are optional does NaN stand for none.
        known = task.targets.nan_to_num() if labels is None else task.targets
        checked = task._replace(targets=torch.zeros_like(known) if labels is False else known)
        check_rows(checked, schema.num_groups, schema.label_type, "rows")
        if len(task.mask) != 1:
            raise InputError(f"These Rows hold {len(task.mask)} tasks. Give one.")
        features, targets, codes = (part[task.mask] for part in task[:3])
        targets = (
            torch.full((len(codes),), torch.nan)
            if labels is False
            else schema.label_type.from_users(targets.double()).float()
        )
    if schema.feature_shape is not None and list(features.shape[1:]) != schema.feature_shape:
        raise InputError(
            f"A row has shape {tuple(features.shape[1:])}, but the model takes {tuple(schema.feature_shape)}."
        )
    if not features.isfinite().all():
        raise InputError("The features hold NaN or infinity. Fill in missing values first.")
    return EncodedRows(features, targets, codes.long(), pd.RangeIndex(len(features)), list(schema.group_names))
