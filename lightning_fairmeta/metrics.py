"""Fairness measures as torchmetrics classes, for any project.

No result depends on how the rows were split into batches or among processes. A result that lacks one of the
``num_groups`` groups is NaN, never 0.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_fairmeta.errors import InputError, check_aligned, check_choice, check_counts, quoted, warn
from lightning_fairmeta.functional import measures
from lightning_fairmeta.functional.label_types import BINARY
from lightning_fairmeta.functional.neighbours import consistency, find_neighbours

PredsAre = Literal["logits", "probabilities", "decisions"]
_THRESHOLDS = {"logits": 0.0, "probabilities": 0.5, "decisions": 0.5}
_ROWS_BEYOND_CHANCE = 20


def _tensor(values: Any) -> Tensor:
    # torch would look a pandas row up by its label.
    return torch.as_tensor(values.to_numpy(copy=True) if hasattr(values, "to_numpy") else values).detach()


def _column(name: str, values: Tensor, rows: int | None = None) -> Tensor:
    values = _tensor(values)
    if values.ndim > 2 or (values.ndim == 2 and values.shape[1] != 1):
        raise InputError(f"{name} has shape {tuple(values.shape)}. Give one value a row: (rows,) or (rows, 1).")
    if rows is not None and values.numel() != rows:
        raise InputError(f"{name} has {values.numel()} rows, but preds has {rows}. Give the same rows to both.")
    return values.reshape(-1)


def _codes(name: str, values: Tensor, rows: int, count: int, advice: str) -> Tensor:
    values = _column(name, values, rows)
    codes = values.long()
    if len(wrong := values[(codes != values) | (codes < 0) | (codes >= count)]):
        raise InputError(f"{name} holds {quoted(wrong.unique())}, outside the codes 0 to {count - 1}. {advice}")
    return codes


class _FairnessMetric(Metric):
    is_differentiable: bool | None = False
    higher_is_better: bool | None = False
    full_state_update: bool | None = False
    plot_lower_bound: float | None = 0.0
    _warned: frozenset[str] = frozenset()
    _ranges_seen: frozenset[str] = frozenset()

    def __init__(self, preds_are: PredsAre, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_choice("preds_are", preds_are, _THRESHOLDS)
        self.preds_are = preds_are
        # A MetricCollection merges metrics whose states agree after one batch. This keeps apart those that
        # read their input differently and agree by chance.
        self.add_state("reading", torch.tensor(list(_THRESHOLDS).index(preds_are)), dist_reduce_fx="max")
        # Under true half precision, Lightning builds a module with that as the default dtype.
        self.set_dtype(torch.promote_types(self.dtype, torch.float32))

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Follow the module to a device, but not to a lower precision, in which sums stop growing."""

        def keeping_precision(tensor: Tensor) -> Tensor:
            try:
                moved = fn(tensor)
                return tensor.to(moved.device) if moved.element_size() < tensor.element_size() else moved
            except TypeError:
                # The device has no float64.
                return tensor.cpu()

        return super()._apply(keeping_precision, *args, **kwargs)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned |= {message}
            warn(message)

    def _inputs(self, name: str, others: tuple[Any, ...], given: Any, target: Any) -> tuple[Any, Any]:
        """Find the input called ``name`` and the optional target, each given by position or by name."""
        if len(others) + (given is not None) + (target is not None) > 2 or (given is None and not others):
            raise TypeError(f"{type(self).__name__} takes (preds, {name}=...), with or without a target between them.")
        if given is None and target is None and len(others) == 1:
            self._warn_once(
                f"{type(self).__name__} takes its second positional argument as the {name}. In a MetricCollection that "
                f"is usually the target, which gives a wrong result. Pass {name}= by its name."
            )
        found = [*others, given] if given is not None else list(others)
        return found[-1], found[0] if len(found) == 2 else target

    def _scores(self, preds: Tensor) -> Tensor:
        scores = _column("preds", preds)
        if self.preds_are == "decisions":
            allowed = (scores == 0) | (scores == 1)
        else:
            allowed = (scores >= 0) & (scores <= 1) if self.preds_are == "probabilities" else ~scores.isnan()
        if not allowed.all():
            raise InputError(
                f"preds holds {quoted(scores[~allowed][:3])}, which cannot be {self.preds_are}. "
                "Check the model's output, or set preds_are to what it gives."
            )
        if self.preds_are == "logits" and "outside" not in self._ranges_seen:
            ranges = {
                "outside": (scores < 0) | (scores > 1),
                "low": (scores > 0) & (scores <= 0.5),
                "high": scores > 0.5,
            }
            self._ranges_seen |= {name for name, inside in ranges.items() if inside.any()}
            if self._ranges_seen == {"low", "high"}:
                self._warn_once(
                    "The logits look like probabilities: all lie from 0 to 1, so every row counts as selected and no "
                    "gap can show. If they are probabilities, give the metric preds_are='probabilities'."
                )
        return scores

    def _decisions(self, preds: Tensor) -> Tensor:
        return self._scores(preds) > _THRESHOLDS[self.preds_are]

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot the current result, or the given ones in order, and return matplotlib's figure and axes."""
        return self._plot(val, ax)


