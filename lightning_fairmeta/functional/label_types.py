"""What depends on the type of label: the network's output, the loss, the decision and the cells.

A *cell* is the rows of one class and one group. A model's type of label is its ``schema.label_type``.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lightning_fairmeta.errors import InputError, quoted

Criterion = Literal["demographic_parity", "equal_opportunity", "equalized_odds"]


@dataclass(frozen=True)
class BinaryLabel:
    """The classes 0 and 1, of which 1 is favourable, scored by one logit a row.

    Attributes:
        compared_classes: For each criterion, the sets of classes within which the groups' rates must agree.
    """

    num_classes: ClassVar[int] = 2
    num_outputs: ClassVar[int] = 1
    class_names: ClassVar[tuple[str, ...]] = ("negative", "positive")
    compared_classes: ClassVar[dict[str, list[tuple[int, ...]]]] = {
        "demographic_parity": [(0, 1)],
        "equal_opportunity": [(1,)],
        "equalized_odds": [(0,), (1,)],
    }

    def check_targets(self, targets: Tensor, name: str) -> None:
        """Refuse targets that are no class."""
        if len(wrong := targets[(targets != 0) & (targets != 1)]):
            raise InputError(f"{name} holds {quoted(wrong.unique())}. Give 1 for the favourable label, else 0.")

    def read_output(self, output: Any, rows: int) -> Tensor:
        """Give a network's output as logits of (rows,), and refuse any other."""
        if not isinstance(output, Tensor) or output.shape not in ((rows,), (rows, 1)):
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise InputError(
                f"The network gave {found} for {rows} rows. It must give one logit a row, of shape (rows,) or "
                "(rows, 1): end it with Linear(..., 1)."
            )
        return output.reshape(rows)

    def loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        """Give each task's mean cross-entropy over its unmasked rows; 0 where it has none."""
        losses = binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")
        return torch.where(mask, losses, 0).sum(-1) / mask.sum(-1).clamp(min=1)

    def can_learn_from(self, targets: Tensor, mask: Tensor) -> Tensor:
        """Say which tasks have rows to adapt on. Rows of one class would only teach that one answer."""
        positives = (mask & (targets == 1)).sum(-1)
        return (positives > 0) & (positives < mask.sum(-1))

    def decide(self, logits: Tensor) -> Tensor:
        """Give each row's class."""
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
        """Give `compared_classes` as (classes, sets) of 0 and 1."""
        sets = self.compared_classes[criterion]
        return torch.tensor([[label in labels for labels in sets] for label in range(self.num_classes)]).float()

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


LabelType: TypeAlias = BinaryLabel
BINARY = BinaryLabel()
