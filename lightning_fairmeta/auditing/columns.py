"""Reading the decisions, labels and counts of an audited table."""

import math
import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from lightning_fairmeta.auditing.tally import Tally
from lightning_fairmeta.core.codebook import as_list, code_column, find_columns, normalise
from lightning_fairmeta.errors import InputError, check_flags, counted, quoted
from lightning_fairmeta.labels import BINARY, NUMBER, BinaryLabel, ClassLabel, LabelType, NumberLabel
from lightning_fairmeta.labels.classes import about_letter_case
from lightning_fairmeta.labels.numbers import robust_spread
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import Notation
from lightning_fairmeta.tables.kinds import as_numbers, typed
from lightning_fairmeta.tables.missing import codes_among_numbers, without_codes

_MOST_ANSWERS = 20
# As surveys and registers write an answer that is missing: -1, -9, 9, 77, 98, 999 and the like.
_MISSING_CODE = re.compile(r"-\d+|(?:7+|8+|9+)[7-9]?")
# Rarer codes among numbers move a rate by less than a point, and do not set the unit of a gap.
_LEAST_SHARE_OF_CODES = 0.01
_NO_ANSWERS = (
    "Give a column of yes and no, or give scores as score_column= with a threshold=. For predicted classes or numbers, "
    "give target_type='multiclass' or 'continuous'."
)


@dataclass(frozen=True)
class DecisionColumns:
    """The arguments of `audit` that say where its decisions and labels are."""

    label_class: type[LabelType]
    decision: Any
    target: Any
    positive: Any
    positive_target: Any
    score_column: Any
    threshold: Any
    missing: Any
    check: bool

    def __post_init__(self) -> None:
        check_flags(check=self.check)
        for argument in ("positive", "positive_target", "score_column", "threshold"):
            if getattr(self, argument) is not None:
                self.label_class.require_favourable(f"{argument}=", "Name the predictions with decision= alone.")
        has_decision = self.decision is not None
        has_score = self.score_column is not None
        if has_decision == has_score or (has_decision and self.threshold is not None):
            raise InputError("Give either decision=, a column of decisions, or score_column= with threshold=.")
        is_number = isinstance(self.threshold, Real) and not isinstance(self.threshold, bool)
        if has_score and not (is_number and math.isfinite(self.threshold)):
            raise InputError(
                f"With score_column=, give threshold=, the least score that is selected, not {self.threshold!r}."
            )

    @property
    def names(self) -> list[Any]:
        """The columns of the decision or score and, if there is one, of the label."""
        return [self.score_column if self.decision is None else self.decision, *as_list(self.target)]

    @property
    def amounts(self) -> list[Any]:
        """The columns that are read as numbers."""
        return self.names if self.label_class.is_amount else as_list(self.score_column)

    def read(self, part: pd.DataFrame, notation: Notation) -> dict[str, Any]:
        """Return the ``decision`` and ``label`` of a part's rows, as numbers or as cells that `interpret` reads."""
        arguments = ("score_column=" if self.decision is None else "decision=", "target=")
        values: dict[str, Any] = {"label": np.full(len(part), np.nan)}
        # A 0 or 1 in missing= is the code of a group, and no missing answer.
        codes = [code for code in as_list(self.missing) if normalise(code) not in ("0", "1")]
        for role, name, argument in zip(("decision", "label"), self.names, arguments, strict=False):
            (header,) = find_columns(part, [name], argument)
            values[role] = without_codes(part[[header]], {header: codes} if codes else {})[header]
            if self.label_class.is_amount:
                values[role] = NUMBER.transform(values[role], notation)
                self._refuse_codes(header, _codes_in_amounts(values[role]))
        if self.decision is None:
            scores = typed(values["decision"], "number", notation, "Mend or empty those cells, or check decimal=")
            # A float32 score of 0.7 lies just below the float64 0.7.
            threshold = float(np.float32(self.threshold)) if str(scores.dtype).lower() == "float32" else self.threshold
            numbers = as_numbers(scores, "number")
            self._refuse_codes(self.score_column, _codes_in_amounts(numbers))
            values["decision"] = np.where(np.isnan(numbers), np.nan, numbers >= threshold)
            values["at_threshold"] = numbers == threshold
        return values

    def _refuse_codes(self, name: Any, codes: list[str]) -> None:
        if codes and self.check:
            raise InputError(
                f"Column {name!r} holds {', '.join(codes)}, which looks like a code for a missing value. List it in "
                "missing=, or pass check=False if it is real. An answer then counts as no, unless it is in positive=."
            )

    def check_limits(self, tally: Tally) -> None:
        """Refuse a column with more values than its type of label has."""
        for role, name in zip(("decision", "label"), self.names, strict=False):
            if name in self.amounts:
                continue
            if self.label_class.has_favourable:
                tally.check_limit(role, name, _MOST_ANSWERS, "different values", _NO_ANSWERS)
            else:
                tally.check_limit(role, name, limits.CLASSES, "classes", "Join rare ones. " + _NO_ANSWERS)

    def interpret(self, values: pd.DataFrame) -> tuple[LabelType, str, list[str]]:
        """Turn the counted decisions and labels into targets. Return their type, the decision in words, and notes."""
        if self.label_class.is_amount:
            return self._as_numbers(values)
        if self.label_class.has_favourable:
            return self._as_selections(values)
        return self._as_classes(values)

    def _as_selections(self, values: pd.DataFrame) -> tuple[LabelType, str, list[str]]:
        notes: list[str] = []
        if self.target is not None:
            positive = self.positive if self.positive_target is None else self.positive_target
            self._read_answers(values, "label", self.target, positive, "positive_target", notes)
        if self.decision is not None:
            chosen = self._read_answers(values, "decision", self.decision, self.positive, "positive", notes)
            return BINARY, f"{self.decision} is {chosen}", notes
        if ties := values["rows"][values["at_threshold"]].sum():
            notes.append(f"A score exactly at the threshold counts as selected. That concerns {counted(ties, 'row')}.")
        return BINARY, f"{self.score_column} is at least {self.threshold:g}", notes

    def _read_answers(
        self, values: pd.DataFrame, role: str, name: Any, positive: Any, argument: str, notes: list[str]
    ) -> str:
        """Turn a column of answers into 0 and 1, and return the positive ones in words."""
        coded = code_column(values[role])
        if positive is None and len(coded.keys) > 2:
            raise InputError(
                f"Column {name!r} holds {quoted(coded.names)}. Say which value is the positive one with {argument}=. "
                "To compare the rate of each, give target_type='multiclass'."
            )
        label = BinaryLabel.of_values(str(name), coded, positive, argument=argument)
        self._refuse_codes(name, _codes_in_answers(coded.keys, label.negative))
        values[role] = label.transform(values[role])
        if len(label.negative) > 1:
            notes.append(
                f"In {name!r}, all of {quoted(coded.outside(label.positive), _MOST_ANSWERS)} count as negative."
            )
        return " or ".join(map(str, coded.outside(label.negative) or as_list(positive) or ["yes"]))

    def _as_classes(self, values: pd.DataFrame) -> tuple[LabelType, str, list[str]]:
        roles = ["decision", "label"][: len(self.names)]
        each = [code_column(values[role]) for role in roles]
        if len(each) > 1 and each[0].keys and each[1].keys and set(each[0].keys).isdisjoint(each[1].keys):
            raise InputError(
                f"Column {self.decision!r} holds {quoted(each[0].names)}, but {self.target!r} {quoted(each[1].names)}. "
                "Spell the classes alike in both."
            )
        cells = pd.Series([cell for role in roles for cell in values[role].unique()], dtype=object)
        label_type = ClassLabel.of_values(str(self.decision), code_column(cells))
        for role in roles:
            values[role] = label_type.transform(values[role])
        return label_type, label_type.column, label_type.doubts() + about_letter_case(cells, self.decision)

    def _as_numbers(self, values: pd.DataFrame) -> tuple[LabelType, str, list[str]]:
        """Standardise the numbers by the decisions' own median and spread, since no training gives a unit."""
        decided = values.dropna(subset="decision")
        decisions = decided["decision"].to_numpy()
        spread = robust_spread(decisions, decided["rows"].to_numpy())
        median = float(np.median(decisions)) if len(decided) else 0.0
        label_type = NumberLabel(str(self.decision), median, spread or 1.0)
        values[["decision", "label"]] = label_type.from_users(values[["decision", "label"]])
        return label_type, label_type.column, label_type.about_extremes(decisions) if spread else []


