"""The correction over a score that is already among the features."""

import copy
from collections.abc import Sequence

from torch import Tensor, nn

from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.prior import correcting
from lightning_fairmeta.correction.regression import regression_for
from lightning_fairmeta.correction.task_rules import TaskRules
from lightning_fairmeta.correction.tasks import ScoredTasks, with_unknown_groups_midway
from lightning_fairmeta.correction.tradeoff import EarlierTasks
from lightning_fairmeta.functional.episodes import Episodes, Rows, append_groups, count_constraints, join_rows


class ScoreColumns(nn.Module):
    """The scorer of rows whose last features are calibrated logits. Columns for the group may follow those."""

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.columns = slice(features - outputs, features)

    def forward(self, features: Tensor) -> Tensor:
        return features[..., self.columns]


class CorrectedScores:
    """Corrects rows whose last features are calibrated logits. The model of the group sees those too.

    Attributes:
        refusal: The reason to refuse the latest fit, if there is one.
    """

    def __init__(self, features: int, num_groups: int, aim: Aim, group_aware: bool) -> None:
        inputs = features + count_constraints(num_groups) if group_aware else features
        with correcting():
            self.correction = regression_for(aim.label_type).correction(inputs, num_groups, aim, group_aware)
        self.scorer = ScoreColumns(features, aim.label_type.num_outputs)
        self.refusal: str | None = None

    def logits(self, rows: Rows) -> Tensor:
        """Return the uncorrected logits of some tasks' rows."""
        return self.scorer(rows.features).double().reshape(*rows.mask.shape, *self.correction.label_type.shape)

    def _scored(self, *parts: Rows) -> ScoredTasks:
        """Join the support, which comes first, with the same tasks' other rows."""
        rows = join_rows(parts, dim=1)
        logits = self.logits(rows)
        if self.correction.rule.group_aware:
            rows = rows._replace(features=append_groups(rows.features, rows.groups, self.correction.num_groups))
        return ScoredTasks(with_unknown_groups_midway(rows, self.correction.rule), logits, parts[0].mask.shape[1])

    def fit(self, batches: Sequence[Episodes], balanced_support: bool, proxies: Tensor | None = None) -> EarlierTasks:
        """Learn from whole tasks, and return them. ``proxies`` marks the inputs that may tell of the group."""
        with correcting():
            group_logits = self.correction.fit_groups([join_rows(batch, dim=1) for batch in batches], proxies)
            pairs = zip(batches, group_logits, strict=True)
            scored = [self._scored(*batch)._replace(group_logits=logits) for batch, logits in pairs]
            self.refusal = self.correction.fit(scored, balanced_support)
        return EarlierTasks(
            batches,
            group_logits,
            group_models=self.correction.held_out_groups,
            score=lambda _, rows: self.logits(rows),
            num_groups=self.correction.num_groups,
            label_type=self.correction.label_type,
            balanced_support=balanced_support,
        )

    def without_bound(self) -> "CorrectedScores":
        """Return a copy that decides at the same operating point, but accepts any gap."""
        unbounded = copy.deepcopy(self)
        unbounded.correction.gaps.aim = self.correction.aim.without_bound()
        return unbounded

    def rules_for(self, support: Rows, unlabelled: Rows, capacities: Tensor | None = None) -> TaskRules:
        """Adapt to each task."""
        return TaskRules(self.correction, self._scored(support, unlabelled), capacities)

    def query_logits(self, batch: Episodes, unlabelled: Rows) -> Tensor:
        """Adapt to each task, and return the corrected logits of its query rows."""
        return self.rules_for(batch.support, unlabelled).logits(self._scored(batch.query))
