"""What every type of label provides: the network's output, the loss, the decision, and how decisions are measured."""

from abc import ABC, abstractmethod
from enum import IntEnum
from math import prod
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.functional import measures
from lightning_fairmeta.functional.measures import NEARLY_CONSTANT, Moments
from lightning_fairmeta.functional.neighbours import Neighbours, consistency

Criterion = Literal["demographic_parity", "equal_opportunity", "equalized_odds"]
TargetType = Literal["binary", "multiclass", "continuous"]


class Link(IntEnum):
    """What takes logits to the expected label. The loss is the one whose gradient is that, less the label."""

    SIGMOID = 0
    SOFTMAX = 1
    IDENTITY = 2


class Scored(NamedTuple):
    """Episodes' rows with their logits, in float64 on the CPU."""

    logits: Tensor
    targets: Tensor
    groups: Tensor
    mask: Tensor
    num_groups: int


class SquaredGaps(NamedTuple):
    """What the true gap of each episode is estimated from.

    Attributes:
        sizes: (episodes, groups), the fewest rows behind any of a group's compared means.
        estimates: Of the squared gap, each (episodes,). None errs toward a smaller gap.
        variance: (episodes,), the sampling variance of the measured gap.
    """

    sizes: Tensor
    estimates: list[Tensor]
    variance: Tensor


