"""Tasks as the correction takes them: several at once, padded to (tasks, rows), on the CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.nn.utils.rnn import pad_sequence

from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.functional.episodes import Rows
from lightning_fairmeta.functional.networks import Weights


class ScoredTasks(NamedTuple):
    """Rows with a scorer's logits. The first ``labelled`` places of each task are those of its support.

    Attributes:
        group_logits: For tasks to learn from, those that `Correction.fit_groups` gave.
    """

    rows: Rows
    network_logits: Tensor
    labelled: int
    group_logits: Tensor | None = None


class Tasks(NamedTuple):
    """What the rule of an unknown task makes of some tasks' rows. It needs their features no more.

    Attributes:
        group_logits: (tasks, rows, groups). For a group-aware rule they allow only the row's own group.
        members: The same shape: 1 for the row's group, and all 0 for padding.
        support: Which rows the task adapts on with their labels.
    """

    logits: Tensor
    group_logits: Tensor
    targets: Tensor
    members: Tensor
    support: Tensor

    @classmethod
    def of(cls, scored: ScoredTasks, rule: FairRule) -> "Tasks":
        (features, targets, groups, mask), count = scored.rows, rule.groups.out_features
        members = one_hot(groups.long() * mask, count).double()
        logits, group_logits = (
            members.new_zeros(scored.network_logits.shape),
            members.log() if rule.group_aware else scored.group_logits,
        )
        kept = features[mask]
        logits[mask] = rule.uncorrected(kept, scored.network_logits[mask])
        if group_logits is None:
            group_logits = torch.zeros_like(members).index_put_((mask,), rule.group_logits(kept))
        support = mask & (torch.arange(mask.shape[1]) < scored.labelled)
        return cls(logits, group_logits, targets.double(), members * mask.unsqueeze(-1), support)

    @classmethod
    def joined(cls, batches: Sequence["Tasks"]) -> "Tasks":
        parts = ([task for batch in part for task in batch] for part in zip(*batches, strict=True))
        return cls(*(pad_sequence(tasks, batch_first=True) for tasks in parts))

    def split(self, size: int) -> list["Tasks"]:
        return list(map(Tasks, *(part.split(size) for part in self)))

    @property
    def mask(self) -> Tensor:
        return self.members.any(-1)

    @property
    def is_mixed(self) -> Tensor:
        """Rows of one group may have been picked for it, and so say nothing of the task's mix."""
        return self.members.any(1).sum(-1) > 1


class Adjustments(NamedTuple):
    """How each task's rule differs from that of an unknown task. All have a leading axis of tasks."""

    label_shift: Tensor
    group_shift: Tensor
    shares: Tensor
    multipliers: Tensor
    threshold: Tensor

    def logits(self, tasks: Tasks, rule: FairRule) -> Tensor:
        """Give the final logits of other rows of the same tasks."""
        logits, chances = tasks.logits + self.label_shift[:, None], tasks.group_logits + self.group_shift[:, None]
        pressures = rule.pressures(logits, chances.softmax(-1), self.shares[:, None])
        return (
            logits
            - rule.label_type.pushes(pressures, self.multipliers)
            - self.threshold.view(-1, *[1] * (logits.ndim - 1))
        )

    def weights(self, rule: FairRule) -> Weights:
        """Give the tensors that turn that rule into each task's own, by their names in it."""
        shifts = {"shift": self.label_shift, "groups.bias": rule.groups.bias + self.group_shift}
        return shifts | {"shares": self.shares, "multipliers": self.multipliers, "threshold": self.threshold}