class _GroupMetric(_FairnessMetric):
    _pairs_seen: frozenset[tuple[int, float]] = frozenset()
    _rows_paired = 0

    def __init__(self, num_groups: int = 2, preds_are: PredsAre = "logits", **kwargs: Any) -> None:
        super().__init__(preds_are, **kwargs)
        check_counts(2, num_groups=num_groups)
        self.num_groups = int(num_groups)
        self._add_sums()

    def _add_sums(self) -> None:
        self.add_state("counts", torch.zeros(self.num_groups, 2, 2, dtype=torch.long), dist_reduce_fx="sum")

    def _groups(self, groups: Tensor, rows: int) -> Tensor:
        return _codes("groups", groups, rows, self.num_groups, "Recode the groups or raise num_groups.")

    def _groups_beside(self, preds: Any, others: tuple[Any, ...], groups: Any, target: Any) -> Tensor:
        """Find the groups of a metric that needs no target, but takes one so that it can share a call."""
        groups, target = self._inputs("groups", others, groups, target)
        check_aligned(preds=preds, groups=groups)
        codes = self._groups(groups, len(_column("preds", preds)))
        if target is not None:
            self._watch_for_labels(codes, _tensor(target).flatten())
        return codes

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

    def _add_sums(self) -> None:
        self.add_state("sums", torch.zeros(self.num_groups, 2, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, preds: Tensor, *others: Tensor, groups: Tensor | None = None, target: Any = None) -> None:
        """Add rows as ``(preds, groups=...)`` or ``(preds, target, groups)``, each (rows,) or (rows, 1)."""
        given = self._scores(preds), self._groups_beside(preds, others, groups, target)
        scores, codes = (part.to(self.sums.device) for part in given)
        added = measures.group_sums(scores.double(), codes, torch.ones_like(codes, dtype=torch.bool), self.num_groups)
        self.sums = self.sums + added

    def compute(self) -> Tensor:
        """Give the DBC of all rows so far."""
        return self._result(measures.covariance(self.sums), self.sums[:, 0])


class _DecisionGap(_GroupMetric):
    plot_upper_bound: float | None = 1.0
    counts: Tensor

    def update(self, preds: Tensor, target: Tensor, groups: Tensor) -> None:
        """Add rows: ``preds``, the labels as 0 and 1, and the group codes, each (rows,) or (rows, 1)."""
        check_aligned(preds=preds, target=target, groups=groups)
        decisions = self._decisions(preds)
        labels = _codes("target", target, len(decisions), 2, "Give 1 for the favourable label, else 0.")
        codes = self._groups(groups, len(decisions))
        self._watch_for_labels(codes, labels)
        self._count(decisions, labels, codes)

    def _count(self, decisions: Tensor, labels: Tensor, codes: Tensor) -> None:
        decisions, labels, codes = (part.to(self.counts.device) for part in (decisions, labels, codes))
        # Not in place: a state that was reset during trainer.validate is an inference tensor.
        self.counts = self.counts + BINARY.count_cells(
            decisions, labels, codes, torch.ones_like(decisions), self.num_groups
        )

    def _result(self, value: Tensor, sizes: Tensor) -> Tensor:
        if self.counts.sum() >= _ROWS_BEYOND_CHANCE and measures.is_constant(self.counts):
            self._warn_once(
                f"Every row got the same decision, so {type(self).__name__} shows no gap. If the model is not "
                f"constant, check that preds holds {self.preds_are}, or set preds_are."
            )
        return super()._result(value, sizes)


class Discrimination(_DecisionGap):
    """Disc, the demographic parity gap: the largest minus the smallest group rate of positive decisions.

    Examples:
        >>> metric = Discrimination(preds_are="decisions")
        >>> metric(preds=torch.tensor([1, 1, 1, 0]), groups=torch.tensor([0, 0, 1, 1]))
        tensor(0.5000)
    """

    def _add_sums(self) -> None:
        super()._add_sums()
        # Its counts ignore the label, so a MetricCollection must not share them with the gaps that need it.
        self.add_state("ignores_labels", torch.tensor(1), dist_reduce_fx="max")

    def update(self, preds: Tensor, *others: Tensor, groups: Tensor | None = None, target: Any = None) -> None:
        """Add rows as ``(preds, groups=...)`` or ``(preds, target, groups)``, each (rows,) or (rows, 1)."""
        codes = self._groups_beside(preds, others, groups, target)
        self._count(self._decisions(preds), torch.zeros_like(codes), codes)

    def compute(self) -> Tensor:
        """Give the gap of all rows so far."""
        return self._result(measures.parity_gap(self.counts.cpu()), self.counts.sum((1, 2)))


class EqualOpportunityGap(_DecisionGap):
    """The largest minus the smallest of the groups' true positive rates.

    Examples:
        >>> metric = EqualOpportunityGap()
        >>> metric(preds=torch.tensor([2.0, 1, -1]), target=torch.tensor([1, 1, 1]), groups=torch.tensor([0, 1, 1]))
        tensor(0.5000)
    """

    def compute(self) -> Tensor:
        """Give the gap of all rows so far; NaN while a group has no positive row."""
        return self._result(measures.opportunity_gap(self.counts.cpu()), self.counts[:, 1].sum(-1))


class EqualizedOddsGap(_DecisionGap):
    """The larger of the gaps between the groups in true and in false positive rates.

    Examples:
        >>> metric, groups = EqualizedOddsGap(preds_are="decisions"), torch.tensor([0, 0, 1, 1])
        >>> metric(preds=torch.tensor([1, 0, 1, 1]), target=torch.tensor([1, 0, 1, 0]), groups=groups)
        tensor(1.)
    """

    def compute(self) -> Tensor:
        """Give the gap of all rows so far; NaN while a group lacks either label."""
        return self._result(measures.odds_gap(self.counts.cpu()), self.counts.sum(-1))


class Consistency(_FairnessMetric):
    """Cons: ``1 - mean |decision - mean decision of the row's k nearest neighbours|``, the row itself excluded.

    Give the unprotected features, on comparable scales. The metric keeps every row until it is reset, and is
    NaN with k rows or fewer.

    Examples:
        >>> metric = Consistency(k=1, preds_are="decisions")
        >>> metric(preds=torch.tensor([1, 0, 1, 1]), features=torch.tensor([[0.0], [1], [10], [11]]))
        tensor(0.5000)
    """

    higher_is_better: bool | None = True
    plot_upper_bound: float | None = 1.0
    decisions: list[Tensor]
    features: list[Tensor]

    def __init__(self, k: int = 5, preds_are: PredsAre = "logits", **kwargs: Any) -> None:
        super().__init__(preds_are, **kwargs)
        check_counts(1, k=k)
        self.k = int(k)
        # Both are flat and of the metric's dtype, as is the stand-in that a process without rows sends.
        self.add_state("decisions", [], dist_reduce_fx="cat")
        self.add_state("features", [], dist_reduce_fx="cat")

    def update(self, preds: Tensor, *others: Tensor, features: Tensor | None = None, target: Any = None) -> None:
        """Add rows as ``(preds, features=...)`` or ``(preds, target, features)``. ``features`` is (rows, ...)."""
        given, _ = self._inputs("features", others, features, target)
        check_aligned(preds=preds, features=given)
        decisions, features = self._decisions(preds), _tensor(given)
        if len(features) != len(decisions):
            raise InputError(f"features has {len(features)} rows, but preds has {len(decisions)}.")
        if not len(decisions):
            return
        if not features.isfinite().all():
            raise InputError("features holds NaN or infinity, which has no distance. Fill in missing values first.")
        if self.decisions and (width := len(self.features[0]) // len(self.decisions[0])) != features[0].numel():
            raise InputError(f"features has {features[0].numel()} values a row, but earlier batches had {width}.")
        self.decisions.append(decisions.to(self.dtype))
        self.features.append(features.to(self.dtype, copy=True).reshape(-1))

    def compute(self) -> Tensor:
        """Give the consistency of all rows so far."""
        if not len(self.decisions):
            return torch.tensor(torch.nan, dtype=self.dtype, device=self.device)
        decisions = dim_zero_cat(self.decisions)
        features = dim_zero_cat(self.features).reshape(len(decisions), -1)
        return consistency(decisions, find_neighbours(features, self.k)).to(self.dtype).to(self.device)
