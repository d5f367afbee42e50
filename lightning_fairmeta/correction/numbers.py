"""The correction of a predicted number, in standard deviations of the labels.

The solver works on rates. A group's *rate* here is one half, plus its mean prediction minus the task's. Rates then
differ as the means do, and the effective rows are as many decisions at a rate of one half as have the same noise.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lightning_fairmeta.correction.decisions import Decisions, RowsInUse
from lightning_fairmeta.correction.prior import Correction, Shifted
from lightning_fairmeta.correction.shifts import LEAST_VARIANCE, MeanShift, Residuals
from lightning_fairmeta.correction.tasks import Tasks
from lightning_fairmeta.labels import LabelType

# A variance from a few rows may be near 0, so that of the earlier tasks counts as so many more rows.
_PRIOR_ROWS = 10


@dataclass(frozen=True)
class Amounts(Decisions):
    """Each row gets its corrected number. ``gains`` are its expected label.

    Attributes:
        variances: The variance of each task's predictions.
        decide: From logits to predictions, which may have a floor.
    """

    variances: Tensor
    decide: Callable[[Tensor], Tensor]

    @cached_property
    def rows(self) -> Tensor:
        return self.totals / (4 * self.variances.view(-1, 1, 1))

    def _deviations(self, values: Tensor) -> Tensor:
        """Return each group's mean minus its task's, from values of (n, tasks, rows)."""
        return (self._group_means(values) - self._task_means(values)[..., None, None]) * (self.totals > 0)

    def outcomes(self, candidates: Tensor) -> tuple[Tensor, Tensor]:
        predictions = self.decide(self.final(candidates))
        added_errors = (predictions - self.gains) ** 2 - (self.decide(self.logits) - self.gains) ** 2
        return 0.5 + self._deviations(predictions), self._task_means(added_errors)

    def advantages(self, multipliers: Tensor, pooled: bool = False) -> Tensor:
        constant = self._mean_row(self.gains.unsqueeze(2), pooled)[..., 0]
        return (constant - self.gains) ** 2 - (self.decide(self.final(multipliers)) - self.gains) ** 2

    def slopes(self, multipliers: Tensor, pooled: bool = False) -> tuple[Tensor, Tensor]:
        logits = self.final(multipliers)
        is_above_floor = self.decide(logits) == logits
        influences = self.influences * (self.mask & is_above_floor).unsqueeze(2)
        curvature = influences.mT @ influences / self.sizes.clamp(min=1).view(-1, 1, 1)
        return -self._deviations(influences.movedim(2, 0)), curvature


class NumberCorrection(Correction):
    """Brings the groups' mean predictions together, at the least cost in squared error.

    Attributes:
        variance: The variance of the predictions within an earlier task.
    """

    variance: Tensor

    def _add_parts(self) -> None:
        self.label_shift = MeanShift()
        self.register_buffer("variance", torch.ones(()))

    def _labels(self, tasks: Tasks, known: Tensor) -> Residuals:
        return Residuals((tasks.targets - tasks.logits).where(known, 0), known)

    def _derivatives(self, logits: Tensor, targets: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        """Weigh residuals by their precision, which is lower at a task with larger ones, if only by one wild label."""
        mask = known.unsqueeze(2)
        residuals = (targets.unsqueeze(2) - logits).where(mask, 0)
        variances = residuals.square().sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
        precisions = mask / variances.maximum(self.label_shift.noise)
        return residuals * precisions, precisions

    def _squares(self, shifted: Shifted) -> tuple[Tensor, Tensor]:
        """Return each task's sum of squares of its predictions around their mean, and its number of rows."""
        sizes = shifted.tasks.mask.sum(1)
        deviations = torch.from_numpy(self.label_type.variety_of(shifted.logits, shifted.tasks.mask))
        return deviations.nan_to_num() ** 2 * sizes, sizes

    def _fit_label_model(self, shifted: Shifted, balanced_support: bool) -> None:
        squares, sizes = self._squares(shifted)
        self.variance = (squares.sum() / sizes.sum()).clamp(min=LEAST_VARIANCE)

    def _to_decide(self, shifted: Shifted, influences: Tensor, known: Tensor) -> Amounts:
        logits = shifted.logits
        squares, sizes = self._squares(shifted)
        variances = (squares + _PRIOR_ROWS * self.variance) / (sizes + _PRIOR_ROWS)
        counted = torch.ones_like(logits).unsqueeze(-1)
        tasks = shifted.tasks
        decide = self.label_type.decide
        return Amounts(logits, influences, decide(logits), counted, tasks.members, tasks.mask, variances, decide)

    @staticmethod
    def in_use(rows: RowsInUse, label_type: LabelType, capacities: Tensor) -> Amounts:
        logits, influences, members, mask = rows
        counted = torch.ones_like(logits).unsqueeze(-1)
        variances = torch.from_numpy(label_type.variety_of(logits, mask)) ** 2
        decide = label_type.decide
        return Amounts(logits, influences, decide(logits), counted, members, mask, variances, decide)

    def _with_labels(self, decisions: Amounts, tasks: Tasks) -> Amounts:
        return replace(decisions, gains=tasks.targets.where(tasks.mask, 0))

    def _expected_variety(self, shifted: Shifted) -> Tensor:
        squares, sizes = self._squares(shifted)
        return (squares / sizes + self.label_shift.noise).sqrt()
