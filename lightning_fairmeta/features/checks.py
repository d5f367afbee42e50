"""Columns that can be read, but may not be what their user means: identifiers, copies, proxies and misspellings."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import (
    MAYBE_MISSING,
    UNKNOWN_GROUP,
    CodedColumn,
    code_column,
    normalise,
    sampled,
)
from lightning_fairmeta.errors import quoted, warn
from lightning_fairmeta.features.roles import Roles
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.labels.columns import upper_half
from lightning_fairmeta.tables.dates import CLOCK
from lightning_fairmeta.tables.kinds import Kind, as_numbers
from lightning_fairmeta.tables.numerals import NUMERAL
from lightning_fairmeta.tables.spellings import lookalikes, measurement_as_groups

_LEAST_ROWS, _FEW_VALUES = 20, 10
_COPY, _PROXY = 0.98, 0.6
_NAMES_AN_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|key|no|nr|number)\.?$|^(id[\W_]|index$))|[a-z]I[dD]$")
_MANY_TIMES, _TIME_OR_DATE = 48, re.compile(r"\d:[0-5]\d|^\d\d?h[0-5]\d|\b(19|20)\d\d\W+\w|\w\W+(19|20)\d\d\b")
_WITH_WORD = re.compile(r"-?\d[\d.,]* ?[^\d\s]+|[a-z]{3} -?\d[\d.,]*")


@lru_cache(maxsize=4)
def _shuffled(rows: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(rows)


def _codes(column: pd.Series, kind: Kind) -> np.ndarray:
    if kind == "category":
        return code_column(column).codes + 1
    return np.unique(as_numbers(column, kind), return_inverse=True)[1]


def revealed_share(codes: np.ndarray, kind: Kind, marked: np.ndarray) -> float:
    """Say how well a column's codes tell the marked rows from the others: 0 for as well as chance, 1 for wholly.

    A category predicts its majority, and a number is cut at its best threshold. That gives a true positive rate
    minus a false positive rate, which is set against that of shuffled marks. Categories of a few rows predict nothing.
    """
    if marked.all() or not marked.any():
        return 0.0

    def separation(weights: np.ndarray) -> float:
        sums = np.bincount(codes, weights)
        return np.abs(sums[np.bincount(codes) >= 5]).sum() / 2 if kind == "category" else np.abs(sums.cumsum()).max()

    weights = np.where(marked, 1 / marked.sum(), -1 / (~marked).sum())
    chance = separation(weights[_shuffled(len(weights))])
    return float((separation(weights) - chance) / max(1 - chance, 1e-3))


def _is_identifier(column: pd.Series, kind: Kind, rows: int) -> bool:
    """Judge by a sample of a table of so many rows. Amounts differ from row to row too, but leave gaps."""
    if kind == "category":
        coded = code_column(column)
        return len(coded.keys) >= max(_LEAST_ROWS, 0.8 * (coded.codes >= 0).sum())
    numbers = as_numbers(column, kind)
    if (
        kind == "date"
        or (numbers != numbers.round()).any()
        or (distinct := len(np.unique(numbers))) < 0.8 * len(numbers)
    ):
        return False
    counts_rows = distinct == len(numbers) and np.ptp(numbers) < 2 * rows
    return bool(counts_rows or _NAMES_AN_IDENTIFIER.search(str(column.name)))


def unfit_features(table: pd.DataFrame, kinds: Mapping[Any, Kind], targets: np.ndarray, rows: np.ndarray) -> list[str]:
    """Name identifiers, features that alone decide the label, and misspelt categories, by the given rows."""
    if len(sample := rows[sampled(len(rows))]) < _LEAST_ROWS:
        return []
    part, marked, remarks = table.iloc[sample], upper_half(targets[sample]), []
    if names := [name for name, kind in kinds.items() if _is_identifier(part[name], kind, len(table))]:
        remarks.append(
            f"Column {quoted(names)} looks like an identifier, since nearly every row has its own value, "
            "but is used as a feature. Leave it out with drop=."
        )
    if names := [
        name for name, kind in kinds.items() if revealed_share(_codes(part[name], kind), kind, marked) > _COPY
    ]:
        remarks.append(
            f"Column {quoted(names)} alone gives the label away, so accuracy will look better than it is. "
            "If it is not known when a decision is made, leave it out with drop=."
        )
    categories = [name for name, kind in kinds.items() if kind == "category"]
    return remarks + [remark for name in categories for remark in lookalikes(code_column(part[name]), [name])][:3]


def numbers_as_categories(table: pd.DataFrame, categories: Iterable[Any]) -> list[str]:
    """Name the columns of text that were taken for categories, though most of their cells are numbers or times."""
    sample, remarks = sampled(len(table)), []
    for name in categories:
        if isinstance(table[name].dtype, pd.CategoricalDtype):
            continue
        coded = code_column(table[name].iloc[sample])
        bare = [NUMERAL.fullmatch(key) is not None for key in coded.keys]
        with_word = [len(coded.keys) > 10 and _WITH_WORD.fullmatch(key) is not None for key in coded.keys]
        if coded.keys and np.logical_or(bare, with_word)[coded.codes[coded.codes >= 0]].mean() > 0.5:
            causes = [
                cell for cell, plain in zip(coded.names, bare, strict=True) if not plain or re.match(r"0\d", str(cell))
            ]
            remarks.append(
                f"Column {name!r} looks like numbers, but is read as categories because of {quoted(causes, 3)}. "
                f"Mend those cells, or settle it with kinds={{{name!r}: 'category'}} or 'number'."
            )
        elif (
            len(coded.keys) > _MANY_TIMES
            and np.mean([_TIME_OR_DATE.search(key) is not None for key in coded.keys]) > 0.5
        ):
            odd = sorted(coded.keys, key=lambda key: CLOCK.fullmatch(key) is not None)
            remarks.append(
                f"Column {name!r} looks like dates or times, such as {quoted(odd[:2])}, but is read as "
                f"categories. Write them as YYYY-MM-DD HH:MM, or confirm that with kinds={{{name!r}: 'category'}}."
            )
    return remarks


def _stand_in(numbers: np.ndarray) -> float | None:
    """Give a value that repeats far beyond all others, or is the one negative number and made of nines."""
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    if len(values) <= _FEW_VALUES:
        return None
    nines = re.fullmatch(r"-9+", f"{values[0]:.12g}") and values[1] >= 0
    if counts[0] >= 3 and (nines or values[1] - values[0] > 2 * (values[-1] - values[1])):
        return float(values[0])
    return float(values[-1]) if counts[-1] >= 3 and values[-1] - values[-2] > 2 * (values[-2] - values[0]) else None


def missing_codes(table: pd.DataFrame, kinds: Mapping[Any, Kind]) -> list[str]:
    """Name the numbers and dates, such as -999, that may stand for a missing value."""
    part, found = table.iloc[sampled(len(table))], []
    for name, kind in kinds.items():
        if kind != "category" and (code := _stand_in(numbers := as_numbers(part[name], kind))) is not None:
            cell = part[name][numbers == code].iloc[0]
            found.append(f"{cell:{'%Y-%m-%d' if kind == 'date' else '.12g'}} in {name!r}")
    return [
        f"The value {value} lies apart from all others, and counts as a number. Empty those cells if it means "
        "missing, or else confirm the column's kind with kinds=."
        for value in found[:5]
    ]


def placeholders(
    table: pd.DataFrame, tasks: CodedColumn, groups: CodedColumn, labels: LabelType, roles: Roles
) -> list[str]:
    """Name the tasks, groups and labels whose names may stand for a missing value."""
    remarks, task, sensitive = labels.doubts(), roles.task, roles.sensitive
    if vague := [name for name in groups.names if MAYBE_MISSING.intersection(normalise(name).split(" / "))]:
        remarks.append(f"{quoted(vague)} counts as a group of {quoted(sensitive)}. Empty it if it means missing.")
    if "na" in tasks.keys and table.iloc[:5000].drop(columns=list(task)).isin(["NA"]).to_numpy().any():
        remarks.append(f"'NA' counts as a task of {quoted(task)}, though elsewhere as missing. Empty it if it is that.")
    return remarks


def proxies(table: pd.DataFrame, kinds: Mapping[Any, Kind], protected: Mapping[Any, CodedColumn]) -> list[str]:
    """Name the features that alone nearly tell a group of a protected column."""
    sample, remarks = sampled(len(table)), []
    part = table.iloc[sample]
    for name, kind in kinds.items():
        codes = _codes(part[name], kind)
        for column, groups in protected.items():
            members = groups.codes[sample]
            large = np.flatnonzero(np.bincount(members) >= _LEAST_ROWS)
            shares = {code: revealed_share(codes, kind, members == code) for code in large}
            if shares and (share := shares[code := max(shares, key=shares.__getitem__)]) > _PROXY:
                remarks.append(
                    f"Column {name!r} is a near proxy of {column!r}: alone it tells {groups.names[code]!r} from the "
                    f"others with a score of {share:.2f}, where chance has 0 and a copy 1. If decisions must not "
                    "rest on the group, leave it out with drop=."
                )
    return remarks


def warn_left_out(index: pd.Index, columns: Sequence[Any], cells: pd.DataFrame | None = None) -> None:
    """Count and name the rows that lack a value which they need. ``cells`` are what they hold instead."""
    held = [] if cells is None else pd.unique(cells.to_numpy(dtype=object).ravel())
    spelled = [cell for cell in held if isinstance(cell, str) and normalise(cell) and normalise(cell) in UNKNOWN_GROUP]
    warn(
        f"{len(index):,} rows have no value in {quoted(columns)} and are left out: "
        f"those at index {quoted(index[:1000], 5) if len(index) <= 1000 else quoted(index[:5]) + ' and more'}."
        + (f" {quoted(spelled)} counts as missing; rename it if it is a value." if spelled else "")
    )


def unfit_groups(table: pd.DataFrame, sensitive: Sequence[Any], counts: np.ndarray) -> list[str]:
    """Name protected columns that look like a measurement, or like the label, from counts of (label, group)."""
    remarks = [remark for name in sensitive for remark in measurement_as_groups(code_column(table[name]).keys, name)]
    if len(counts) > 1 and ((counts > 0).sum(0) == 1).all():
        remarks.append(f"Each group of {quoted(sensitive)} has only one label. Check that sensitive= is not the label.")
    return remarks