def _codes_in_amounts(numbers: np.ndarray) -> list[str]:
    found = codes_among_numbers(numbers)
    return [code for code, value in found.items() if (numbers == value).mean() >= _LEAST_SHARE_OF_CODES]


def _codes_in_answers(keys: list[str], negative: list[str]) -> list[str]:
    """Return the negative answers that look like codes, and do not continue a scale such as 1 to 9 or -2 to 2."""
    codes = [key for key in negative if _MISSING_CODE.fullmatch(key)]
    numbers = {int(key) for key in keys if key.removeprefix("-").isdecimal()}
    scale = {int(key) for key in keys if key.isdecimal() and key not in codes}
    for number in sorted(numbers):
        if number > 0 and number - 1 in scale:
            scale.add(number)
    is_symmetric = -2 in numbers and numbers == {-number for number in numbers}
    if is_symmetric or set(keys) == {"-1", "1"}:
        return []
    return [key for key in codes if int(key) not in scale]


def read_counts(part: pd.DataFrame, name: Any, notation: Notation) -> np.ndarray:
    """Return how many people each row stands for."""
    column = part[find_columns(part, [name], "count=")[0]]
    counts = as_numbers(typed(column, "number", notation, "count= must name a column of whole numbers"), "number")
    wrong = ~(counts >= 0) | (counts != counts.round())
    if wrong.any():
        raise InputError(
            f"Column {column.name!r} holds {quoted(column[wrong], 3)}, first at index "
            f"{quoted(column.index[wrong][:1])}. count= needs a whole number of people in every row. "
            "Survey weights are no counts."
        )
    return counts.astype(np.int64)
