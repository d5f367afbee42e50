"""The correction of a choice among classes. Each class is one set of rates, and has multipliers of its own."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lightning_fairmeta.correction.decisions import Decisions
from lightning_fairmeta.correction.prior import Correction, Shifted
from lightning_fairmeta.correction.shifts import Counted, Shift
from lightning_fairmeta.correction.tasks import Tasks
from lightning_fairmeta.tables import limits


@dataclass(frozen=True)
class Choices(Decisions):
    """Each row gets the class with the highest corrected logit. ``gains`` are its chances of each class."""

    @cached_property
    def _by_class(self) -> Tensor:
        return self.pressures.unflatten(2, (self.logits.shape[2], -1))

    def final(self, multipliers: Tensor) -> Tensor:
        return self.logits - (self._by_class * multipliers.view(-1, 1, *self._by_class.shape[2:])).sum(3)

    def _accuracy(self, chosen: Tensor) -> Tensor:
        return (self.gains.gather(2, chosen)[..., 0] * self.mask).sum(1) / self.sizes.clamp(min=1)

    def outcomes(self, multipliers: Tensor) -> tuple[Tensor, Tensor]:
        counts, accuracies = [], []
        for candidate in multipliers:
            chosen = self.final(candidate.contiguous()).argmax(2, keepdim=True)
            counts.append(torch.zeros_like(self.totals).scatter_add_(1, chosen.expand_as(self.members), self.members))
            accuracies.append(self._accuracy(chosen))
        best = self._accuracy(self.logits.argmax(2, keepdim=True))
        return torch.stack(counts) / self.totals.clamp(min=1), best - torch.stack(accuracies)

    def slopes(self, multipliers: Tensor, pooled: bool = False) -> tuple[Tensor, Tensor]:
        """Both are those of a softmax as narrow as the kernel, whose Jacobian is diag(soft) - soft soft'."""
        scores, (tasks, _, classes, columns) = self.final(multipliers.contiguous()), self._by_class.shape
        # On average, a difference between two classes' scores varies as much as these.
        margins = (scores - scores.mean(2, keepdim=True)) * (2 * classes / (classes - 1)) ** 0.5
        width = self._kernel_width(margins, pooled)
        soft, eye = (scores / width).softmax(2) * self.mask.unsqueeze(2), torch.eye(classes).to(scores)
        near = soft.unsqueeze(3) * self._by_class

        def through_jacobian(values: Tensor) -> Tensor:
            """From (tasks, rows, classes, n) to its sum over the rows, (tasks, classes, n, constraints)."""
            own = torch.einsum("trkn,trkc,kj->tknjc", values, near, eye).flatten(3)
            shared = (soft.unsqueeze(3) * values).flatten(2).mT @ near.flatten(2)
            return (own - shared.view_as(own)) / width.unsqueeze(3)

        rates = through_jacobian(self._weights) / self.totals.clamp(min=1).unsqueeze(3)
        # Two classes that nearly tie differ in chance by that of the likelier, times the difference of their logits.
        costs = through_jacobian(self._by_class * self.logits.softmax(2).amax(2)[..., None, None] / 2)
        curvature = costs.reshape(tasks, classes * columns, -1) / self.sizes.clamp(min=1).view(-1, 1, 1)
        return -rates.movedim(3, 0), curvature


class ClassCorrection(Correction):
    """Brings the groups' rates of every class together."""

    def _add_parts(self) -> None:
        count = self.label_type.num_classes * self.num_groups
        limits.check_limit(count, limits.CLASSES_BY_GROUPS, "classes times groups", "Join rare ones, or use PDFM.")
        self.label_shift = Shift()

    def _labels(self, tasks: Tasks, known: Tensor) -> Counted:
        return Counted(tasks.logits, self.label_type.outcomes(tasks.targets) * known.unsqueeze(-1))

    def _to_decide(self, shifted: Shifted, pressures: Tensor, known: Tensor) -> Choices:
        logits = shifted.logits
        return Choices(logits, pressures, logits.softmax(-1), torch.ones_like(logits), shifted.tasks.members)

    def _with_labels(self, pool: Choices, tasks: Tasks) -> Choices:
        return replace(pool, gains=self.label_type.outcomes(tasks.targets))

    def _expected_variety(self, shifted: Shifted) -> Tensor:
        mask = shifted.tasks.mask
        return 1 - (shifted.logits.softmax(-1) * mask.unsqueeze(-1)).sum(1).amax(-1) / mask.sum(1)
