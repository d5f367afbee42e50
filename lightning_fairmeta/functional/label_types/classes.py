"""A label that is one of several classes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.functional import measures
from lightning_fairmeta.functional.label_types.base import LabelType, Link, Scored, SquaredGaps
from lightning_fairmeta.functional.neighbours import Neighbours, consistency


@dataclass(frozen=True)
class ClassLabel(LabelType):
    """Classes from 0, scored by a logit for each. The gap is that of the class whose rates differ most."""

    num_classes: int
    name, link = "multiclass", Link.SOFTMAX
    # The last points of the widest gap take closing every class's, which costs far more than closing one.
    mild_gap = 0.1

    def __post_init__(self) -> None:
        vars(self).update(shape=(self.num_classes,), chance=1 / self.num_classes)

    def check_targets(self, targets: Tensor, name: str) -> None:
        if len(wrong := targets[(targets < 0) | (targets >= self.num_classes) | (targets != targets.long())]):
            raise InputError(
                f"{name} holds {quoted(wrong.unique())}, but the model's classes are 0 to {self.num_classes - 1}."
            )

    def _wanted_output(self) -> str:
        return f"a logit for each of the {self.num_classes} classes: end it with Linear(..., {self.num_classes})."

    def _row_losses(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        return -logits.log_softmax(-1).gather(-1, torch.where(mask, targets, 0).long().unsqueeze(-1)).squeeze(-1)

    def constrained(self, logits: Tensor, score: str) -> Tensor:
        # Adding one number to all of a row's logits changes nothing, so it must not change the covariance.
        return logits.softmax(-1) if score == "probability" else logits - logits.mean(-1, keepdim=True)

    def decide(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def outcomes(self, decisions: Tensor) -> Tensor:
        return (decisions.unsqueeze(-1) == torch.arange(self.num_classes, device=decisions.device)).double()

    def pushes(self, pressures: Tensor, multipliers: Tensor) -> Tensor:
        return (pressures * multipliers.unsqueeze(-2)).unflatten(-1, (self.num_classes, -1)).sum(-1)

    def measure(self, scored: Scored) -> dict[str, Tensor]:
        logits, targets, groups, mask, count = scored
        decisions, rows = self.decide(logits), mask.sum(-1)
        decided, labelled = (self.outcomes(classes) * mask.unsqueeze(-1) for classes in (decisions, targets))
        right, labels, commonest = (decided * labelled).sum(-2), labelled.sum(-2), decided.sum(-2).amax(-1)
        return super().measure(scored) | {
            "accuracy": right.sum(-1) / rows,
            "balanced_accuracy": torch.where((labels > 0).sum(-1) > 1, (right / labels).nanmean(-1), torch.nan),
            "disc": self.moments(decisions, groups, mask, count).gap(),
            "constant": (commonest == rows).double(),
            "prediction_spread": self.variety_of(decisions, mask),
            "label_spread": self.variety_of(targets, mask),
        }

    def squared_gaps(self, scored: Scored, criterion: str) -> SquaredGaps:
        """The largest of the classes' estimates picks up noise, and so stays above 0 even without a gap.

        Two groups' differences add up to 0 over the classes, so no square exceeds (classes - 1) / classes of the
        squares' sum. That sum is free of noise, but too large where few classes make up the gap.
        """
        sizes, rates, _ = self.moments(self.decide(scored.logits), *scored[2:])
        decided = torch.stack([sizes * (1 - rates), sizes * rates], dim=-1).nan_to_num().round()
        squares, share = measures.denoised_squared_gap(decided), 1 - 1 / self.num_classes
        estimates = [squares.amax(-1), share * squares.sum(-1)]
        return SquaredGaps(sizes[..., 0, :], estimates, share * measures.gap_variance(decided).sum(-1))

    def consistency(self, decisions: Tensor, neighbours: Neighbours | None, mask: Tensor | None = None) -> Tensor:
        # A neighbour with another decision differs in two of the classes.
        differing = [1 - consistency(decisions == own, neighbours, mask) for own in decisions.unique()]
        return 1 - torch.stack(differing).sum(0) / 2

    def variety_of(self, values: Tensor, mask: Tensor) -> Tensor:
        return 1 - (self.outcomes(values) * mask.unsqueeze(-1)).sum(-2).amax(-1) / mask.sum(-1)

    def describe_variety(self, decisions: float, labels: float | None = None) -> str:
        theirs = "" if labels is None else f", while the commonest label has {1 - labels:.1%}"
        return f"{1 - decisions:.1%} of the rows get one class{theirs}"
