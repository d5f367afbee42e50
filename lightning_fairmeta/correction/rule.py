"""Fair decisions as a threshold that depends on the row, with one multiplier for each constraint.

A row is decided 1 where ``logit(x) > multipliers . pressure(x)``. Its pressure is how much that decision is
expected to widen a gap. Menon and Williamson (2018) set such a threshold on the probability. We set it on the
logit, since near 0 and 1 a small change in the former overturns a whole group's decisions.
"""

import torch
from torch import Tensor, nn

from lightning_fairmeta.functional.episodes import count_constraints
from lightning_fairmeta.functional.label_types import BINARY


def thresholded(logits: Tensor, pressures: Tensor, multipliers: Tensor) -> Tensor:
    """Give logits that are above 0 where a row passes its threshold."""
    return logits - pressures @ multipliers


class FairRule(nn.Module):
    """A whole classifier, from (rows, ...) to logits of (rows,), with the fairness correction inside.

    Its uncorrected logit is ``blend * network(x) + linear(x)``. ``groups`` gives the logits of a row's group; a
    group-aware rule reads the group from the last columns of its input instead.
    """

    blend: Tensor
    compared: Tensor
    shares: Tensor
    multipliers: Tensor

    def __init__(self, network: nn.Module, inputs: int, num_groups: int, criterion: str, group_aware: bool) -> None:
        super().__init__()
        self.network, self.group_aware = network, group_aware
        self.columns = count_constraints(num_groups)
        self.linear = nn.utils.skip_init(nn.Linear, inputs, 1)
        self.groups = nn.utils.skip_init(nn.Linear, inputs, num_groups)
        for parameter in (*self.linear.parameters(), *self.groups.parameters()):
            parameter.requires_grad_(False).zero_()
        sets = BINARY.compared_classes[criterion]
        compared = torch.tensor([[label in labels for labels in sets] for label in range(BINARY.num_classes)])
        self.register_buffer("compared", compared.float(), persistent=False)
        self.register_buffer("blend", torch.ones(()))
        self.register_buffer("shares", torch.zeros(compared.shape[1], self.columns))
        self.register_buffer("multipliers", torch.zeros(self.shares.numel()))

    def _flat(self, features: Tensor) -> Tensor:
        return features.flatten(1).to(self.blend.dtype)

    def uncorrected(self, features: Tensor, network_logits: Tensor) -> Tensor:
        """Give the logits before the correction."""
        return self.blend * network_logits + self.linear(self._flat(features))[:, 0]

    def group_chances(self, features: Tensor) -> Tensor:
        """Give the chance that each row is in each constrained group, (rows, columns)."""
        flat = self._flat(features)
        return (flat if self.group_aware else self.groups(flat).softmax(1))[:, -self.columns :]

    def relevance(self, logits: Tensor) -> Tensor:
        """Give the chance that each row has a label of each compared set, (rows, sets)."""
        chances = logits.sigmoid()
        return torch.stack([1 - chances, chances], dim=1) @ self.compared

    def pressures(self, features: Tensor, logits: Tensor) -> Tensor:
        """Give (rows, constraints): for each set of labels, then each group."""
        surplus = self.group_chances(features).unsqueeze(1) - self.shares
        return (self.relevance(logits).unsqueeze(2) * surplus).flatten(1)

    def corrected(self, features: Tensor, network_logits: Tensor) -> Tensor:
        """Give the final logits, from those of the network."""
        logits = self.uncorrected(features, network_logits)
        return thresholded(logits, self.pressures(features, logits), self.multipliers)

    def forward(self, features: Tensor) -> Tensor:
        return self.corrected(features, self.network(features).reshape(-1))
