"""The correction of a choice among classes. Each class is one set of rates, and has its multipliers."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_fairmeta.correction.decisions import Decisions, RowsInUse
from lightning_fairmeta.correction.prior import Correction, Shifted
from lightning_fairmeta.correction.shifts import Counted, Shift
from lightning_fairmeta.correction.tasks import Tasks
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.tables import limits


@dataclass(frozen=True)
class Choices(Decisions):
    """Each row gets the class with the highest corrected logit. ``gains`` are its probabilities of each class."""

    def _accuracy(self, chosen: Tensor) -> Tensor:
        return self._task_means(self.gains.gather(2, chosen)[..., 0])

    def outcomes(self, candidates: Tensor) -> tuple[Tensor, Tensor]:
        counts = []
        accuracies = []
        # All candidates at once would take the memory of candidates * rows * classes * groups.
        for multipliers in candidates:
            chosen = self.final(multipliers.contiguous()).argmax(2, keepdim=True)
            counts.append(torch.zeros_like(self.totals).scatter_add_(1, chosen.expand_as(self.members), self.members))
            accuracies.append(self._accuracy(chosen))
        uncorrected = self._accuracy(self.logits.argmax(2, keepdim=True))
        return torch.stack(counts) / self.totals.clamp(min=1), uncorrected - torch.stack(accuracies)

    def advantages(self, multipliers: Tensor, pooled: bool = False) -> Tensor:
        chosen = self.final(multipliers.contiguous()).argmax(2, keepdim=True)
        commonest = self._mean_row(self.gains, pooled).argmax(2, keepdim=True).expand_as(chosen)
        return (self.gains.gather(2, chosen) - self.gains.gather(2, commonest))[..., 0]

    def slopes(self, multipliers: Tensor, pooled: bool = False) -> tuple[Tensor, Tensor]:
        """Smooth the choice to a softmax as narrow as the kernel, whose Jacobian is diag(soft) - soft soft'."""
        scores = self.final(multipliers.contiguous())
        classes = scores.shape[2]
        influences = self.influences.unflatten(2, (classes, -1))
        # On average, a difference between two classes' scores varies as much as these.
        margins = (scores - scores.mean(2, keepdim=True)) * (2 * classes / (classes - 1)) ** 0.5
        width = self._bandwidth(margins, pooled)
        soft = (scores / width).softmax(2) * self.mask.unsqueeze(2)
        weighted = soft.unsqueeze(3) * influences
        identity = torch.eye(classes).to(scores)

        def through_jacobian(values: Tensor) -> Tensor:
            """Sum values of (tasks, rows, classes, n) over the rows, into (tasks, classes, n, constraints)."""
            diagonal = torch.einsum("trkn,trkc,kj->tknjc", values, weighted, identity).flatten(3)
            outer = (soft.unsqueeze(3) * values).flatten(2).mT @ weighted.flatten(2)
            return (diagonal - outer.view_as(diagonal)) / width.unsqueeze(3)

        slopes = -through_jacobian(self._weights) / self.totals.clamp(min=1).unsqueeze(3)
        # Two classes that nearly tie differ in probability by that of the likelier, times their logits' difference.
        highest = self.logits.softmax(2).amax(2)[..., None, None]
        curvature = through_jacobian(influences * highest / 2).flatten(1, 2) / self.sizes.clamp(min=1).view(-1, 1, 1)
        return slopes.movedim(3, 0), curvature


class ClassCorrection(Correction):
    """Brings the groups' rates of every class together."""

    def _add_parts(self) -> None:
        count = self.label_type.num_classes * self.num_groups
        limits.check_limit(count, limits.CLASSES_BY_GROUPS, "classes times groups", "Join rare ones, or use PDFM.")
        self.label_shift = Shift()

    def _labels(self, tasks: Tasks, known: Tensor) -> Counted:
        return Counted(tasks.logits, self.label_type.outcomes(tasks.targets) * known.unsqueeze(-1))

    def _derivatives(self, logits: Tensor, targets: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = logits.softmax(2)
        mask = known.unsqueeze(2)
        return (self.label_type.outcomes(targets) - probabilities) * mask, probabilities * (1 - probabilities) * mask

    def _to_decide(self, shifted: Shifted, influences: Tensor, known: Tensor) -> Choices:
        logits = shifted.logits
        tasks = shifted.tasks
        return Choices(logits, influences, logits.softmax(-1), torch.ones_like(logits), tasks.members, tasks.mask)

    @staticmethod
    def in_use(rows: RowsInUse, label_type: LabelType, capacities: Tensor) -> Choices:
        logits, influences, members, mask = rows
        return Choices(logits, influences, logits.softmax(-1), torch.ones_like(logits), members, mask)

    def _with_labels(self, decisions: Choices, tasks: Tasks) -> Choices:
        return replace(decisions, gains=self.label_type.outcomes(tasks.targets))

    def _expected_variety(self, shifted: Shifted) -> Tensor:
        mask = shifted.tasks.mask
        return 1 - (shifted.logits.softmax(-1) * mask.unsqueeze(-1)).sum(1).amax(-1) / mask.sum(1)
