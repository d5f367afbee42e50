"""A label of yes or no."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.functional import measures
from lightning_fairmeta.functional.label_types.base import LabelType, Link, Scored, SquaredGaps

_COMPARED = {"demographic_parity": [(0, 1)], "equal_opportunity": [(1,)], "equalized_odds": [(0,), (1,)]}


@dataclass(frozen=True)
class BinaryLabel(LabelType):
    """The classes 0 and 1, of which 1 is favourable, scored by one logit a row.

    A *cell* is the rows of one class and one group.

    Attributes:
        compared_classes: For each criterion, the sets of classes within which the groups' rates must agree.
    """

    name, link, num_classes, chance, has_favourable = "binary", Link.SIGMOID, 2, 0.5, True
    variety = ("selection_rate", "positive_rate")
    criteria = tuple(_COMPARED)
    compared_classes: ClassVar[dict[str, Any]] = _COMPARED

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
        return binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")

    def decide(self, logits: Tensor) -> Tensor:
        return logits > 0

    def chances(self, logits: Tensor) -> Tensor:
        """Give each row's chance of each class, along a new last axis."""
        positive = logits.sigmoid()
        return torch.stack([1 - positive, positive], dim=-1)

    def class_logits(self, logits: Tensor) -> Tensor:
        """Give logits with a new last axis of classes, whose softmax is `chances`."""
        return torch.stack([torch.zeros_like(logits), logits], dim=-1)

    def from_class_logits(self, logits: Tensor) -> Tensor:
        """Undo `class_logits` along the first axis."""
        return logits[1] - logits[0]

    def indicators(self, targets: Tensor) -> Tensor:
        """Give 1 for each row's class and 0 for the others, along a new last axis; NaN where it has no label."""
        return torch.stack([1 - targets, targets], dim=-1)

    def compared_matrix(self, criterion: str) -> Tensor:
        sets = self.compared_classes[criterion]
        return torch.tensor([[label in labels for labels in sets] for label in range(self.num_classes)]).float()

    def relevance(self, logits: Tensor, compared: Tensor) -> Tensor:
        return self.chances(logits) @ compared

    def mistake_costs(self, rates: Tensor, miss_cost: float | str) -> Tensor:
        """Give the cost of a mistake on a row of each class, from the classes' rates. Its mean over the rows is 1."""
        costs = 1 / rates if miss_cost == "balanced" else rates.new_tensor([1, miss_cost])
        return costs / (costs @ rates)

    def gains(self, chances: Tensor, costs: Tensor) -> Tensor:
        """Give what a positive decision is expected to save, from each class's chance and `mistake_costs`."""
        return self.from_class_logits((chances * costs).movedim(-1, 0))

    def scores(self, logits: Tensor) -> Tensor:
        """Give float64 probabilities on the CPU, which are above .5 exactly where the decision is positive."""
        scores = logits.detach().cpu().double().sigmoid()
        return torch.where(self.decide(logits.cpu()), scores.clamp(min=0.5 + 2**-53), scores)

    def count_cells(self, decisions: Tensor, targets: Tensor, groups: Tensor, mask: Tensor, num_groups: int) -> Tensor:
        """Count the unmasked rows along the last axis, as (..., group, class, decision)."""
        cells = torch.where(mask, groups.long() * 4 + targets.long() * 2 + decisions.long(), 0)
        counts = cells.new_zeros((*cells.shape[:-1], num_groups * 4)).scatter_add_(-1, cells, mask.long())
        return counts.unflatten(-1, (num_groups, 2, 2))

    def count_rows(self, decisions: Tensor, targets: Tensor, groups: Tensor, mask: Tensor, num_groups: int) -> Tensor:
        """Give `count_cells` with one more class, of the rows whose target is NaN."""
        labelled, others = (
            self.count_cells(decisions, targets.nan_to_num(), groups, mask & own, num_groups)
            for own in (~targets.isnan(), targets.isnan())
        )
        return torch.cat([labelled, others.sum(-2, keepdim=True)], dim=-2)

    def _counts(self, scored: Scored) -> Tensor:
        return self.count_cells(self.decide(scored.logits), *scored[1:])

    def measure(self, scored: Scored) -> dict[str, Tensor]:
        counts, rows, usual = self._counts(scored), scored.mask.sum(-1), super().measure(scored)
        return {
            "loss": usual["loss"],
            "accuracy": measures.accuracy(counts),
            "balanced_accuracy": measures.balanced_accuracy(counts),
            "dbc": usual["dbc"],
            "disc": measures.parity_gap(counts),
            "opportunity_gap": measures.opportunity_gap(counts),
            "odds_gap": measures.odds_gap(counts),
            "constant": measures.is_constant(counts).double(),
            "selection_rate": counts[..., 1].sum((-1, -2)).double() / rows,
            "positive_rate": counts[..., 1, :].sum((-1, -2)).double() / rows,
        }

    def squared_gaps(self, scored: Scored, criterion: str) -> SquaredGaps:
        counts = self._counts(scored)
        decided = torch.stack([counts[..., labels, :].sum(-2) for labels in self.compared_classes[criterion]])
        squares, variances = measures.denoised_squared_gap(decided), measures.gap_variance(decided)
        return SquaredGaps(decided.sum(-1).amin(0), [squares.amax(0)], variances.amax(0))

    def groups_left_out(self, scored: Scored) -> dict[str, Tensor]:
        empty = self._counts(scored).sum(-1) == 0
        return {"opportunity_gap": empty[..., 1], "odds_gap": empty.any(-1)}

    def is_nearly_constant(self, decisions: Any, labels: Any) -> bool:
        return measures.is_nearly_constant(decisions, labels)

    def variety_of(self, values: Tensor, mask: Tensor) -> Tensor:
        return values.double().where(mask, 0).sum(-1) / mask.sum(-1)

    def describe_variety(self, decisions: float, labels: float | None = None) -> str:
        theirs = "" if labels is None else f", of which {labels:.1%} are positive"
        return f"it selects {decisions:.1%} of the rows{theirs}"


BINARY = BinaryLabel()
