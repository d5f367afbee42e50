"""The correction of decisions of yes or no. It alone has an operating point, and criteria that need labels."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_fairmeta.correction.logistic import fit_logistic, linear_logits
from lightning_fairmeta.correction.prior import Correction, Shifted
from lightning_fairmeta.correction.selections import Selections
from lightning_fairmeta.correction.shifts import Counted, Rates, Shares, Shift
from lightning_fairmeta.correction.tasks import Tasks
from lightning_fairmeta.correction.variation import SPREADS
from lightning_fairmeta.labels import BINARY


def _chances(logits: Tensor) -> Tensor:
    """Return each row's chance of each class, along a new last axis."""
    return _indicators(logits.sigmoid())


def _indicators(targets: Tensor) -> Tensor:
    """Return 1 for each row's class and 0 for the other, along a new last axis; NaN where it has no label."""
    return torch.stack([1 - targets, targets], dim=-1)


def _class_logits(logits: Tensor) -> Tensor:
    """Return logits with a new last axis of classes, whose softmax is `_chances`."""
    return torch.stack([torch.zeros_like(logits), logits], dim=-1)


def _from_class_logits(logits: Tensor) -> Tensor:
    """Undo `_class_logits` along the first axis."""
    return logits[1] - logits[0]


def mistake_costs(rates: Tensor, miss_cost: float | str) -> Tensor:
    """Return the cost of a mistake on a row of each class, from the classes' rates. Its mean over the rows is 1."""
    costs = 1 / rates if miss_cost == "balanced" else rates.new_tensor([1, miss_cost])
    return costs / (costs @ rates)


def expected_gains(chances: Tensor, costs: Tensor) -> Tensor:
    """Return what a positive decision is expected to save, from each class's chance and `mistake_costs`."""
    return _from_class_logits((chances * costs).movedim(-1, 0))


class BinaryCorrection(Correction):
    """Selects the rows whose corrected logit is above a threshold.

    Attributes:
        stand_in_shift: For each group, of the logits that stand in for a missing label.
        score_gaps: Each group's share of high scores, without any multiplier.
        selection: The share of the rows that ``rule`` selects.
        costs: Of a mistake on a row of each class, with a mean of 1 over the rows.
        label_model: The weights, for `_clues`, of the chances that stand in for a missing label.
    """

    costs: Tensor
    label_model: Tensor

    def _add_parts(self) -> None:
        self.label_shift, self.selection = Shift(), Shares(2)
        self.stand_in_shift, self.score_gaps = Shift(self.num_groups), Rates(self.num_groups)
        self.register_buffer("costs", torch.ones(BINARY.num_classes))
        self.register_buffer("label_model", torch.zeros(BINARY.num_classes, 2 * self.rule.columns + 2))

    def _labels(self, tasks: Tasks, known: Tensor) -> Counted:
        labels = _indicators(tasks.targets).nan_to_num() * known.unsqueeze(-1)
        return Counted(_class_logits(tasks.logits), labels)

    def _fit_labels(self, tasks: Tasks, balanced_support: bool) -> None:
        super()._fit_labels(tasks, balanced_support)
        rates = self._labels(tasks, tasks.mask).counts[tasks.mask].mean(0)
        self.costs = mistake_costs(rates, self.aim.miss_cost)
        self.rule.threshold = -_from_class_logits(self.costs.log())

    def _shift_of_labels(self, tasks: Tasks) -> Tensor:
        return _from_class_logits(super()._shift_of_labels(tasks).T)

    def _clues(self, shifted: Shifted) -> Tensor:
        """Give what tells of a row's label: its logit, its group, and its chance of that."""
        of_groups = (part[..., -self.rule.columns :] for part in (shifted.tasks.members, shifted.chances))
        return torch.cat([shifted.logits.unsqueeze(-1), *of_groups], dim=-1)

    def _stand_ins(self, shifted: Shifted, known: Tensor) -> Counted:
        """Give, for each task and group, the logits of `label_model` and the known labels of that group's rows."""
        labels = shifted.tasks.members.mT.unsqueeze(-1) * self._labels(shifted.tasks, known).counts.unsqueeze(1)
        return Counted(linear_logits(self.label_model, self._clues(shifted)).unsqueeze(1), labels)

    def _before_gaps(self, shifted: Shifted, balanced_support: bool) -> None:
        if self.aim.needs_labels:
            mask = shifted.tasks.mask
            self.label_model = fit_logistic(self._clues(shifted)[mask], shifted.tasks.targets[mask], BINARY.num_classes)
            self.stand_in_shift.learn(self._stand_ins(shifted, mask))
            if balanced_support:
                self.stand_in_shift.set_typical(SPREADS[0].expand(self.num_groups))

    def _to_decide(self, shifted: Shifted, pressures: Tensor, known: Tensor) -> Selections:
        tasks, logits = shifted.tasks, shifted.logits
        counted = torch.ones_like(logits).unsqueeze(-1)
        if self.aim.needs_labels:
            stand_ins = self._stand_ins(shifted, tasks.support)
            likely = (stand_ins.logits[:, 0] + tasks.members @ self.stand_in_shift.at(stand_ins)).softmax(-1)
            counted = torch.where(known[..., None], _indicators(tasks.targets), likely) @ self.rule.compared
        gains, threshold = expected_gains(_chances(logits), self.costs), float(self.rule.threshold)
        return Selections(logits, pressures, gains, counted, tasks.members, threshold, self.aim.capacity)

    def _with_labels(self, pool: Selections, tasks: Tasks) -> Selections:
        labels = self._labels(tasks, tasks.mask).counts
        return replace(pool, counted=labels @ self.rule.compared, gains=expected_gains(labels, self.costs))

    def _selected(self, tasks: Selections, multipliers: Tensor) -> Tensor:
        """Count the rows of (tasks, groups, decision) under the usual threshold."""
        return replace(tasks, capacity=None, threshold=float(self.rule.threshold)).selected(multipliers[None])

    def _after_gaps(self, pool: Selections) -> None:
        usual = self.rule.multipliers
        self.rule.threshold = pool.as_one().thresholds(usual[None, None])[0, 0]
        self.selection.learn_counts(self._selected(pool, usual).sum(1))
        self.score_gaps.learn_counts(self._selected(pool, 0 * usual))

    def _at_new_tasks(self, decisions: Selections) -> Selections:
        if self.aim.capacity is None:
            return decisions
        return replace(decisions, trust=self.selection.trust(self._selected(decisions, self.rule.multipliers).sum(1)))

    def _expected_variety(self, shifted: Shifted) -> Tensor:
        return (shifted.logits.sigmoid() * shifted.tasks.mask).sum(1) / shifted.tasks.mask.sum(1)

    def _surprises(self, shifted: Shifted, decisions: Selections) -> tuple[dict[str, Tensor], Tensor]:
        (chances, of_stand_ins), usual = super()._surprises(shifted, decisions), self.rule.multipliers
        high = self.selection.chance_of(self.selection.counted(self._selected(decisions, usual).sum(1)))
        if self.aim.needs_labels:
            of_labels = self.stand_in_shift.chance_of(self._stand_ins(shifted, shifted.tasks.support))
            of_stand_ins = of_labels.minimum(self.score_gaps.chance_of(self._selected(decisions, 0 * usual)))
        return {"rate of positive labels": chances["labels"], "share of high scores": high}, of_stand_ins
