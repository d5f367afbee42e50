"""A label column in which each value is a class."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.functional.label_types import ClassLabel, LabelType
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import UNKNOWN, Notation
from lightning_fairmeta.tables.labels.base import Columns, Labels, Terms, as_in_file, code_labels, places_among
from lightning_fairmeta.tables.values import MAYBE_MISSING, MISSING, CodedColumn, normalise


def about_letter_case(spellings: Iterable[Any], column: Any) -> list[str]:
    """Name the spellings that count as one class, since only their capitals differ. AA and Aa can be two."""
    alike = defaultdict(list)
    for text in dict.fromkeys(" ".join(own.split()) for own in spellings if isinstance(own, str)):
        alike[text.casefold()].append(text)
    merged = [" and ".join(map(repr, own)) for key, own in alike.items() if own[1:] and normalise(key) not in MISSING]
    said = f"In {column!r}, {'; '.join(merged[:3])} count as one class. If they are not, rename one."
    return [said] * bool(merged)


@dataclass(frozen=True)
class ClassLabels(Labels):
    """Classes in the order of the model's outputs: numbers by size, and then words by the alphabet.

    Attributes:
        keys: Their normalised values.
        values: What a prediction of each is called.
    """

    keys: list[str]
    values: list[Any]
    target_type = "multiclass"

    @classmethod
    def fit(cls, column: pd.Series, positive: Any, notation: Notation = UNKNOWN) -> "ClassLabels":
        coded = code_labels(column, limits.CLASSES, "classes")
        if len(coded.keys) < 2:
            raise InputError(
                f"Column {column.name!r} holds {quoted(coded.names) or 'no value'}. A classifier needs two classes."
            )
        warn(*about_letter_case(column.unique(), column.name))
        return cls.of_values(str(column.name), coded, notation)

    @classmethod
    def of_values(cls, name: str, coded: CodedColumn, notation: Notation = UNKNOWN) -> "ClassLabels":
        order = np.lexsort((coded.keys, pd.to_numeric(pd.Series(coded.keys), errors="coerce").to_numpy(float)))
        keys, names = ([part[place] for place in order] for part in (coded.keys, coded.names))
        return cls(name, keys, as_in_file(names, notation))

    @classmethod
    def of_codes(cls, count: int) -> "ClassLabels":
        return cls("", list(map(str, range(count))), list(range(count)))

    @classmethod
    def of_tensors(cls) -> "ClassLabels":
        raise InputError("With a loader of your own and target_type='multiclass', give the model num_classes=.")

    @property
    def label_type(self) -> LabelType:
        return ClassLabel(len(self.keys))

    @property
    def class_names(self) -> list[str]:
        return list(map(str, self.values))

    def transform(self, column: pd.Series, notation: Notation = UNKNOWN) -> np.ndarray:
        return np.r_[: len(self.keys), np.nan][places_among(column, self.keys)]

    def recode(self, targets: np.ndarray, source: Any) -> np.ndarray:
        codes = super().recode(targets, source).astype(int)
        return self.transform(pd.Series(source.values, name=source.column, dtype=object))[codes]

    def _named(self, name: str, values: Tensor) -> Columns:
        return {f"{name}_{label}": own for label, own in zip(self.values, values.numpy().T, strict=True)}

    def predictions(self, logits: Tensor) -> Any:
        return pd.Series(self.values).array.take(self.label_type.decide(logits).numpy())

    def scores(self, logits: Tensor) -> Columns:
        return self._named("score", logits.double().softmax(-1))

    def probabilities(self, logits: Tensor, index: pd.Index) -> Any:
        return pd.DataFrame(logits.double().softmax(-1).numpy(), index, self.values)

    def explain(self, terms: Terms) -> Columns:
        before, shift, correction, logits = terms
        changed = self.label_type.decide(logits) != self.label_type.decide(logits - correction)
        parts = self._named("score_before", before.softmax(-1)) | self._named("task_shift", shift)
        after = self.scores(logits) | {"prediction": self.predictions(logits), "changed": changed.numpy()}
        return parts | self._named("correction", correction) | after

    @property
    def predicted(self) -> str:
        return f"the class of {self.column}"

    def describe(self) -> dict[str, Any]:
        return {"classes": self.values, "reading": f"The classes are {quoted(self.values, limits.CLASSES)}."}

    def name_means(self, means: Sequence[float]) -> dict[str, float]:
        return {f"rate_{label}": mean for label, mean in zip(self.values, means, strict=True)}

    def doubts(self) -> list[str]:
        unclear = sorted(MAYBE_MISSING.intersection(self.keys))
        return [f"The label {quoted(unclear)} counts as a class. Empty it if it means missing."] * bool(unclear)
