"""A label of yes or no."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lightning_fairmeta.core.codebook import NO_ANSWER, CodedColumn, as_list, matching
from lightning_fairmeta.core.sums import CRITERIA, GroupSums
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.labels.base import LabelType, Link, Terms
from lightning_fairmeta.labels.columns import as_in_file, code_labels, places_among, suggest_type
from lightning_fairmeta.tables import limits
from lightning_fairmeta.tables.dialect import UNKNOWN, Notation

if TYPE_CHECKING:
    from torch import Tensor

_COMPARED = {"demographic_parity": [[1], [1]], "equal_opportunity": [[0], [1]], "equalized_odds": [[1, 0], [0, 1]]}
_YES = frozenset({"yes", "y", "true", "t", "1"})
_STILL_OPEN = NO_ANSWER | {"pending", "undecided", "tbd", "unk", "don't know", "not stated", "not reported"}


def _may_mean(key: str, positive: str) -> bool:
    """Say whether a value looks like another spelling of a positive one: Y for yes, or a slip of the keyboard."""
    if key in (_YES if positive in _YES else ("yes", "true")):
        return True
    if not positive.isalpha() or key.endswith(positive) or positive.endswith(key):
        # Grades such as A and A-, and opposites such as hired and unhired.
        return False
    stem, longer = sorted((key, positive), key=len)
    if len(stem) > 3 and longer in (stem + "ed", stem + stem[-1] + "ed"):
        return True
    return len(positive) > 2 and key[0] == positive[0] and SequenceMatcher(None, key, positive).ratio() > 0.85


@dataclass(frozen=True)
class BinaryLabel(LabelType):
    """The classes 0 and 1, of which 1 is favourable, scored by one logit a row.

    Attributes:
        negative: The normalised values of the other class.
        positive: Those of the favourable class.
        values: What a negative and a positive prediction are called.
    """

    negative: list[str]
    positive: list[str]
    values: list[Any]

    name = "binary"
    link = Link.SIGMOID
    has_favourable = True
    criteria = CRITERIA
    variety = ("selection_rate", "positive_rate")

    @property
    def class_names(self) -> list[str]:
        return ["negative", "positive"]

    @classmethod
    def fit(cls, column: pd.Series, positive: Any, notation: Notation = UNKNOWN) -> BinaryLabel:
        """Divide a column's values. More than two are allowed only where ``positive`` is given."""
        coded = code_labels(column, limits.CATEGORIES, "labels")
        found = f"Column {column.name!r} holds {quoted(coded.names) or 'no value'}"
        if len(coded.keys) > 2 and positive is None:
            raise InputError(
                f"{found}, so the label is not binary. {suggest_type(column)} Otherwise mend the column, or give "
                "positive= the value, or a list of the values, that count as favourable."
            )
        label = cls.of_values(str(column.name), coded, positive, notation)
        if not label.positive:
            raise InputError(f"{found}, so no row is positive. Say which value is the favourable one with positive=.")
        if not label.negative:
            raise InputError(f"{found}, so every row is positive. A classifier needs rows of both classes.")
        return label

    @classmethod
    def of_values(
        cls, name: str, coded: CodedColumn, positive: Any, notation: Notation = UNKNOWN, argument: str = "positive"
    ) -> BinaryLabel:
        """Divide some values by ``positive``, or else by yes and no, and refuse one that would wrongly count as no."""
        wanted = as_list(positive) or [True]
        favourable = sorted({key for value in wanted for key in matching(value, coded.keys)})
        others = [key for key in coded.keys if key not in favourable]
        found = f"Column {name!r} holds {quoted(coded.names)}"
        # Rows that all say no need no yes among them.
        all_say_no = all(matching(False, [key]) for key in others)
        possible = [*coded.keys, "yes"] if all_say_no else coded.keys
        absent = [value for value in wanted if not matching(value, possible)]
        if positive is None and (absent or len(others) > 1):
            raise InputError(f"{found}. Say which value is the favourable outcome with {argument}=.")
        if absent and coded.keys:
            raise InputError(f"{found}, but never {argument}={quoted(absent)}. Choose among the values that occur.")

        name_of = dict(zip(coded.keys, coded.names, strict=True))
        alike = [name_of[key] for key in others if any(_may_mean(key, known) for known in favourable)]
        if alike and len(others) > 1:
            raise InputError(
                f"{found}, of which {quoted(alike)} would count as negative, though it looks like the positive value. "
                f"List it in {argument}= if it is that, or else rename it."
            )
        still_open = _STILL_OPEN - {f"not {key}" for key in favourable}
        if unknown := [name_of[key] for key in others if key in still_open]:
            raise InputError(
                f"{found}, of which {quoted(unknown)} would count as negative. Empty those cells if their answer is "
                "not known, or else write the negative value in them."
            )
        names = as_in_file([name_of[key] for key in others + favourable], notation)
        return cls(name, others, favourable, names if len(others) == len(favourable) == 1 else [0, 1])

    @classmethod
    def of_tensors(cls) -> BinaryLabel:
        return BINARY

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

    def check_targets(self, targets: Tensor, name: str) -> None:
        if len(wrong := targets[(targets != 0) & (targets != 1)]):
            raise InputError(
                f"{name} holds {quoted(wrong.unique())}. Give 1 for the favourable label, else 0. Other labels need "
                "target_type=, and classes num_classes=."
            )

    def _wanted_output(self) -> str:
        return (
            "one logit a row, of shape (rows,) or (rows, 1): end it with Linear(..., 1). For a logit of each class, "
            "give target_type='multiclass'."
        )

    def _row_losses(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")

    def decide(self, logits: Tensor) -> Tensor:
        return logits > 0

    def compared_matrix(self, criterion: str) -> np.ndarray:
        return np.array(_COMPARED[criterion])

    def relevance(self, logits: Tensor, compared: Tensor) -> Tensor:
        positive = logits.sigmoid().unsqueeze(-1)
        return (1 - positive) * compared[0] + positive * compared[1]

    def variety_in(self, sums: GroupSums) -> np.ndarray:
        return sums.pooled().compared().means[..., 0, 0]

    def spread(self, variety: Any) -> Any:
        return np.minimum(variety, 1 - variety)

    def describe_variety(self, decisions: float, labels: float | None = None) -> str:
        of_labels = "" if labels is None else f", of which {labels:.1%} are positive"
        return f"it selects {decisions:.1%} of the rows{of_labels}"

    def of_a_constant(self, label_variety: Any) -> Any:
        return 1 - self.spread(label_variety)

    def predictions(self, logits: Tensor) -> Any:
        return pd.Series(self.values).array.take(self.decide(logits).long().numpy())

    def scores(self, logits: Tensor) -> dict[str, Any]:
        """Return float64 probabilities, which are above .5 exactly where the decision is positive."""
        logits = logits.detach().cpu().double()
        scores = logits.sigmoid()
        return {"score": scores.clamp(min=0.5 + 2**-53).where(self.decide(logits), scores).numpy()}

    def probabilities(self, logits: Tensor, index: pd.Index) -> Any:
        return pd.DataFrame(self.scores(logits), index)["score"]

    def explain(self, terms: Terms) -> dict[str, Any]:
        changed = self.decide(terms.logits) != self.decide(terms.logits - terms.correction)
        return {
            "score_before": self.scores(terms.before)["score"],
            "task_shift": terms.shift.numpy(),
            "task_head": terms.head.numpy(),
            "correction": terms.correction.numpy(),
            "score": self.scores(terms.logits)["score"],
            "prediction": self.predictions(terms.logits),
            "changed": changed.numpy(),
        }

    @property
    def predicted(self) -> str:
        positive = self.values[1] if len(self.negative + self.positive) == 2 else " or ".join(self.positive)
        return f"that {self.column} is {positive}"

    def describe(self) -> dict[str, Any]:
        reading = f"The positive label is {quoted(self.positive)}, against {quoted(self.negative)}."
        return {"positive": self.positive, "negative": self.negative, "reading": reading}

    def name_means(self, means: Sequence[float]) -> dict[str, float]:
        return {"positive_rate": means[0]}


BINARY = BinaryLabel("", ["0"], ["1"], [0, 1])
"""The label of ready tensors."""
