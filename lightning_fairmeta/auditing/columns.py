"""Reading the decisions and true labels of an audited table, a part at a time, for each type of label."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.tally import Tally
from lightning_fairmeta.core.codebook import Register, as_list, code_column, find_columns, matching, normalise
from lightning_fairmeta.errors import InputError, check_choice, counted, quoted
from lightning_fairmeta.labels import BINARY, NUMBER, ClassLabel, LabelType, NumberLabel
from lightning_fairmeta.labels.classes import about_letter_case
from lightning_fairmeta.labels.columns import code_labels
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import Notation
from lightning_fairmeta.tables.kinds import as_numbers, typed

_MOST_VALUES = 20


class _YesOrNo:
    """Reads a column of decisions or labels, a part at a time. ``argument`` is the one that names its positive."""

    def __init__(self, name: Any, role: str, positive: Any, argument: str = "positive") -> None:
        self.name, self._role, self._positive, self._argument = name, role, positive, argument
        self._wanted, self._values = as_list(positive) or [True], Register()

    def _are_positive(self) -> list[bool]:
        return [any(matching(value, [key]) for value in self._wanted) for key in self._values.codes]

    def read(self, part: pd.DataFrame, notation: Notation) -> np.ndarray:
        """Give 1, 0, or NaN where the cell is empty."""
        (name,) = find_columns(part, [self.name], f"{self._role}=")
        advice = (
            "Give a column of yes and no, or give scores as score_column= with a threshold=. For predicted classes or "
            "numbers, give target_type='multiclass' or 'continuous'."
        )
        limits.check_distinct(part, [name], _MOST_VALUES, "different values", advice)
        codes = self._values.add(code_column(part[name]))
        limits.check_limit(len(self._values.names), _MOST_VALUES, f"different values in {name!r}", advice)
        return np.array([*self._are_positive(), np.nan])[codes]

    def _named(self, positive: bool) -> list[Any]:
        return [name for name, own in zip(self._values.names, self._are_positive(), strict=True) if own == positive]

    def remarks(self) -> Iterator[str]:
        """Refuse a positive value that seems mistaken, now that all rows are read. Name what counts as negative."""
        found, negatives = f"Column {self.name!r} holds {quoted(self._values.names)}", self._named(False)
        # Rows that all say no need no yes among them.
        keys = [*self._values.codes, *["yes"] * all(matching(False, [normalise(name)]) for name in negatives)]
        absent = [value for value in self._wanted if self._values.names and not matching(value, keys)]
        if self._positive is None and (absent or len(negatives) > 1):
            classes = " To compare the rate of each, give target_type='multiclass'." * (len(self._values.names) > 2)
            raise InputError(f"{found}. Say which value is the positive one with {self._argument}=.{classes}")
        if absent:
            raise InputError(f"{found}, but never {quoted(absent)}. Name its positive value with {self._argument}=.")
        if len(negatives) > 1:
            yield f"In {self.name!r}, all of {quoted(negatives, _MOST_VALUES)} count as negative."

    def __str__(self) -> str:
        return f"{self.name} is {' or '.join(map(str, self._named(True) or self._wanted))}"


class _Threshold:
    """Reads a column of scores as decisions."""

    def __init__(self, name: Any, threshold: Any) -> None:
        if isinstance(threshold, bool) or not isinstance(threshold, Real) or not math.isfinite(threshold):
            raise InputError(
                f"With score_column=, give threshold=, the least score that is selected, not {threshold!r}."
            )
        self.name, self._threshold, self._ties = name, float(threshold), 0

    def read(self, part: pd.DataFrame, notation: Notation) -> np.ndarray:
        (name,) = find_columns(part, [self.name], "score_column=")
        column = typed(part[name], "number", notation, "Mend or empty those cells, or check decimal=")
        # A float32 score of 0.7 lies just below the float64 0.7.
        threshold = float(np.float32(self._threshold)) if str(column.dtype).lower() == "float32" else self._threshold
        scores = as_numbers(column, "number")
        self._ties += int((scores == threshold).sum())
        return np.where(np.isnan(scores), np.nan, scores >= threshold)

    def remarks(self) -> Iterator[str]:
        if self._ties:
            yield f"A score exactly at the threshold counts as selected. That concerns {counted(self._ties, 'row')}."

    def __str__(self) -> str:
        return f"{self.name} is at least {self._threshold:g}"


class Named(NamedTuple):
    """The arguments of `audit` that say where its decisions and labels are."""

    decision: Any
    target: Any
    positive: Any
    positive_target: Any
    score_column: Any
    threshold: Any


class Found(NamedTuple):
    """What the tally's values stand for, what the decision is in words, and remarks on the reading."""

    labels: LabelType
    decision: str
    remarks: list[str]


