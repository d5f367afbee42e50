"""Fair decisions as a threshold that depends on the row, with one multiplier for each constraint.

A row is decided 1 where ``logit(x) > threshold + multipliers . pressure(x)``. Its pressure is how much that decision
is expected to widen a gap. Menon and Williamson (2018) set such a threshold on the probability. We set it on the
logit, since near 0 and 1 a small change in the former overturns a whole group's decisions.

With several classes, each has its own multipliers, and their term is taken from its logit. With a number, it is taken
from the prediction.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_fairmeta.correction.trees import Trees
from lightning_fairmeta.functional.episodes import count_constraints
from lightning_fairmeta.labels import LabelType


class FairRule(nn.Module):
    """A whole classifier, from (rows, ...) to logits, with the fairness correction inside.

    Its uncorrected logit is ``blend * network(x) + linear(x) + shift``. The logits of a row's group are ``groups(x)
    + trees(x)``; a group-aware rule reads the group from the last columns of its input instead.

    Attributes:
        shares: (sets of labels, constrained groups), each group's share of the rows that have those labels.
    """

    blend: Tensor
    shift: Tensor
    threshold: Tensor
    compared: Tensor
    shares: Tensor
    multipliers: Tensor

    def __init__(
        self, network: nn.Module, inputs: int, num_groups: int, label_type: LabelType, criterion: str, group_aware: bool
    ) -> None:
        super().__init__()
        self.network, self.label_type, self.group_aware = network, label_type, group_aware
        self.columns = count_constraints(num_groups)
        self.linear = nn.utils.skip_init(nn.Linear, inputs, label_type.num_outputs)
        self.groups, self.trees = nn.utils.skip_init(nn.Linear, inputs, num_groups), Trees(num_groups)
        for parameter in (*self.linear.parameters(), *self.groups.parameters()):
            parameter.requires_grad_(False).zero_()
        self.register_buffer("compared", torch.tensor(label_type.compared_matrix(criterion)).float(), persistent=False)
        self.register_buffer("blend", torch.ones(()))
        self.register_buffer("shift", torch.zeros(label_type.shape))
        self.register_buffer("threshold", torch.zeros(()))
        self.register_buffer("shares", torch.zeros(self.compared.shape[1], self.columns))
        self.register_buffer("multipliers", torch.zeros(self.shares.numel()))

    def _flat(self, features: Tensor) -> Tensor:
        return features.flatten(1).to(self.blend.dtype)

    def uncorrected(self, features: Tensor, network_logits: Tensor) -> Tensor:
        """Give the logits before the task's shift and the correction."""
        return self.blend * network_logits + self.linear(self._flat(features)).reshape(-1, *self.label_type.shape)

    def group_logits(self, features: Tensor) -> Tensor:
        """Give (rows, groups), for a rule that is not group-aware."""
        flat = self._flat(features)
        # The encoder gives float32, so a wider type would add nothing but time.
        return self.groups(flat) + self.trees(flat.float()).to(flat.dtype)

    def relevance(self, logits: Tensor) -> Tensor:
        """Give the chance that each row has a label of each compared set, (rows, sets)."""
        return self.label_type.relevance(logits, self.compared)

    def pressures(self, logits: Tensor, group_chances: Tensor, shares: Tensor) -> Tensor:
        """Give (..., rows, constraints): for each set of labels, then each group."""
        surplus = group_chances[..., None, -self.columns :] - shares
        return (self.relevance(logits).unsqueeze(-1) * surplus).flatten(-2)

    def _terms(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Give the shifted logits, and what the correction takes from them."""
        logits = self.uncorrected(features, self.network(features).reshape(-1, *self.label_type.shape)) + self.shift
        chances = self._flat(features) if self.group_aware else self.group_logits(features).softmax(1)
        return logits, self.label_type.pushes(self.pressures(logits, chances, self.shares), self.multipliers)

    def forward(self, features: Tensor) -> Tensor:
        logits, taken = self._terms(features)
        return logits - taken - self.threshold

    def explain(self, features: Tensor) -> Tensor:
        """Give (rows, 4, ...): the logit before the task, what the task and the correction each add, and their sum."""
        logits, taken = self._terms(features)
        shift = (self.shift - self.threshold).expand_as(logits)
        return torch.stack([logits - self.shift, shift, -taken, logits - taken - self.threshold], dim=1)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # Format version 1 has no threshold, and its shift is part of the linear bias.
        for name in ("threshold", "shift"):
            state.setdefault(prefix + name, torch.zeros(()))
        super()._load_from_state_dict(state, prefix, *args)
