"""Which values of the label column are the favourable outcome."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.functional.label_types import BINARY, LabelType
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import UNKNOWN, Notation
from lightning_fairmeta.tables.labels.base import (
    Columns,
    Labels,
    Terms,
    as_in_file,
    code_labels,
    places_among,
    suggest_type,
)
from lightning_fairmeta.tables.values import MAYBE_MISSING, as_list, matching


@dataclass(frozen=True)
class BinaryLabels(Labels):
    """The two classes of a label column.

    Attributes:
        negative: The normalised values of the other class.
        positive: Those of the favourable class.
        values: What a negative and a positive prediction are called.
    """

    negative: list[str]
    positive: list[str]
    values: list[Any]
    target_type = "binary"

    @classmethod
    def check_settings(cls, positive: Any, balance_classes: bool = False) -> None:
        pass

    @classmethod
    def fit(cls, column: pd.Series, positive: Any, notation: Notation = UNKNOWN) -> "BinaryLabels":
        """Divide a column's values. More than two are allowed only where ``positive`` is given."""
        coded, name = code_labels(column, limits.CATEGORIES, "labels"), column.name
        found = f"Column {name!r} holds {quoted(coded.names) or 'no value'}"
        wanted = as_list(positive)
        if len(coded.keys) > 2 and positive is None:
            raise InputError(
                f"{found}, so the label is not binary. {suggest_type(column)} Otherwise mend the column, or give "
                "positive= the value, or a list of the values, that count as favourable."
            )
        if not wanted and not matching(True, coded.keys):
            raise InputError(f"{found}. Say which value is the favourable outcome with positive=.")
        if absent := [value for value in wanted if not matching(value, coded.keys)]:
            raise InputError(f"{found}, but never positive={quoted(absent)}. Choose among the values that occur.")
        favourable = sorted({key for value in wanted or [True] for key in matching(value, coded.keys)})
        others = [key for key in coded.keys if key not in favourable]
        if not others:
            raise InputError(f"{found}, so every row is positive. A classifier needs rows of both classes.")
        names = [coded.names[coded.keys.index(key)] for key in others + favourable]
        if len(others) > 1 and pd.api.types.is_scalar(positive):
            warn(
                f"{positive!r} is the favourable label, against all of {quoted(names[: len(others)])}. Check that none "
                f"is a misspelling of it or means missing. Give positive=[{positive!r}] to confirm that."
            )
        names = as_in_file(names, notation)
        return cls(str(name), others, favourable, names if len(names) == 2 else [0, 1])

    @classmethod
    def of_tensors(cls) -> None:
        return None

    @property
    def label_type(self) -> LabelType:
        return BINARY

    @property
    def class_names(self) -> list[str]:
        return ["negative", "positive"]

    def transform(self, column: pd.Series, notation: Notation = UNKNOWN) -> np.ndarray:
        targets = np.array([*[0] * len(self.negative), *[1] * len(self.positive), np.nan])
        return targets[places_among(column, self.negative + self.positive)]

    def recode(self, targets: np.ndarray, source: Any) -> np.ndarray:
        targets = super().recode(targets, source)
        if not (source.transform(pd.Series(self.positive)) == 1).all():
            raise InputError(
                f"The model's favourable label is {quoted(self.positive)}, but this data's is "
                f"{quoted(source.positive)}. Give the same positive= as in training."
            )
        return targets

    def predictions(self, logits: Tensor) -> Any:
        return pd.Series(self.values).array.take(BINARY.decide(logits).long().numpy())

    def scores(self, logits: Tensor) -> Columns:
        return {"score": BINARY.scores(logits).numpy()}

    def probabilities(self, logits: Tensor, index: pd.Index) -> Any:
        return pd.DataFrame(self.scores(logits), index)["score"]

    def of_held_out(self, logits: Tensor) -> Columns:
        return self.scores(logits)

    def explain(self, terms: Terms) -> Columns:
        before, shift, correction, logits = terms
        changed = BINARY.decide(logits) != BINARY.decide(logits - correction)
        parts = {"score_before": BINARY.scores(before), "task_shift": shift, "correction": correction}
        after = self.scores(logits) | {"prediction": self.predictions(logits), "changed": changed.numpy()}
        return {name: part.numpy() for name, part in parts.items()} | after

    @property
    def shown(self) -> str:
        """The positive label, in words."""
        return str(self.values[1]) if len(self.negative + self.positive) == 2 else " or ".join(self.positive)

    @property
    def predicted(self) -> str:
        return f"that {self.column} is {self.shown}"

    def describe(self) -> dict[str, Any]:
        reading = f"The favourable label is {quoted(self.positive)}, against {quoted(self.negative)}."
        return {"positive": self.positive, "negative": self.negative, "reading": reading}

    def name_means(self, means: Sequence[float]) -> dict[str, float]:
        return {"positive_rate": means[0]}

    def doubts(self) -> list[str]:
        if len(self.negative) > 1 and (unclear := sorted(MAYBE_MISSING.intersection(self.negative))):
            return [f"The label {quoted(unclear)} counts as unfavourable. Empty it if it means missing."]
        return []

    def to_plain(self) -> dict[str, Any]:
        # Labels that name no type are binary, as all are in format version 1.
        return asdict(self)


ZERO_AND_ONE = BinaryLabels("", ["0"], ["1"], [0, 1])
"""Those of a model that stores none."""
