"""Reading the rows of a new task by a model's schema."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_fairmeta.auditing.independence import fingerprint
from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.functional.episodes import Rows, check_rows, join_rows, map_rows
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.checks import warn_left_out
from lightning_fairmeta.tables.dialect import Dialect, Table
from lightning_fairmeta.tables.formats import with_index_as_columns
from lightning_fairmeta.tables.reading import TableLike, read_table
from lightning_fairmeta.tables.schema import Schema
from lightning_fairmeta.tables.values import code_columns, find_columns, missing_beside, normalise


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

    def select(self, kept: Tensor) -> "EncodedRows":
        features, targets, groups = self.features[kept], self.targets[kept], self.groups[kept]
        return self._replace(features=features, targets=targets, groups=groups, index=self.index[kept.numpy()])

    def as_rows(self) -> Rows:
        return Rows(self.features, self.targets, self.groups, torch.ones(len(self.index), dtype=torch.bool))


def encode_rows(
    schema: Schema, rows: TableLike | Table | Rows | Tensor, dialect: Dialect, *, labels: bool, groups: bool
) -> EncodedRows:
    """Encode rows, with their labels and groups where asked."""
    if isinstance(rows, Rows | Tensor):
        return _from_tensors(schema, rows, labels, groups)
    if schema.encoder is None or schema.labels is None:
        raise InputError("This model was not fitted on a table. Give it Rows, or a tensor to predict.")
    expected = schema.expected_columns
    frame, notation = rows if isinstance(rows, Table) else read_table(rows, dialect, expected)
    unread = with_index_as_columns(frame.loc[:, [normalise(name) not in expected.names for name in frame.columns]])
    features = torch.from_numpy(schema.encoder.transform(frame, notation))
    targets, codes, names = np.full(len(frame), -1), np.full(len(frame), -1), list(schema.group_names)
    if labels:
        (column,) = find_columns(frame, [schema.labels.column], "the label")
        targets = schema.labels.transform(frame[column])
    if groups:
        protected = find_columns(frame, schema.sensitive, "the protected group")
        limits.check_distinct(frame, protected, 2 * limits.GROUPS, "groups", "Write the groups as in training.")
        coded = code_columns(frame, protected, missing_beside(schema.group_keys)).spelled_as(schema.group_keys)
        codes = coded.recode([*schema.group_keys, *(key for key in coded.keys if key not in schema.group_keys)])
        names += coded.outside(schema.group_keys)
    known = torch.from_numpy(np.where(targets < 0, np.nan, targets)).float()
    return EncodedRows(
        features, known, torch.from_numpy(codes).long(), frame.index, names, (unread,), notation.empty_rows or 0
    )


def warn_unscored(empty: int) -> None:
    """Warn that a file's empty rows put its predictions out of step with it."""
    if empty:
        warn(f"{empty:,} empty rows got no prediction. Remove them before setting the predictions beside the file.")


def _from_tensors(schema: Schema, rows: Rows | Tensor, labels: bool, groups: bool) -> EncodedRows:
    if isinstance(rows, Tensor):
        if labels or groups:
            raise InputError(f"This needs each row's {'label' if labels else 'group'}. Give Rows instead of a tensor.")
        features = rows.detach().cpu()
        targets, codes = torch.full((len(rows),), torch.nan), torch.full((len(rows),), -1)
    else:
        task = map_rows(rows, lambda part: part.detach().cpu()[None] if rows.mask.ndim == 1 else part.detach().cpu())
        checked = task if labels else task._replace(targets=torch.zeros_like(task.targets))
        check_rows(checked, schema.num_groups, schema.label_type, "rows")
        if len(task.mask) != 1:
            raise InputError(f"These Rows hold {len(task.mask)} tasks. Give one.")
        features, targets, codes = (part[task.mask] for part in task[:3])
        targets = targets.float() if labels else torch.full((len(codes),), torch.nan)
    if schema.feature_shape is not None and list(features.shape[1:]) != schema.feature_shape:
        raise InputError(
            f"A row has shape {tuple(features.shape[1:])}, but the model takes {tuple(schema.feature_shape)}."
        )
    if not features.isfinite().all():
        raise InputError("The features hold NaN or infinity. Fill in missing values first.")
    return EncodedRows(features, targets, codes.long(), pd.RangeIndex(len(features)), list(schema.group_names))


