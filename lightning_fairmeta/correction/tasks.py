"""Tasks as the correction takes them: several at once, padded to (tasks, rows), on the CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.nn.utils.rnn import pad_sequence

from lightning_fairmeta.correction.rule import FairRule, apply_rule
from lightning_fairmeta.functional.episodes import Rows
from lightning_fairmeta.functional.networks import Weights


class ScoredTasks(NamedTuple):
    """Rows with a scorer's logits. The first ``labelled`` places of each task are those of its support.

    Attributes:
        group_logits: For tasks to learn from, those that `Correction.fit_groups` returned.
    """

    rows: Rows
    network_logits: Tensor
    labelled: int
    group_logits: Tensor | None = None

    @property
    def support(self) -> Tensor:
        """Which rows each task adapts on with their labels."""
        return self.rows.mask & (torch.arange(self.rows.mask.shape[1]) < self.labelled)


class Tasks(NamedTuple):
    """Rows with the logits of the label and of the group under the rule of an unknown task, in place of features.

    Attributes:
        group_logits: (tasks, rows, groups). For a group-aware rule they allow only the row's group.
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
        rows = scored.rows
        features = rows.features[rows.mask]
        members = one_hot(rows.groups.long() * rows.mask, rule.groups.out_features).double()
        logits = members.new_zeros(scored.network_logits.shape)
        logits[rows.mask] = rule.uncorrected(features, scored.network_logits[rows.mask])
        if rule.group_aware:
            group_logits = members.log()
        elif scored.group_logits is not None:
            group_logits = scored.group_logits
        else:
            group_logits = torch.zeros_like(members)
            group_logits[rows.mask] = rule.group_logits(features)
        return cls(logits, group_logits, rows.targets.double(), members * rows.mask.unsqueeze(-1), scored.support)

    @classmethod
    def joined(cls, batches: Sequence["Tasks"]) -> "Tasks":
        """Pad the tasks of several batches to one length, and stack them."""
        tasks = [task for batch in batches for task in zip(*batch, strict=True)]
        return cls(*(pad_sequence(list(tensors), batch_first=True) for tensors in zip(*tasks, strict=True)))

    def split(self, size: int) -> list["Tasks"]:
        return list(map(Tasks, *(part.split(size) for part in self)))

    @property
    def mask(self) -> Tensor:
        return self.members.any(-1)

    @property
    def is_mixed(self) -> Tensor:
        """Which tasks have several groups. Rows of one may have been picked for it, and say nothing of the mix."""
        return self.members.any(1).sum(-1) > 1


class Adjustments(NamedTuple):
    """How each task's rule differs from that of an unknown task. All have a leading axis of tasks."""

    label_shift: Tensor
    group_shift: Tensor
    shares: Tensor
    multipliers: Tensor
    threshold: Tensor

    @classmethod
    def joined(cls, batches: Sequence["Adjustments"]) -> "Adjustments":
        return cls(*map(torch.cat, zip(*batches, strict=True)))

    def logits(self, tasks: Tasks, rule: FairRule) -> Tensor:
        """Return the corrected logits of other rows of the same tasks."""
        logits = tasks.logits + self.label_shift[:, None]
        group_probabilities = (tasks.group_logits + self.group_shift[:, None]).softmax(-1)
        influences = rule.influences(logits, group_probabilities, self.shares[:, None])
        return apply_rule(logits, influences, self.multipliers, self.threshold)

    def weights(self, rule: FairRule) -> Weights:
        """Return the tensors that turn the rule of an unknown task into each task's, by their names in it."""
        return {
            "shift": self.label_shift,
            "groups.bias": rule.groups.bias + self.group_shift,
            "shares": self.shares,
            "multipliers": self.multipliers,
            "threshold": self.threshold,
        }
