"""Tasks as the correction takes them: several at once, padded to (tasks, rows), on the CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.nn.utils.rnn import pad_sequence

from lightning_fairmeta.correction.rule import FairRule, apply_rule
from lightning_fairmeta.functional.episodes import VALUES_AT_ONCE, Rows
from lightning_fairmeta.functional.networks import Weights

FEWEST_ROWS = 5
"""A task's rule is stored, so nothing in it may rest on fewer people than this."""


def with_unknown_groups_midway(rows: Rows, rule: FairRule) -> Rows:
    """Return the inputs of a group-aware rule, where a row of no known group is as much of each, as at prediction."""
    unknown = rows.groups < 0
    if not rule.group_aware or not unknown.any():
        return rows
    features = rows.features.clone()
    features[..., -rule.columns :][unknown] = 1 / rule.groups.out_features
    return rows._replace(features=features)


class ScoredTasks(NamedTuple):
    """Rows with a scorer's logits. The first ``labelled`` places of each task are those of its support.

    Outside the support, a row's group may be -1 for unknown.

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
        members: The same shape: 1 for the row's group, and all 0 for padding or an unknown group.
        support: Which rows the task adapts on with their labels.
        mask: False for padding.
        from_head: The part of ``logits`` that each task's head has added, once it has one.
    """

    logits: Tensor
    group_logits: Tensor
    targets: Tensor
    members: Tensor
    support: Tensor
    mask: Tensor
    from_head: Tensor

    @classmethod
    def of(cls, scored: ScoredTasks, rule: FairRule) -> "Tasks":
        rows = scored.rows
        has_group = rows.mask & (rows.groups >= 0)
        members = one_hot(rows.groups.long() * has_group, rule.groups.out_features).double() * has_group.unsqueeze(-1)
        logits = members.new_zeros(scored.network_logits.shape)
        group_logits = torch.zeros_like(members)
        # Wide rows would take too much memory in float64 all at once.
        rows_at_once = max(1, VALUES_AT_ONCE // rows.features.shape[2:].numel())
        for chunk in rows.mask.nonzero().split(rows_at_once):
            places = chunk.unbind(1)
            features = rows.features[places]
            logits[places] = rule.uncorrected(features, scored.network_logits[places])
            if not rule.group_aware and scored.group_logits is None:
                group_logits[places] = rule.group_logits(features)
        if rule.group_aware:
            group_logits[has_group] = members[has_group].log()
        elif scored.group_logits is not None:
            group_logits = scored.group_logits
        return cls(
            logits, group_logits, rows.targets.double(), members, scored.support, rows.mask, torch.zeros_like(logits)
        )

    @classmethod
    def joined(cls, batches: Sequence["Tasks"]) -> "Tasks":
        """Pad the tasks of several batches to one length, and stack them."""
        tasks = [task for batch in batches for task in zip(*batch, strict=True)]
        return cls(*(pad_sequence(list(tensors), batch_first=True) for tensors in zip(*tasks, strict=True)))

    def split(self, size: int) -> list["Tasks"]:
        return list(map(Tasks, *(part.split(size) for part in self)))

    def without_handfuls(self) -> "Tasks":
        """Return the tasks without their rows, or without their labels, where those are fewer than `FEWEST_ROWS`."""
        mask = self.mask & (self.mask.sum(1, keepdim=True) >= FEWEST_ROWS)
        support = self.support & (self.support.sum(1, keepdim=True) >= FEWEST_ROWS)
        return self._replace(members=self.members * mask.unsqueeze(-1), support=support, mask=mask)

    @property
    def logits_by_output(self) -> Tensor:
        """The logits as (tasks, rows, outputs), whatever the type of label."""
        return self.logits.reshape(*self.mask.shape, -1)

    def plus(self, from_head: Tensor) -> "Tasks":
        """Return the tasks with (tasks, rows, outputs) from their heads added to the logits."""
        from_head = from_head.view_as(self.logits)
        return self._replace(logits=self.logits + from_head, from_head=self.from_head + from_head)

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
