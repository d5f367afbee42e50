"""Fair decisions as a threshold that depends on the row, with one multiplier for each constraint.

A row is decided 1 where ``logit(x) > threshold + multipliers . influence(x)``. Its influence is how much that decision
is expected to widen a gap. Menon and Williamson (2018) set such a threshold on the probability. We set it on the
logit, since near 0 and 1 a small change in the former overturns a whole group's decisions.

With several classes, each has its multipliers, and their term is taken from its logit. With a number, it is taken
from the prediction.
"""

import torch
from torch import Tensor, nn

from lightning_fairmeta.correction.trees import Trees
from lightning_fairmeta.functional.episodes import count_constraints
from lightning_fairmeta.functional.hidden import run_with_hidden_layer
from lightning_fairmeta.labels import LabelType

# A head's cost grows with the cube of its columns, and some hundreds of labels can fit no more.
_MOST_HEAD_COLUMNS = 64


def apply_rule(logits: Tensor, influences: Tensor, multipliers: Tensor, threshold: Tensor) -> Tensor:
    """Return ``logits - multipliers . influences - threshold``. This is the one place that applies a rule.

    Args:
        logits: (..., rows), or (..., rows, classes).
        influences: (..., rows, constraints), from `FairRule.influences`.
        multipliers: (..., constraints). Further leading axes, such as of candidates, lead the result too.
        threshold: (...).

    >>> apply_rule(torch.ones(2), torch.tensor([[0.5], [-0.5]]), torch.tensor([2.0]), torch.tensor(0.25))
    tensor([-0.2500,  1.7500])
    """
    threshold = threshold.unsqueeze(-1)
    has_classes = logits.ndim == influences.ndim
    if has_classes:
        products = -multipliers.unsqueeze(-2) * influences
        corrections = products.unflatten(-1, (logits.shape[-1], -1)).sum(-1)
        threshold = threshold.unsqueeze(-1)
    else:
        corrections = torch.einsum("...c,...rc->...r", -multipliers, influences)
    # In place, since the search calls this on many candidates at once.
    return corrections.add_(logits).sub_(threshold)


class LinearHead(nn.Module):
    """What a task's labelled rows add to each row's logits: a linear function of those and of some features.

    Attributes:
        columns: The places of those features, which are the same for all tasks.
        weight: (outputs, outputs + columns). It and ``bias`` are 0 for a task without labels.
    """

    columns: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("columns", torch.arange(min(inputs, _MOST_HEAD_COLUMNS)))
        self.register_buffer("weight", torch.zeros(outputs, outputs + len(self.columns)))
        self.register_buffer("bias", torch.zeros(outputs))

    def inputs(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return what the weights multiply, from flat features and logits of (..., outputs)."""
        return torch.cat([logits, features.index_select(-1, self.columns).to(logits.dtype)], dim=-1)

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        inputs = self.inputs(features, logits.reshape(-1, len(self.bias)))
        return nn.functional.linear(inputs, self.weight, self.bias).view_as(logits)


class FairRule(nn.Module):
    """A whole classifier, from (rows, ...) to logits, with the fairness correction inside.

    Its uncorrected logit is ``blend * network(x) + linear(x)``, to which a task adds its ``head`` and its ``shift``.
    The logits of a row's group are ``groups(x) + trees(x)``; a group-aware rule reads the group from the last columns
    of its input instead.

    Attributes:
        columns: The number of groups that have a constraint, which are the last ones. Two groups need only one.
        reads_hidden_layer: Whether all but the network take a hidden layer of it for x, in place of tokens or pixels.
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
        self.network = network
        self.label_type = label_type
        self.group_aware = group_aware
        self.reads_hidden_layer = False
        self.columns = count_constraints(num_groups)
        self.linear = nn.utils.skip_init(nn.Linear, inputs, label_type.num_outputs)
        self.groups = nn.utils.skip_init(nn.Linear, inputs, num_groups)
        self.trees = Trees(num_groups)
        self.head = LinearHead(inputs, label_type.num_outputs)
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
        """Return the logits before the task's head and shift, and the correction."""
        return self.blend * network_logits + self.linear(self._flat(features)).reshape(-1, *self.label_type.shape)

    def group_logits(self, features: Tensor) -> Tensor:
        """Return the logits of each row's group, for a rule that is not group-aware."""
        flat = self._flat(features)
        # The encoder gives float32, so a wider type would add nothing but time.
        return self.groups(flat) + self.trees(flat.float()).to(flat.dtype)

    def relevance(self, logits: Tensor) -> Tensor:
        """Return the probability that each row has a label of each compared set, as (..., rows, sets)."""
        return self.label_type.relevance(logits, self.compared)

    def influences(self, logits: Tensor, group_probabilities: Tensor, shares: Tensor) -> Tensor:
        """Return ``relevance * (q(x) - share)`` as (..., rows, constraints): by set of labels, then by group."""
        surplus = group_probabilities[..., None, -self.columns :] - shares
        return (self.relevance(logits).unsqueeze(-1) * surplus).flatten(-2)

    def _terms(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits that the correction acts on, the head's part of them, and the influences."""
        if self.reads_hidden_layer:
            output, features = run_with_hidden_layer(self.network, features)
        else:
            output = self.network(features)
        before = self.uncorrected(features, output.reshape(-1, *self.label_type.shape))
        from_head = self.head(self._flat(features), before)
        logits = before + from_head + self.shift
        group_probabilities = self._flat(features) if self.group_aware else self.group_logits(features).softmax(1)
        return logits, from_head, self.influences(logits, group_probabilities, self.shares)

    def forward(self, features: Tensor) -> Tensor:
        logits, _, influences = self._terms(features)
        return apply_rule(logits, influences, self.multipliers, self.threshold)

    def trace(self, features: Tensor) -> Tensor:
        """Return side by side each row's corrected logits, those that the multipliers act on, and its influences."""
        logits, _, influences = self._terms(features)
        final = apply_rule(logits, influences, self.multipliers, self.threshold)
        return torch.column_stack([final, logits - self.threshold, influences])

    def explain(self, features: Tensor) -> Tensor:
        """Return (rows, 5, ...): the logit before the task, what its shift, head and correction add, and the sum."""
        logits, from_head, influences = self._terms(features)
        of_task = (self.shift - self.threshold).expand_as(logits)
        correction = apply_rule(torch.zeros_like(logits), influences, self.multipliers, logits.new_zeros(()))
        final = apply_rule(logits, influences, self.multipliers, self.threshold)
        return torch.stack([logits - self.shift - from_head, of_task, from_head, correction, final], dim=1)