def _of_known_groups(schema: Schema, encoded: EncodedRows) -> EncodedRows:
    if (missing := encoded.groups < 0).any():
        warn_left_out(encoded.index[missing.numpy()], schema.sensitive)
    if (unseen := encoded.groups >= schema.num_groups).any():
        warn(
            f"{int(unseen.sum()):,} rows are of {quoted(encoded.group_names[schema.num_groups :])}, which training "
            "did not see. They are left out of adapting, and no gap is closed for them."
        )
    return encoded.select(~missing & ~unseen)


@dataclass(frozen=True)
class NewTask:
    """The rows that a model adapts on."""

    labelled: EncodedRows
    unlabelled: EncodedRows

    @classmethod
    def read(
        cls, schema: Schema, rows: TableLike | Rows | None, unlabelled: TableLike | Rows | None, dialect: Dialect
    ) -> "NewTask":
        """Read both tables. A row of the first that lacks its label joins the second."""
        paths = [Path(table).resolve() for table in (rows, unlabelled) if isinstance(table, str | PathLike)]
        if len(set(paths)) < len(paths):
            raise InputError(
                f"{paths[0].name} is given twice, so its rows would count twice. Give it once, with an empty label "
                "in the unlabelled rows, or save those as a file of their own."
            )
        parts = []
        for table, labels in ((rows, True), (unlabelled, False)):
            if table is None or (isinstance(table, pd.DataFrame) and table.empty):
                continue
            parts.append(_of_known_groups(schema, encode_rows(schema, table, dialect, labels=labels, groups=True)))
            if labels and (blank := parts[0].targets.isnan()).any():
                warn(
                    f"{int(blank.sum()):,} rows have no label and count as unlabelled: those at index "
                    f"{quoted(parts[0].index[blank.numpy()], 5)}."
                )
        if not parts:
            if schema.feature_shape is None:
                raise InputError(
                    "A model with a network and a loader of your own does not know the shape of a row. "
                    "Give adapt Rows; their mask may be all False."
                )
            nothing = torch.zeros(0, *schema.feature_shape)
            parts.append(_from_tensors(schema, nothing, labels=False, groups=False))
        features, targets, groups, _ = join_rows(part.as_rows() for part in parts)
        index = parts[0].index.append([part.index for part in parts[1:]])
        everyone = EncodedRows(
            features, targets, groups, index, schema.group_names, sum((part.unread for part in parts), ())
        )
        return cls(everyone.select(~targets.isnan()), everyone.select(targets.isnan()))

    def _used(self, with_unlabelled: bool) -> list[EncodedRows]:
        return [self.labelled, self.unlabelled] if with_unlabelled else [self.labelled]

    def shortcomings(self, with_unlabelled: bool) -> list[str]:
        """Say where the rows are too few to adapt on, and what is done instead."""
        remarks, classes = [], len(self.labelled.targets.unique())
        if classes < 2:
            problem = "The labelled rows hold only one class" if classes else "There are no labelled rows"
            remarks.append(f"{problem}, so the scores stay as they were learned from earlier tasks.")
        groups = torch.cat([encoded.groups for encoded in self._used(with_unlabelled)]).unique()
        if len(groups) == 1:
            remarks.append(
                f"The rows hold only one group, {self.labelled.group_names[int(groups)]!r}, so no gap can be measured "
                "and the model falls back on the multipliers of earlier tasks."
            )
        elif len(groups) and (absent := [n for code, n in enumerate(self.labelled.group_names) if code not in groups]):
            remarks.append(f"No row is of {quoted(absent)}, so this task's gap is not closed for them.")
        if len(self.unlabelled.index) and not with_unlabelled:
            remarks.append("This method makes no use of unlabelled rows. DecisionPDFM does.")
        return remarks

    def fingerprints(self, with_unlabelled: bool) -> Tensor:
        """Give `fingerprint` of the rows that were used."""
        return torch.cat([fingerprint(part.features, part.groups, part.index) for part in self._used(with_unlabelled)])