class LabelType(ABC):
    """A type of label. *Logits* are whatever the network gives, and a *decision* is the prediction that follows.

    Attributes:
        num_classes: By how many classes rows are counted and drawn. All numbers are of one.
        shape: Of one row's logits.
        has_favourable: Whether one decision is the good one, as ratios, capacities and error rates assume.
        unit: One unit of the targets, in the user's own.
        widest_gap: No gap exceeds it.
        mild_gap: Below it, a correction gives up less to close a gap.
        measures: Two figures of how well a model predicts. The second does not depend on how common a label is.
        other_gaps: The figures that are reported beside the parity gap, and need no labels.
        chance: The second measure of a model that knows nothing.
        variety: The figures of how much an episode's decisions vary, and its labels.
        cost: What a correction gives up.
    """

    name: ClassVar[TargetType]
    link: ClassVar[Link]
    num_classes: int
    chance: float
    shape: tuple[int, ...] = ()
    unit: float = 1.0
    has_favourable: ClassVar[bool] = False
    widest_gap: ClassVar[float] = 1.0
    mild_gap: ClassVar[float] = 0.0
    gap_unit: ClassVar[str] = ""
    criteria: ClassVar[tuple[str, ...]] = ("demographic_parity",)
    constraint_scores: ClassVar[tuple[str, ...]] = ("logit", "probability")
    measures: ClassVar[tuple[str, str]] = ("accuracy", "balanced_accuracy")
    other_gaps: ClassVar[tuple[str, ...]] = ()
    variety: ClassVar[tuple[str, str]] = ("prediction_spread", "label_spread")
    worse: ClassVar[str] = "lower accuracy"
    cost: ClassVar[str] = "accuracy"
    cost_heading: ClassVar[str] = "accuracy lost"
    _NEARLY_CONSTANT: ClassVar[float] = NEARLY_CONSTANT

    @property
    def num_outputs(self) -> int:
        return prod(self.shape)

    # What has no meaning for a type

    def refuse(self, what: str, advice: str) -> InputError:
        return InputError(f"{what} has no meaning for target_type={self.name!r}. {advice}")

    def require_favourable(self, what: str, advice: str = "Leave it out.") -> None:
        """Refuse what rests on a favourable label, unless there is one."""
        if not self.has_favourable:
            raise self.refuse(f"{what} needs a favourable label, and so", advice)

    def check_criterion(self, criterion: str) -> None:
        if criterion not in self.criteria:
            raise self.refuse(f"criterion={criterion!r}", "Use 'demographic_parity'.")

    # Training

    @abstractmethod
    def check_targets(self, targets: Tensor, name: str) -> None:
        """Refuse targets that are no label of this type."""

    def clamped(self, targets: Tensor) -> Tensor:
        """Give unchecked targets in a form that is safe to look up."""
        return targets.clamp(0, self.num_classes - 1)

    def classes_of(self, targets: np.ndarray) -> np.ndarray:
        """Give each row's class, and -1 where its target is NaN."""
        return np.nan_to_num(targets, nan=-1).astype(int)

    def read_output(self, output: Any, rows: int) -> Tensor:
        """Give a network's output as logits of (rows, *shape), and refuse any other."""
        if not isinstance(output, Tensor) or output.shape not in ((rows, *self.shape), (rows, self.num_outputs)):
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise InputError(f"The network gave {found} for {rows} rows. It must give {self._wanted_output()}")
        return output.reshape(rows, *self.shape)

    @abstractmethod
    def _wanted_output(self) -> str: ...

    @abstractmethod
    def _row_losses(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor: ...

    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        """Give each task's mean loss over its unmasked rows; 0 where it has none."""
        return torch.where(mask, self._row_losses(logits, targets, mask), 0).sum(-1) / mask.sum(-1).clamp(min=1)

    def can_learn_from(self, targets: Tensor, mask: Tensor) -> Tensor:
        """Say which tasks have rows to adapt on. Rows of one class would only teach that one answer."""
        return torch.where(mask, targets, -1).amax(-1) > torch.where(mask, targets, self.num_classes).amin(-1)

    def constrained(self, logits: Tensor, score: str) -> Tensor:
        """Give the scores whose covariance with the group is bounded, as (..., outputs)."""
        return (logits.sigmoid() if score == "probability" else logits).unsqueeze(-1)

    # Deciding

    @abstractmethod
    def decide(self, logits: Tensor) -> Tensor:
        """Give each row's decision."""

    def outcomes(self, decisions: Tensor) -> Tensor:
        """Give, as (..., outputs), the numbers whose means demographic parity wants equal between the groups."""
        return decisions.double().unsqueeze(-1)

    def compared_matrix(self, criterion: str) -> Tensor:
        """Say, as (classes, sets) of 0 and 1, which classes' rows count toward each set of compared means."""
        return torch.ones(self.num_classes, self.num_outputs)

    def relevance(self, logits: Tensor, compared: Tensor) -> Tensor:
        """Give the chance that each row counts toward each set of `compared_matrix`."""
        return torch.ones_like(self.constrained(logits, "logit"))

    def pushes(self, pressures: Tensor, multipliers: Tensor) -> Tensor:
        """Give what multipliers of (..., constraints) take from the logits of (..., rows, constraints)."""
        return (pressures @ multipliers.unsqueeze(-1)).squeeze(-1)

    # Measuring

    def measure(self, scored: Scored) -> dict[str, Tensor]:
        """Give each episode's figures, NaN where one is undefined."""
        logits, targets, groups, mask, count = scored
        scores = self.constrained(logits, "logit").unbind(-1)
        covariances = [measures.covariance(measures.group_sums(own, groups, mask, count)) for own in scores]
        return {"loss": self.loss(logits, targets, mask), "dbc": torch.stack(covariances).amax(0)}

    def moments(self, decisions: Tensor, groups: Tensor, mask: Tensor, num_groups: int) -> Moments:
        """Give those of each group's `outcomes`, as (..., outputs, groups)."""
        return measures.group_moments(self.outcomes(decisions), groups, mask, num_groups)

    @abstractmethod
    def squared_gaps(self, scored: Scored, criterion: str) -> SquaredGaps:
        """Give the estimates of each episode's squared gap."""

    def groups_left_out(self, scored: Scored) -> dict[str, Tensor]:
        """Say, as (episodes, groups), which groups lack the rows for each gap that needs labels."""
        return {}

    def consistency(self, decisions: Tensor, neighbours: Neighbours | None, mask: Tensor | None = None) -> Tensor:
        return consistency(decisions, neighbours, mask)

    @abstractmethod
    def variety_of(self, values: Tensor, mask: Tensor) -> Tensor:
        """Give each task's figure of `variety`, from its decisions or its targets."""

    def is_nearly_constant(self, decisions: Any, labels: Any) -> bool:
        """Say whether decisions hardly vary, from one task's or several tasks' figures of `variety`."""
        ours, theirs = (torch.as_tensor(spreads, dtype=torch.float64).nanmean() for spreads in (decisions, labels))
        return bool(ours <= self._NEARLY_CONSTANT * theirs)

    @abstractmethod
    def describe_variety(self, decisions: float, labels: float | None = None) -> str:
        """Say what the figures of `variety` mean."""

    def merit(self, figures: Any) -> Any:
        """Give one number that is higher for a model that predicts better."""
        return figures["accuracy"] + figures["balanced_accuracy"]

    def beats(self, ours: float, theirs: float) -> bool:
        """Say whether one value of the first measure is better than another."""
        return ours > theirs

    def could_match(self, others: Any, best: Any) -> Any:
        """Say whether the limits of the first measure allow that other models predict as well as the best."""
        return ~(others["accuracy_high"] < best["accuracy_low"])
