"""The correction over a score that is already among the features."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.prior import TaskRules, correcting
from lightning_fairmeta.correction.regression import regression_for
from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.correction.tasks import ScoredTasks
from lightning_fairmeta.functional.episodes import Episodes, Rows, append_groups, count_constraints, join_rows
from lightning_fairmeta.functional.networks import build_mlp


class CorrectedScores:
    """Corrects rows whose last features are calibrated logits. The model of the group sees those too."""

    def __init__(self, features: int, num_groups: int, aim: Aim, group_aware: bool) -> None:
        inputs = features + count_constraints(num_groups) if group_aware else features
        with correcting():
            self.correction = regression_for(aim.label_type).correction(inputs, num_groups, aim, group_aware)
        # In place of a network stands one layer that picks out the logits.
        outputs = aim.label_type.num_outputs
        self._network = build_mlp(inputs, [], outputs, initialise=False).requires_grad_(False).double()
        picks = torch.arange(inputs) == torch.arange(features - outputs, features)[:, None]
        self._network.load_state_dict({"0.weight": picks, "0.bias": torch.zeros(outputs)})

    def logits(self, rows: Rows) -> Tensor:
        """Return the uncorrected logits of some tasks' rows."""
        label_type = self.correction.label_type
        return rows.features[..., -label_type.num_outputs :].double().reshape(*rows.mask.shape, *label_type.shape)

    def _scored(self, *parts: Rows) -> ScoredTasks:
        """Join the support, which comes first, with the same tasks' other rows."""
        rows = join_rows(parts, dim=1)
        inputs = rows.features
        if self.correction.rule.group_aware:
            inputs = append_groups(inputs, rows.groups, self.correction.num_groups)
        return ScoredTasks(rows._replace(features=inputs.double()), self.logits(rows), parts[0].mask.shape[1])

    def fit(self, batches: Sequence[Episodes], balanced_support: bool) -> list[str]:
        """Learn from whole tasks, and return any warnings."""
        with correcting():
            group_logits = self.correction.fit_groups([join_rows(batch, dim=1) for batch in batches])
            pairs = zip(batches, group_logits, strict=True)
            scored = [self._scored(*batch)._replace(group_logits=logits) for batch, logits in pairs]
            return self.correction.fit(scored, balanced_support)

    def without_bound(self) -> "CorrectedScores":
        """Return a copy that decides at the same operating point, but accepts any gap."""
        aim = self.correction.aim
        unbounded = copy.deepcopy(self)
        unbounded.correction.gaps.aim = replace(aim, max_gap=aim.label_type.widest_gap, min_ratio=None)
        return unbounded

    def rules_for(self, support: Rows, unlabelled: Rows) -> tuple[FairRule, TaskRules]:
        """Return the whole classifier of a task without rows, and how the rules of some tasks differ from it."""
        with correcting():
            rule = self.correction.rule_around(copy.deepcopy(self._network).float(), torch.float32)
            return rule, self.correction.rules_for(self._scored(support, unlabelled))

    def query_logits(self, batch: Episodes, unlabelled: Rows) -> Tensor:
        """Adapt to each task, and return the corrected logits of its query rows."""
        with correcting():
            return self.correction.query_logits(self._scored(batch.support, unlabelled), self._scored(batch.query))
