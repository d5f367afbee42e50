"""What every type of label provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import IntEnum
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd

from lightning_fairmeta.core.sums import PARITY, GroupSums, divide
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.tables.dialect import UNKNOWN, Notation

if TYPE_CHECKING:
    from torch import Tensor

TargetType = Literal["binary", "multiclass", "continuous"]


class Link(IntEnum):
    """The inverse link, from logits to the expected label. The loss has that expectation less the label as gradient."""

    SIGMOID = 0
    SOFTMAX = 1
    IDENTITY = 2


class Terms(NamedTuple):
    """The terms that add up to a corrected model's ``logits``, for each row."""

    before: Tensor
    shift: Tensor
    head: Tensor
    correction: Tensor
    logits: Tensor


@dataclass(frozen=True)
class LabelType(ABC):
    """A label column of one type.

    *Targets* are its values as the floats that a model takes, with NaN where missing. *Logits* are whatever the network
    gives, and a *decision* is the prediction that follows, on the scale of the targets.

    Attributes:
        is_amount: Whether the label is a number, and not a choice.
        has_favourable: Whether one decision is the good one, as capacities and error rates assume.
        widest_gap: No gap exceeds it.
        mild_gap: Below it, a correction gives up less to close a gap.
        measures: Two figures of how well a model predicts. The second does not depend on how common a label is.
        other_gaps: The figures that are logged beside the parity gap, and need no labels.
        variety: The names of the figures of how much an episode's decisions vary, and its labels.
        least_variety: Decisions that vary less than this share of what the labels do are nearly constant.
        worse: What a message calls a worse value of the first measure.
        cost: What a correction gives up, in words. ``cost_heading`` heads its column.
    """

    column: str

    name: ClassVar[TargetType]
    link: ClassVar[Link]
    is_amount: ClassVar[bool] = False
    has_favourable: ClassVar[bool] = False
    widest_gap: ClassVar[float] = 1.0
    mild_gap: ClassVar[float] = 0.0
    gap_unit: ClassVar[str] = ""
    criteria: ClassVar[tuple[str, ...]] = (PARITY,)
    constraint_scores: ClassVar[tuple[str, ...]] = ("logit", "probability")
    measures: ClassVar[tuple[str, str]] = ("accuracy", "balanced_accuracy")
    other_gaps: ClassVar[tuple[str, ...]] = ()
    variety: ClassVar[tuple[str, str]] = ("prediction_spread", "label_spread")
    least_variety: ClassVar[float] = 0.25
    worse: ClassVar[str] = "lower accuracy"
    cost: ClassVar[str] = "accuracy"
    cost_heading: ClassVar[str] = "accuracy lost"

    @property
    @abstractmethod
    def class_names(self) -> list[str]:
        """The classes by which rows are counted and drawn. All numbers are of one."""

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row's logits."""
        return ()

    @property
    def num_outputs(self) -> int:
        return prod(self.shape)

    @property
    def unit(self) -> float:
        """One unit of the targets, in the user's own."""
        return 1.0

    @property
    def chance(self) -> float:
        """The second of the `measures` of a model that knows nothing."""
        return 1 / self.num_classes

    # What has no meaning for a type

    @classmethod
    def refuse(cls, what: str, advice: str) -> InputError:
        return InputError(f"{what} has no meaning for target_type={cls.name!r}. {advice}")

    @classmethod
    def require_favourable(cls, what: str, advice: str = "Leave it out.") -> None:
        """Refuse what rests on a favourable label, unless there is one."""
        if not cls.has_favourable:
            raise cls.refuse(f"{what} needs a favourable label, and so", advice)

    @classmethod
    def check_criterion(cls, criterion: str) -> None:
        if criterion not in cls.criteria:
            raise cls.refuse(f"criterion={criterion!r}", "Use 'demographic_parity'.")

    @classmethod
    def check_settings(cls, positive: Any, balance_classes: bool = False) -> None:
        """Refuse the arguments of a data module that this type has no use for."""
        if positive is not None and not cls.has_favourable:
            raise cls.refuse("positive=", "Leave out one of the two.")
        if balance_classes and cls.is_amount:
            raise cls.refuse("balance_classes=True", "Leave it out.")

    # Reading the column

    @classmethod
    @abstractmethod
    def fit(cls, column: pd.Series, positive: Any, notation: Notation = UNKNOWN) -> LabelType:
        """Return the label that a whole column holds, with any classes that it has."""

    @classmethod
    @abstractmethod
    def of_tensors(cls) -> LabelType:
        """Return the label of ready tensors, of which nothing else is known."""

    def learned_on(self, targets: np.ndarray) -> LabelType:
        """Return the label of a model that trains on these targets."""
        return self

    @abstractmethod
    def transform(self, column: pd.Series, notation: Notation = UNKNOWN) -> np.ndarray:
        """Return a column's targets, and refuse a value that is no label."""

    def recode(self, targets: np.ndarray, source: Any) -> np.ndarray:
        """Return the targets of another table's label as this one has them, or refuse that table."""
        if source.name != self.name:
            raise InputError(
                f"The model was fitted with target_type={self.name!r}, but this data has {source.name!r}. "
                "Give the same as in training."
            )
        return targets

    def from_users(self, targets: Any) -> Any:
        """Convert labels in the user's unit to targets."""
        return targets

    def to_users(self, targets: Any) -> Any:
        """Undo `from_users`."""
        return targets

    def wild(self, targets: np.ndarray) -> np.ndarray:
        """Return the places of the targets that no model should adapt on."""
        return np.zeros(0, dtype=int)

    def classes_of(self, targets: np.ndarray) -> np.ndarray:
        """Return each row's class, and -1 where its target is NaN."""
        return np.nan_to_num(targets, nan=-1).astype(int)

    # Training

    @abstractmethod
    def check_targets(self, targets: Tensor, name: str) -> None:
        """Refuse targets that are no label of this type."""

    def clamped(self, targets: Tensor) -> Tensor:
        """Return unchecked targets in a form that is safe to look up."""
        return targets.clamp(0, self.num_classes - 1)

    def read_output(self, output: Any, rows: int) -> Tensor:
        """Return a network's output as logits of (rows, *shape), and refuse any other."""
        shape = getattr(output, "shape", None)
        if shape not in ((rows, *self.shape), (rows, self.num_outputs)):
            found = f"a {type(output).__name__}" if shape is None else f"shape {tuple(shape)}"
            raise InputError(f"The network gave {found} for {rows} rows. It must give {self._wanted_output()}")
        return output.reshape(rows, *self.shape)

    @abstractmethod
    def _wanted_output(self) -> str: ...

    @abstractmethod
    def _row_losses(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor: ...

    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        """Return each task's mean loss over its unmasked rows; 0 where it has none."""
        return self._row_losses(logits, targets, mask).where(mask, 0).sum(-1) / mask.sum(-1).clamp(min=1)

    def can_learn_from(self, targets: Tensor, mask: Tensor) -> Tensor:
        """Say which tasks have rows to adapt on. Rows of one class would only teach that one answer."""
        return targets.where(mask, -1).amax(-1) > targets.where(mask, self.num_classes).amin(-1)

    def constrained(self, logits: Tensor, score: str) -> Tensor:
        """Return the scores whose covariance with the group is bounded, as (..., outputs)."""
        return (logits.sigmoid() if score == "probability" else logits).unsqueeze(-1)

    # Deciding

    @abstractmethod
    def decide(self, logits: Tensor) -> Tensor:
        """Return each row's decision."""

    def outcomes(self, decisions: Tensor) -> Tensor:
        """Return, as (..., outputs), the numbers whose means demographic parity wants equal between the groups."""
        return decisions.double().unsqueeze(-1)

    def compared_matrix(self, criterion: str) -> np.ndarray:
        """Say, as (classes, sets) of 0 and 1, which classes' rows count toward each set of compared means."""
        return np.ones((self.num_classes, self.num_outputs))

    def relevance(self, logits: Tensor, compared: Tensor) -> Tensor:
        """Return the chance that each row counts toward each set of `compared_matrix`."""
        return logits.new_ones(self.constrained(logits, "logit").shape)

    # Measuring decisions. ``index``, ``shape`` and ``weights`` are as in `GroupSums.of_values`, without the labels.

    def sum_decisions(
        self,
        decisions: np.ndarray,
        targets: np.ndarray | None,
        index: Sequence[np.ndarray],
        shape: Sequence[int],
        weights: np.ndarray | None = None,
    ) -> GroupSums:
        """Add up decisions by group and label. The last label, or the only one, is that of the rows without one."""
        num_labels = 1 if targets is None else self.num_classes + 1
        labels = np.zeros(len(decisions), dtype=int) if targets is None else self.classes_of(targets) % num_labels
        index = (*index, labels)
        shape = (*shape, num_labels)
        if self.is_amount:
            return GroupSums.of_values(decisions, index, shape, weights)
        return GroupSums.of_decisions(decisions, index, shape, weights, self.num_classes if self.shape else None)

    def performance(
        self,
        decisions: np.ndarray,
        targets: np.ndarray,
        index: Sequence[np.ndarray],
        shape: Sequence[int],
        weights: np.ndarray | None = None,
    ) -> dict[str, np.ndarray]:
        """Return the `measures` over the labelled rows, as arrays of ``shape``."""
        known = ~np.isnan(targets)
        index = [*(codes[known] for codes in index), targets[known].astype(int)]
        weights = None if weights is None else weights[known]
        right = GroupSums.of_decisions((decisions == targets)[known], index, (*shape, self.num_classes), weights)
        recalls = divide(right.sums[..., 0], right.counts)
        classes = (right.counts > 0).sum(-1)
        return {
            "accuracy": divide(right.sums.sum((-2, -1)), right.sizes),
            "balanced_accuracy": np.where(classes > 1, divide(np.nansum(recalls, -1), classes), np.nan),
        }

    def edge_over_chance(self, figure: np.ndarray, label_counts: np.ndarray) -> np.ndarray:
        """Return by how many standard errors the second of the `measures` beats guessing, from (..., classes) rows."""
        classes = (label_counts > 0).sum(-1)
        standard_error = divide(np.sqrt(np.nansum(divide(0.25, label_counts), -1)), classes)
        return (figure - divide(1, classes)) / standard_error

    @abstractmethod
    def variety_in(self, sums: GroupSums) -> np.ndarray:
        """Return the figure of `variety` of some summed decisions, over all their groups."""

    def variety_of(self, values: Any, mask: Any) -> np.ndarray:
        """Return each task's figure of `variety`, from its decisions or targets of (tasks, rows) on the CPU."""
        tasks, rows = np.nonzero(np.asarray(mask))
        kept = np.asarray(values, dtype=float)[tasks, rows]
        return self.variety_in(self.sum_decisions(kept, None, (tasks, np.zeros_like(tasks)), (len(mask), 1)))

    def spread(self, variety: Any) -> Any:
        """Return a figure of `variety` on a scale where constant decisions have 0."""
        return variety

    def is_nearly_constant(self, decisions: Any, labels: Any) -> bool:
        """Say whether decisions hardly vary, from one task's or several tasks' figures of `variety`."""
        of_decisions = pd.Series(self.spread(np.ravel(decisions))).mean()
        of_labels = pd.Series(self.spread(np.ravel(labels))).mean()
        return bool(of_decisions <= self.least_variety * of_labels)

    @abstractmethod
    def describe_variety(self, decisions: float, labels: float | None = None) -> str:
        """Say what the figures of `variety` mean."""

    @abstractmethod
    def of_a_constant(self, label_variety: Any) -> Any:
        """Return the first of the `measures` for the best single decision."""

    def merit(self, figures: Any) -> Any:
        """Return one number that is higher for a model that predicts better."""
        return figures["accuracy"] + figures["balanced_accuracy"]

    def beats(self, first: Any, second: Any) -> Any:
        """Say whether one value of the first measure is better than another."""
        return first > second

    def could_match(self, others: Any, best: Any) -> Any:
        """Say whether the limits of the first measure allow that other models predict as well as the best."""
        return ~(others["accuracy_high"] < best["accuracy_low"])

    # Predictions, as the user gets them

    @abstractmethod
    def predictions(self, logits: Tensor) -> Any:
        """Return each row's decision, as the table would spell it."""

    @abstractmethod
    def scores(self, logits: Tensor) -> dict[str, Any]:
        """Return the columns that stand beside the predictions."""

    @abstractmethod
    def probabilities(self, logits: Tensor, index: pd.Index) -> Any:
        """Return the probabilities, as ``predict_proba`` gives them."""

    def table(self, logits: Tensor) -> dict[str, Any]:
        """Return the predictions and their scores."""
        return {"prediction": self.predictions(logits)} | self.scores(logits)

    @abstractmethod
    def explain(self, terms: Terms) -> dict[str, Any]:
        """Return the columns of ``explain``: each term, and the prediction that they lead to."""

    # Describing

    @property
    @abstractmethod
    def predicted(self) -> str:
        """What a model predicts, in words."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Say how the column was read, in plain values and as the sentence ``reading``."""

    @abstractmethod
    def name_means(self, means: Sequence[float]) -> dict[str, float]:
        """Name a group's means of `outcomes`."""

    def doubts(self) -> list[str]:
        """Name the values that may stand for a missing label."""
        return []

    def to_plain(self) -> dict[str, Any]:
        return {"target_type": self.name} | asdict(self)
