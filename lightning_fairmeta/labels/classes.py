"""A label that is one of several classes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import MAYBE_MISSING, MISSING, CodedColumn, normalise
from lightning_fairmeta.core.sums import GroupSums
from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.labels.base import LabelType, Link, Terms
from lightning_fairmeta.labels.columns import as_in_file, code_labels, places_among
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import UNKNOWN, Notation

if TYPE_CHECKING:
    from torch import Tensor


def about_letter_case(spellings: Iterable[Any], column: Any) -> list[str]:
    """Name the spellings that count as one class, since only their capitals differ. AA and Aa can be two."""
    alike = defaultdict(list)
    for text in dict.fromkeys(" ".join(cell.split()) for cell in spellings if isinstance(cell, str)):
        alike[text.casefold()].append(text)
    merged = [texts for key, texts in alike.items() if len(texts) > 1 and normalise(key) not in MISSING]
    if not merged:
        return []
    listed = "; ".join(" and ".join(map(repr, texts)) for texts in merged[:3])
    return [f"In {column!r}, {listed} count as one class. If they are not, rename one."]


@dataclass(frozen=True)
class ClassLabel(LabelType):
    """Classes from 0, scored by a logit for each. The gap is that of the class whose rates differ most.

    Attributes:
        keys: Their normalised values, in the order of the outputs: numbers by size, and then words by the alphabet.
        values: What a prediction of each is called.
    """

    keys: list[str]
    values: list[Any]

    name = "multiclass"
    link = Link.SOFTMAX
    # The last points of the widest gap take closing every class's, which costs far more than closing one.
    mild_gap = 0.1

    @property
    def class_names(self) -> list[str]:
        return list(map(str, self.values))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.keys),)

    @classmethod
    def fit(cls, column: pd.Series, positive: Any, notation: Notation = UNKNOWN) -> ClassLabel:
        coded = code_labels(column, limits.CLASSES, "classes")
        if len(coded.keys) < 2:
            raise InputError(
                f"Column {column.name!r} holds {quoted(coded.names) or 'no value'}. A classifier needs two classes."
            )
        warn(*about_letter_case(column.unique(), column.name))
        return cls.of_values(str(column.name), coded, notation)

    @classmethod
    def of_values(cls, name: str, coded: CodedColumn, notation: Notation = UNKNOWN) -> ClassLabel:
        order = np.lexsort((coded.keys, pd.to_numeric(pd.Series(coded.keys), errors="coerce").to_numpy(float)))
        keys = [coded.keys[place] for place in order]
        names = [coded.names[place] for place in order]
        return cls(name, keys, as_in_file(names, notation))

    @classmethod
    def of_codes(cls, count: int) -> ClassLabel:
        return cls("", list(map(str, range(count))), list(range(count)))

    @classmethod
    def of_tensors(cls) -> ClassLabel:
        raise InputError("With a loader of your own and target_type='multiclass', give the model num_classes=.")

    def transform(self, column: pd.Series, notation: Notation = UNKNOWN) -> np.ndarray:
        places = places_among(column, self.keys)
        return np.where(places < 0, np.nan, places)

    def recode(self, targets: np.ndarray, source: Any) -> np.ndarray:
        codes = super().recode(targets, source).astype(int)
        return self.transform(pd.Series(source.values, name=source.column, dtype=object))[codes]

    def check_targets(self, targets: Tensor, name: str) -> None:
        if len(wrong := targets[(targets < 0) | (targets >= self.num_classes) | (targets != targets.long())]):
            raise InputError(
                f"{name} holds {quoted(wrong.unique())}, but the model's classes are 0 to {self.num_classes - 1}."
            )

    def _wanted_output(self) -> str:
        return f"a logit for each of the {self.num_classes} classes: end it with Linear(..., {self.num_classes})."

    def _row_losses(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        return -logits.log_softmax(-1).gather(-1, targets.where(mask, 0).long().unsqueeze(-1)).squeeze(-1)

    def constrained(self, logits: Tensor, score: str) -> Tensor:
        # Adding one number to all of a row's logits changes nothing, so it must not change the covariance.
        return logits.softmax(-1) if score == "probability" else logits - logits.mean(-1, keepdim=True)

    def decide(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def outcomes(self, decisions: Tensor) -> Tensor:
        from torch import arange

        return (decisions.unsqueeze(-1) == arange(self.num_classes, device=decisions.device)).double()

    def variety_in(self, sums: GroupSums) -> np.ndarray:
        return 1 - sums.pooled().compared().means[..., 0].max(-1)

    def describe_variety(self, decisions: float, labels: float | None = None) -> str:
        of_labels = "" if labels is None else f", while the commonest label has {1 - labels:.1%}"
        return f"{1 - decisions:.1%} of the rows get one class{of_labels}"

    def of_a_constant(self, label_variety: Any) -> Any:
        return 1 - label_variety

    def _named(self, name: str, values: Tensor) -> dict[str, Any]:
        return {f"{name}_{label}": column for label, column in zip(self.values, values.numpy().T, strict=True)}

    def predictions(self, logits: Tensor) -> Any:
        return pd.Series(self.values).array.take(self.decide(logits).numpy())

    def scores(self, logits: Tensor) -> dict[str, Any]:
        return self._named("score", logits.double().softmax(-1))

    def probabilities(self, logits: Tensor, index: pd.Index) -> Any:
        return pd.DataFrame(logits.double().softmax(-1).numpy(), index, self.values)

    def explain(self, terms: Terms) -> dict[str, Any]:
        changed = self.decide(terms.logits) != self.decide(terms.logits - terms.correction)
        return {
            **self._named("score_before", terms.before.softmax(-1)),
            **self._named("task_shift", terms.shift),
            **self._named("task_head", terms.head),
            **self._named("correction", terms.correction),
            **self.scores(terms.logits),
            "prediction": self.predictions(terms.logits),
            "changed": changed.numpy(),
        }

    @property
    def predicted(self) -> str:
        return f"the class of {self.column}"

    def describe(self) -> dict[str, Any]:
        return {"classes": self.values, "reading": f"The classes are {quoted(self.values, limits.CLASSES)}."}

    def name_means(self, means: Sequence[float]) -> dict[str, float]:
        return {f"rate_{label}": mean for label, mean in zip(self.values, means, strict=True)}

    def doubts(self) -> list[str]:
        if unclear := sorted(MAYBE_MISSING.intersection(self.keys)):
            return [f"The label {quoted(unclear)} counts as a class. Empty it if it means missing."]
        return []
