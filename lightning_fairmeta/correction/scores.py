"""The correction over a score that is already among the features."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.catalogue import new_correction
from lightning_fairmeta.correction.prior import TaskRules, correcting
from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.correction.tasks import ScoredTasks
from lightning_fairmeta.functional.episodes import Episodes, Rows, append_groups, count_constraints, join_rows
from lightning_fairmeta.functional.networks import build_mlp


class CorrectedScores:
    """Corrects rows whose last features are calibrated logits. The model of the group sees those too."""

    def __init__(self, features: int, num_groups: int, aim: Aim, group_aware: bool) -> None:
        inputs = features + group_aware * count_constraints(num_groups)
        with correcting():
            self.correction = new_correction(inputs, num_groups, aim, group_aware)
        # In place of a network stands one layer that picks out the logits.
        outputs = aim.label_type.num_outputs
        self._network = build_mlp(inputs, [], outputs, initialise=False).requires_grad_(False).double()
        picks = torch.arange(inputs) == torch.arange(features - outputs, features)[:, None]
        self._network.load_state_dict({"0.weight": picks, "0.bias": torch.zeros(outputs)})

    def logits(self, rows: Rows) -> Tensor:
        label_type = self.correction.label_type
        return rows.features[..., -label_type.num_outputs :].double().reshape(*rows.mask.shape, *label_type.shape)

    def _inputs(self, rows: Rows) -> Tensor:
        aware, count = self.correction.rule.group_aware, self.correction.num_groups
        return (append_groups(rows.features, rows.groups, count) if aware else rows.features).double()

    def _scored(self, *parts: Rows) -> ScoredTasks:
        """Join the support, which comes first, with the same tasks' other rows."""
        rows = join_rows(parts, dim=1)
        return ScoredTasks(rows._replace(features=self._inputs(rows)), self.logits(rows), parts[0].mask.shape[1])

    def fit(self, batches: Sequence[Episodes], balanced_support: bool) -> list[str]:
        """Learn from whole tasks, and give what the user should be warned of."""
        with correcting():
            pairs = zip(
                batches, self.correction.fit_groups([join_rows(batch, dim=1) for batch in batches]), strict=True
            )
            scored = [self._scored(*batch)._replace(group_logits=logits) for batch, logits in pairs]
            return self.correction.fit(scored, balanced_support)

    def without_bound(self) -> "CorrectedScores":
        """Give a copy that decides at the same operating point, but accepts any gap."""
        free = copy.deepcopy(self)
        free.correction.gaps.aim = replace(
            self.correction.aim, max_gap=self.correction.label_type.widest_gap, min_ratio=None
        )
        return free

    def rules_for(self, support: Rows, unlabelled: Rows) -> tuple[FairRule, TaskRules]:
        """Give the whole classifier of a task without rows, and what each of some tasks has of its own."""
        with correcting():
            rule = self.correction.rule_around(copy.deepcopy(self._network).float(), torch.float32)
            return rule, self.correction.rules_for(self._scored(support, unlabelled))

    def query_logits(self, batch: Episodes, unlabelled: Rows) -> Tensor:
        """Adapt to each task, and give the logits of its query rows."""
        with correcting():
            return self.correction.query_logits(self._scored(batch.support, unlabelled), self._scored(batch.query))