class Columns(ABC):
    """Reads both columns.

    Attributes:
        names: Of the decision and, if there is one, the label.
        amounts: Those that are read as numbers.
    """

    label_type: ClassVar[LabelType]

    def __init__(self, named: Named) -> None:
        for argument in named._fields[2:]:
            if getattr(named, argument) is not None:
                self.label_type.require_favourable(f"{argument}=", "Name the predictions with decision= alone.")
        if (named.decision is None) == (named.score_column is None) or None not in (named.decision, named.threshold):
            raise InputError("Give either decision=, a column of decisions, or score_column= with threshold=.")
        self.names = [named.score_column if named.decision is None else named.decision, *as_list(named.target)]
        self.amounts = as_list(named.score_column)

    def read(self, part: pd.DataFrame, notation: Notation) -> tuple[np.ndarray, np.ndarray]:
        """Give the labels and the decisions, with NaN where missing."""
        decisions, *labels = (self._read(place, part, notation) for place in range(len(self.names)))
        return labels[0] if labels else np.full(len(part), np.nan), decisions

    def _column(self, place: int, part: pd.DataFrame) -> pd.Series:
        return part[find_columns(part, [self.names[place]], ("decision=", "target=")[place])[0]]

    @abstractmethod
    def _read(self, place: int, part: pd.DataFrame, notation: Notation) -> np.ndarray: ...

    @abstractmethod
    def finish(self, tally: Tally) -> Found:
        """Give the tally its final values, now that all rows are read."""


class _Selections(Columns):
    label_type = BINARY

    def __init__(self, named: Named) -> None:
        super().__init__(named)
        decision, target, positive, wanted, scores, threshold = named
        self._readers: list[_Threshold | _YesOrNo] = [
            _Threshold(scores, threshold) if decision is None else _YesOrNo(decision, "decision", positive)
        ]
        if target is not None:
            self._readers.append(_YesOrNo(target, "target", positive if wanted is None else wanted, "positive_target"))

    def _read(self, place: int, part: pd.DataFrame, notation: Notation) -> np.ndarray:
        return self._readers[place].read(part, notation)

    def finish(self, tally: Tally) -> Found:
        return Found(BINARY, str(self._readers[0]), [said for own in self._readers for said in own.remarks()])


class _Classes(Columns):
    # The number of classes is known only at the end.
    label_type = ClassLabel.of_codes(2)

    def __init__(self, named: Named) -> None:
        super().__init__(named)
        self._values, self._spellings = Register(), dict[Any, None]()

    def _read(self, place: int, part: pd.DataFrame, notation: Notation) -> np.ndarray:
        codes = self._values.add(code_labels(column := self._column(place, part), limits.CLASSES, "classes"))
        self._spellings |= dict.fromkeys(column.dropna().unique())
        limits.check_limit(
            len(self._values.names), limits.CLASSES, f"classes in {quoted(self.names)}", "Join rare ones."
        )
        return np.where(codes < 0, np.nan, codes)

    def finish(self, tally: Tally) -> Found:
        values, cells = pd.Series(self._values.names, name=self.names[0], dtype=object), tally.cells
        ours, theirs = (set(values[cells[role].dropna().unique().astype(int)]) for role in ("decision", "label"))
        if ours and theirs and not ours & theirs:
            raise InputError(
                f"Column {self.names[0]!r} holds {quoted(sorted(ours, key=str))}, but {self.names[1]!r} "
                f"{quoted(sorted(theirs, key=str))}. Spell the classes alike in both."
            )
        labels = ClassLabel.of_values(str(self.names[0]), self._values.as_column())
        codes = np.r_[labels.transform(values), np.nan]
        tally.recode(lambda earlier: codes[np.nan_to_num(earlier, nan=-1).astype(int)])
        return Found(labels, labels.column, labels.doubts() + about_letter_case(self._spellings, self.names[0]))


class _Numbers(Columns):
    label_type = NUMBER

    def __init__(self, named: Named) -> None:
        super().__init__(named)
        self.amounts = self.names

    def _read(self, place: int, part: pd.DataFrame, notation: Notation) -> np.ndarray:
        return NumberLabel("").transform(self._column(place, part), notation)

    def finish(self, tally: Tally) -> Found:
        """There is no training to take a unit from, so it is the decisions' own standard deviation."""
        cells = tally.cells.dropna(subset="decision")
        decisions = cells["decision"].to_numpy().repeat(cells["rows"])
        labels, remarks = NumberLabel(str(self.names[0])), []
        if len(decisions) and np.ptp(decisions):
            labels, remarks = labels.scaled_to(decisions), labels.about_extremes(decisions)
        tally.recode(labels.from_users)
        return Found(labels, labels.column, remarks)


_COLUMNS: dict[str, type[Columns]] = {"binary": _Selections, "multiclass": _Classes, "continuous": _Numbers}


def columns_for(target_type: str, named: Named) -> Columns:
    check_choice("target_type", target_type, _COLUMNS)
    return _COLUMNS[target_type](named)
