"""The metrics that compare groups."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fairmeta.errors import InputError, check_aligned, check_counts, check_flags, quoted
from lightning_fairmeta.functional import measures
from lightning_fairmeta.labels import ClassLabel
from lightning_fairmeta.metrics.base import FairnessMetric, PredsAre, as_codes, as_column, as_tensor

_ROWS_BEYOND_CHANCE = 20
_USUAL_CLASSES = 100
"""A state has a fixed shape, so without ``num_classes`` it has room for this many."""


def _plain_rows(values: Any) -> list[Any]:
    """Give Python's own value for each row, and a tuple for a row of several columns."""
    values = values.to_numpy() if hasattr(values, "to_numpy") else values
    rows = values.tolist() if hasattr(values, "tolist") else list(values)
    return [(tuple(row) if len(row) > 1 else row[0]) if isinstance(row, list) else row for row in rows]


class _GroupMetric(FairnessMetric):
    _pairs_seen: frozenset[tuple[int, float]] = frozenset()
    _rows_paired = 0

    def __init__(
        self,
        num_groups: int = 2,
        preds_are: PredsAre = "logits",
        *,
        group_values: Sequence[Any] | None = None,
        num_classes: int | None = None,
        positive: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Take the groups, and what the model gives.

        Args:
            num_groups: The groups are then the codes from 0 up to this.
            preds_are: Whether ``preds`` are logits, probabilities, decisions, or the numbers of a regression.
            group_values: The groups, where they are no such codes. Rows with None or NaN are then left out.
            num_classes: Needed only for decisions among more than two classes, or for more than 100 columns.
            positive: The class to judge, by its place. By default the second of two, or else the worst of all.
        """
        super().__init__(preds_are, num_classes, **kwargs)
        self.group_values = None if group_values is None else _plain_rows(group_values)
        if (values := self.group_values) is not None:
            if (
                isinstance(group_values, str)
                or len(set(values)) < max(2, len(values))
                or num_groups not in (2, len(values))
            ):
                raise InputError(f"group_values={group_values!r} must name each group once. Leave num_groups out.")
            num_groups = len(values)
        check_counts(2, num_groups=num_groups)
        check_counts(0, positive=positive or 0)
        self.num_groups, self.positive = int(num_groups), positive
        self.add_state("naming", torch.tensor(zlib.crc32(repr(values).encode())), dist_reduce_fx="max")
        self._add_sums(num_classes or _USUAL_CLASSES)

    def _add_sums(self, classes: int) -> None:
        """Add a state for two classes, and one that sets each of more against the rest."""
        for name, shape in (("counts", ()), ("class_counts", (classes,))):
            self.add_state(name, torch.zeros(*shape, self.num_groups, 2, 2, dtype=torch.long), dist_reduce_fx="sum")

    def _groups(self, groups: Any, rows: int) -> Tensor:
        """Give codes, and -1 for a row without a group."""
        if self.group_values is None:
            try:
                groups = as_tensor(groups)
            except (TypeError, ValueError, RuntimeError) as error:
                found = quoted(dict.fromkeys(_plain_rows(groups)))
                raise InputError(
                    f"groups holds {found}, which are no codes. Name them all in group_values=."
                ) from error
            return as_codes("groups", groups, rows, self.num_groups, "Raise num_groups, or give group_values=.")
        places, values = {value: place for place, value in enumerate(self.group_values)}, _plain_rows(groups)
        if others := [value for value in set(values) - places.keys() if value is not None and (value == value) is True]:
            raise InputError(f"groups holds {quoted(others)}, but group_values= names only {quoted(places)}.")
        return as_column("groups", torch.tensor([places.get(value, -1) for value in values], dtype=torch.long), rows)

    def _groups_beside(self, preds: Any, others: tuple[Any, ...], groups: Any, target: Any) -> Tensor:
        """Find the groups of a metric that needs no target, but takes one so that it can share a call."""
        groups, target = self._inputs("groups", others, groups, target)
        check_aligned(preds=preds, groups=groups)
        codes = self._groups(groups, len(torch.atleast_1d(as_tensor(preds))))
        if target is not None:
            self._watch_for_labels(codes, as_tensor(target).flatten())
        return codes

    def _added(self, state: Tensor, added: Tensor) -> Tensor:
        """Add a batch's sums. Not in place, since a state that trainer.validate reset is an inference tensor."""
        if len(added) > len(state):
            raise InputError(f"preds has {len(added)} columns. For more than {len(state)}, give num_classes=.")
        return torch.cat([state[: len(added)] + added, state[len(added) :]])

    def _judged(self, of_two: Tensor, of_more: Tensor) -> Tensor:
        """Give the sums of each class that counts, from those of two classes or of each of more, on the CPU."""
        classes = int(of_more.cpu().flatten(1).any(1).sum())
        sums = of_more.cpu()[:classes] if classes else of_two.cpu()
        if (self.positive or 0) >= len(sums) and sums.any():
            raise InputError(f"positive={self.positive} is none of the {len(sums)} classes of preds.")
        if self.positive is None:
            return sums if classes else sums[1:]
        return sums[min(self.positive, len(sums) - 1)][None]

    def _watch_for_labels(self, codes: Tensor, target: Tensor) -> None:
        if len(self._pairs_seen) > 2 or len(target) != len(codes):
            return
        self._pairs_seen |= set(zip(codes.tolist(), target.tolist(), strict=True))
        self._rows_paired += len(codes)
        if self._rows_paired >= _ROWS_BEYOND_CHANCE and self._pairs_seen in ({(0, 0), (1, 1)}, {(0, 1), (1, 0)}):
            self._warn_once("groups equals target, or its opposite. Check that the labels were not passed as groups.")

    def _result(self, value: Tensor, sizes: Tensor) -> Tensor:
        return torch.where((sizes.cpu() > 0).all(), value.cpu(), torch.nan).to(self.dtype).to(self.device)


class DecisionBoundaryCovariance(_GroupMetric):
    """DBC: ``|mean((s - mean s) * preds)|``, where s is 1 inside a group and 0 outside it.

    With more than two groups it is the largest over the groups. ``preds`` are used as they come, so
    probabilities give another figure than logits. Shrinking all scores lowers the DBC without changing one
    decision: show it beside `Discrimination`, never alone.

    Examples:
        >>> DecisionBoundaryCovariance()(preds=torch.tensor([-1.0, -1, 1, 1]), groups=torch.tensor([0, 0, 1, 1]))
        tensor(0.5000)
    """

    sums: Tensor
    class_sums: Tensor

    def _add_sums(self, classes: int) -> None:
        for name, shape in (("sums", ()), ("class_sums", (classes,))):
            self.add_state(name, torch.zeros(*shape, self.num_groups, 2, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, preds: Tensor, *others: Tensor, groups: Any = None, target: Any = None) -> None:
        """Add rows as ``(preds, groups=...)`` or ``(preds, target, groups)``."""
        given = self._scores(preds), self._groups_beside(preds, others, groups, target)
        scores, codes = (part.to(self.sums.device) for part in given)
        scores = scores.double()
        if scores.ndim == 1:
            self.sums = self.sums + measures.group_sums(scores, codes, codes >= 0, self.num_groups)
            return
        if self.preds_are == "logits":
            scores = ClassLabel.of_codes(scores.shape[1]).constrained(scores, "logit")
        codes = codes.expand_as(scores.T)
        self.class_sums = self._added(
            self.class_sums, measures.group_sums(scores.T, codes, codes >= 0, self.num_groups)
        )

    def compute(self) -> Tensor:
        """Give the DBC of all rows so far."""
        sums = self._judged(self.sums.expand(2, -1, -1), self.class_sums)
        return self._result(measures.covariance(sums).max(), sums[..., 0])


class _DecisionGap(_GroupMetric):
    plot_upper_bound: float | None = 1.0
    _takes_numbers = False
    counts: Tensor
    class_counts: Tensor

    def update(self, preds: Tensor, target: Tensor, groups: Any) -> None:
        """Add rows: ``preds``, each row's class by its place, and its group."""
        check_aligned(preds=preds, target=target, groups=groups)
        decisions, classes = self._decisions(preds)
        advice = "Give 1 for the favourable label, else 0." if classes == 2 else "Give each row's column of preds."
        labels, codes = (
            as_codes("target", target, len(decisions), classes, advice),
            self._groups(groups, len(decisions)),
        )
        self._watch_for_labels(codes, labels)
        self._count(decisions, classes, labels, codes)

    def _count(self, decisions: Tensor, classes: int, labels: Tensor, codes: Tensor) -> None:
        decisions, labels, codes = (part.to(self.counts.device) for part in (decisions, labels, codes))
        if classes == 2:
            self.counts = self.counts + measures.count_cells(decisions, labels, codes, codes >= 0, self.num_groups)
            return
        each, codes = torch.arange(classes, device=codes.device)[:, None], codes.expand(classes, -1)
        added = measures.count_cells(decisions == each, labels == each, codes, codes >= 0, self.num_groups)
        self.class_counts = self._added(self.class_counts, added)

    def _by_class(self) -> Tensor:
        """Give counts of (classes that count, group, has that label, got that decision)."""
        counts = self.counts.cpu()
        return self._judged(torch.stack([counts.flip(1, 2), counts]), self.class_counts)

    def _recall_gap(self, counts: Tensor) -> Tensor:
        # A class that no row has shows no gap, unless there is no other.
        held = counts[:, :, 1].flatten(1).any(1)
        counts = counts[held] if held.any() else counts
        return self._result(measures.opportunity_gap(counts).max(), counts[:, :, 1].sum(-1))

    def _result(self, value: Tensor, sizes: Tensor) -> Tensor:
        counts = self._by_class()
        if counts[0].sum() >= _ROWS_BEYOND_CHANCE and measures.is_constant(counts).all():
            self._warn_once(
                f"Every row got the same decision, so {type(self).__name__} shows no gap. If the model is not "
                f"constant, check that preds holds {self.preds_are}, or set preds_are."
            )
        return super()._result(value, sizes)


class Discrimination(_DecisionGap):
    """Disc, the demographic parity gap: the largest minus the smallest group rate of positive decisions.

    For numbers it is the difference between the groups' means, in the unit of ``preds``.

    Examples:
        >>> metric = Discrimination(preds_are="decisions")
        >>> metric(preds=torch.tensor([1, 1, 1, 0]), groups=torch.tensor([0, 0, 1, 1]))
        tensor(0.5000)
    """

    _takes_numbers = True
    totals: Tensor

    def _add_sums(self, classes: int) -> None:
        super()._add_sums(classes)
        if self.preds_are == "numbers":
            # torchmetrics refuses to set it in the usual way.
            vars(self)["plot_upper_bound"] = None
            self.add_state("totals", torch.zeros(self.num_groups, 2, dtype=torch.float64), dist_reduce_fx="sum")
        # Its counts ignore the label, so a MetricCollection must not share them with the gaps that need it.
        self.add_state("ignores_labels", torch.tensor(1), dist_reduce_fx="max")

    def update(self, preds: Tensor, *others: Tensor, groups: Any = None, target: Any = None) -> None:
        """Add rows as ``(preds, groups=...)`` or ``(preds, target, groups)``."""
        codes = self._groups_beside(preds, others, groups, target)
        if self.preds_are == "numbers":
            numbers, codes = (part.to(self.totals.device) for part in (self._scores(preds), codes))
            self.totals = self.totals + measures.group_sums(numbers.double(), codes, codes >= 0, self.num_groups)
        else:
            self._count(*self._decisions(preds), torch.zeros_like(codes), codes)

    def compute(self) -> Tensor:
        """Give the gap of all rows so far."""
        if self.preds_are == "numbers":
            sizes, totals = self.totals.unbind(1)
            return self._result((totals / sizes).max() - (totals / sizes).min(), sizes)
        counts = self._by_class()
        return self._result(measures.parity_gap(counts).max(), counts.sum((2, 3)))


class ImpactRatio(Discrimination):
    """The lowest group's rate of the favourable decision, divided by the highest group's. Four fifths is a usual bound.

    It is NaN while nobody has got that decision. The other arguments are those of `Discrimination`.

    Args:
        adverse: The positive decision is the bad outcome, so the ratio is of the rows that do not get it.

    Examples:
        >>> metric = ImpactRatio(preds_are="decisions", group_values=["f", "m"])
        >>> metric(preds=torch.tensor([1, 0, 1, 1]), groups=["f", "f", "m", "m"])
        tensor(0.5000)
    """

    higher_is_better: bool | None = True
    _takes_numbers = False

    def __init__(
        self, num_groups: int = 2, preds_are: PredsAre = "logits", *, adverse: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(num_groups, preds_are, **kwargs)
        check_flags(adverse=adverse)
        self.adverse = adverse

    def compute(self) -> Tensor:
        """Give the ratio of all rows so far."""
        decided = self._by_class().sum(2).double()
        rates = decided[..., 0 if self.adverse else 1] / decided.sum(2)
        ratios = (rates.amin(1) / rates.amax(1))[rates.amax(1) > 0]
        return self._result(ratios.min() if len(ratios) else torch.tensor(torch.nan), decided.sum(2))


class EqualOpportunityGap(_DecisionGap):
    """The largest minus the smallest of the groups' true positive rates.

    Examples:
        >>> metric = EqualOpportunityGap()
        >>> metric(preds=torch.tensor([2.0, 1, -1]), target=torch.tensor([1, 1, 1]), groups=torch.tensor([0, 1, 1]))
        tensor(0.5000)
    """

    def compute(self) -> Tensor:
        """Give the gap of all rows so far; NaN while a group has no positive row."""
        return self._recall_gap(self._by_class())


class EqualizedOddsGap(_DecisionGap):
    """The larger of the gaps between the groups in true and in false positive rates.

    With more classes it is the largest gap in any class's recall.

    Examples:
        >>> metric, groups = EqualizedOddsGap(preds_are="decisions"), torch.tensor([0, 0, 1, 1])
        >>> metric(preds=torch.tensor([1, 0, 1, 1]), target=torch.tensor([1, 0, 1, 0]), groups=groups)
        tensor(1.)
    """

    def compute(self) -> Tensor:
        """Give the gap of all rows so far; NaN while a group lacks either label."""
        if (of_more := self.class_counts.cpu()).any():
            return self._recall_gap(of_more)
        return self._result(measures.odds_gap(self.counts.cpu()), self.counts.sum(-1))
