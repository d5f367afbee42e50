"""Who gains and who loses by the correction: decisions before and after it, for the values of any column."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_fairmeta.auditing.request import MIN_CELL
from lightning_fairmeta.core.codebook import as_list, factorize, find_columns, normalise
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.features.bands import OTHERS, in_bands, names_people
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.features.scores import ScoreColumn
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.labels.base import Terms
from lightning_fairmeta.tables.dialect import Table
from lightning_fairmeta.tables.kinds import Kind, detect_kind
from lightning_fairmeta.tables.missing import without_codes

# A value's change is shrunk as if so many more rows had none, or the smallest groups would lead every list by chance.
_ROWS_OF_NO_CHANGE = 50


@dataclass(frozen=True)
class Outcomes:
    """Each row's `LabelType.outcomes` without the correction and with it, as (rows, outputs) in the user's unit."""

    before: np.ndarray
    after: np.ndarray

    @classmethod
    def of(cls, explained: Tensor, label_type: LabelType, capacities: Iterable[np.ndarray]) -> "Outcomes":
        """Decide on the terms of `FairRule.explain`.

        Args:
            capacities: The rows of each task that has one. Without the correction it would fill as many places.
        """
        terms = Terms(*explained.double().unbind(1))
        uncorrected = terms.logits - terms.correction

        def outcomes_of(logits: Tensor) -> np.ndarray:
            return label_type.to_users(label_type.outcomes(label_type.decide(logits)).numpy())

        before = outcomes_of(uncorrected)
        after = outcomes_of(terms.logits)
        for places in capacities:
            before[places, 0] = _top_rows(uncorrected.numpy()[places], after[places].sum())
        return cls(before, after)


def _top_rows(logits: np.ndarray, count: float) -> np.ndarray:
    """Return each row's chance to be among the highest ``count``, where a lottery settles ties."""
    # Taking the correction off again leaves rounding errors between equal scores.
    _, ranks, ties = np.unique(-logits.round(5), return_inverse=True, return_counts=True)
    return ((count - (ties.cumsum() - ties)) / ties).clip(0, 1)[ranks]


def figure_names(label_type: LabelType) -> list[str]:
    """Name the columns of the figures before and after the correction."""
    return [f"{'mean' if label_type.is_amount else 'selected'}_{when}" for when in ("before", "after")]


def changes_by(table: Table, outcomes: Outcomes, schema: Schema, tasks: Sequence[Any], by: Any = None) -> pd.DataFrame:
    """Return the mean outcomes for each value of some columns. ``tasks`` are the columns that name a row's task."""
    label_type = schema.label_type
    classes = label_type.class_names if label_type.shape else [None]
    records = []
    for column, kind in _columns(table, schema, tasks, by):
        bands = in_bands(column, kind, table.notation, MIN_CELL)
        before = pd.DataFrame(outcomes.before).groupby(bands, observed=True)
        after = pd.DataFrame(outcomes.after).groupby(bands, observed=True)
        sizes = before.size()
        if by is None and len(sizes) < 2:
            continue
        means = np.stack([before.mean(), after.mean()], axis=-1)
        for (value, size), of_value in zip(sizes.items(), means, strict=True):
            for name, figures in zip(classes, of_value, strict=True):
                records.append([column.name, value, name, size, *figures])
    changes = pd.DataFrame(records, columns=["column", "value", "class", "rows", *figure_names(label_type)])
    return changes if label_type.shape else changes.drop(columns="class")


def _columns(table: Table, schema: Schema, tasks: Sequence[Any], by: Any) -> Iterator[tuple[pd.Series, Kind]]:
    """Yield the columns that ``by`` names, or else all but the task, the label, the scores and identifiers."""
    cells = table.cells
    features = {normalise(column.name): column for column in schema.encoder.columns} if schema.encoder else {}
    scores = [key for key, column in features.items() if isinstance(column, ScoreColumn)]
    skipped = {*map(normalise, [*tasks, schema.label_type.column]), *scores}
    usual = [header for header in cells.columns if normalise(header) not in skipped and _has_values(cells[header])]
    for header in usual if by is None else find_columns(cells, as_list(by), "by="):
        feature = features.get(normalise(header))
        codes = getattr(feature, "missing", None) or schema.missing.get(normalise(header))
        column = without_codes(cells[[header]], {header: codes})[header] if codes else cells[header]
        kind = feature.kind if feature else detect_kind(column, table.notation)
        if feature or not names_people(column, kind):
            yield column, kind
        elif by is not None:
            raise InputError(
                f"by= names {quoted([header])}, which looks like an identifier of people, and those are never shown. "
                "If it is none, give the column another name."
            )


def _has_values(column: pd.Series) -> bool:
    """Say whether cells are single values. A column that a fit was told to drop may hold lists, or anything else."""
    try:
        factorize(column)
    except InputError:
        return False
    return not pd.api.types.is_complex_dtype(column)


def largest_changes(changes: pd.DataFrame, label_type: LabelType, most: int) -> pd.DataFrame:
    """Return up to so many falls and then as many rises, from the largest, with one of each for a column."""
    before, after = (changes[name].astype(float) for name in figure_names(label_type))
    shrunk = (after - before) * changes["rows"] / (changes["rows"] + _ROWS_OF_NO_CHANGE)
    ranked = changes.assign(shrunk=shrunk)[changes["value"] != OTHERS].sort_values("shrunk", kind="stable")
    falls = ranked[ranked["shrunk"] < 0]
    rises = ranked[ranked["shrunk"] > 0][::-1]
    return pd.concat(part.drop_duplicates("column").head(most) for part in (falls, rises)).drop(columns="shrunk")
