"""Fairness measures as torchmetrics classes, for any project.

No result depends on how the rows were split into batches or among processes. A result that lacks one of the
``num_groups`` groups is NaN, never 0.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_fairmeta.errors import InputError, check_choice, check_counts, quoted
from lightning_fairmeta.functional import measures
from lightning_fairmeta.functional.label_types import BINARY
from lightning_fairmeta.functional.neighbours import consistency, find_neighbours

PredsAre = Literal["logits", "probabilities", "decisions"]
_THRESHOLDS = {"logits": 0.0, "probabilities": 0.5, "decisions": 0.5}


def _column(name: str, values: Tensor, rows: int | None = None) -> Tensor:
    values = torch.as_tensor(values).detach()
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

    def __init__(self, preds_are: PredsAre, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_choice("preds_are", preds_are, _THRESHOLDS)
        self.preds_are = preds_are
        # A MetricCollection merges metrics whose states agree after one batch. This keeps apart those that
        # read their input differently and agree by chance.
        self.add_state("reading", torch.tensor(list(_THRESHOLDS).index(preds_are)), dist_reduce_fx="max")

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
        return scores

    def _decisions(self, preds: Tensor) -> Tensor:
        return self._scores(preds) > _THRESHOLDS[self.preds_are]

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot the current result, or the given ones in order, and return matplotlib's figure and axes."""
        return self._plot(val, ax)


class _GroupMetric(_FairnessMetric):
    def __init__(self, num_groups: int = 2, preds_are: PredsAre = "logits", **kwargs: Any) -> None:
        super().__init__(preds_are, **kwargs)
        check_counts(2, num_groups=num_groups)
        self.num_groups = int(num_groups)
        self._add_sums()

    def _add_sums(self) -> None:
        self.add_state("counts", torch.zeros(self.num_groups, 2, 2, dtype=torch.long), dist_reduce_fx="sum")

    def _groups(self, groups: Tensor, rows: int) -> Tensor:
        return _codes("groups", groups, rows, self.num_groups, "Recode the groups or raise num_groups.")

    def _result(self, value: Tensor, sizes: Tensor) -> Tensor:
        return torch.where((sizes > 0).all(), value, torch.nan).to(self.dtype)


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

    def update(self, preds: Tensor, groups: Tensor) -> None:
        """Add rows: ``preds`` and the group codes, each (rows,) or (rows, 1)."""
        scores = self._scores(preds).double()
        codes = self._groups(groups, len(scores))
        self.sums += measures.group_sums(scores, codes, torch.ones_like(codes, dtype=torch.bool), self.num_groups)

    def compute(self) -> Tensor:
        """Give the DBC of all rows so far."""
        return self._result(measures.covariance(self.sums), self.sums[:, 0])


class _DecisionGap(_GroupMetric):
    plot_upper_bound: float | None = 1.0
    counts: Tensor

    def update(self, preds: Tensor, target: Tensor, groups: Tensor) -> None:
        """Add rows: ``preds``, the labels as 0 and 1, and the group codes, each (rows,) or (rows, 1)."""
        decisions = self._decisions(preds)
        labels = _codes("target", target, len(decisions), 2, "Give 1 for the favourable label, else 0.")
        codes = self._groups(groups, len(decisions))
        self.counts += BINARY.count_cells(decisions, labels, codes, torch.ones_like(decisions), self.num_groups)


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

    def update(self, preds: Tensor, groups: Tensor) -> None:  # type: ignore[override]
        """Add rows: ``preds`` and the group codes, each (rows,) or (rows, 1)."""
        super().update(preds, torch.zeros_like(torch.as_tensor(preds)), groups)

    def compute(self) -> Tensor:
        """Give the gap of all rows so far."""
        return self._result(measures.parity_gap(self.counts), self.counts.sum((1, 2)))


class EqualOpportunityGap(_DecisionGap):
    """The largest minus the smallest of the groups' true positive rates.

    Examples:
        >>> metric = EqualOpportunityGap()
        >>> metric(preds=torch.tensor([2.0, 1, -1]), target=torch.tensor([1, 1, 1]), groups=torch.tensor([0, 1, 1]))
        tensor(0.5000)
    """

    def compute(self) -> Tensor:
        """Give the gap of all rows so far; NaN while a group has no positive row."""
        return self._result(measures.opportunity_gap(self.counts), self.counts[:, 1].sum(-1))


class EqualizedOddsGap(_DecisionGap):
    """The larger of the gaps between the groups in true and in false positive rates.

    Examples:
        >>> metric, groups = EqualizedOddsGap(preds_are="decisions"), torch.tensor([0, 0, 1, 1])
        >>> metric(preds=torch.tensor([1, 0, 1, 1]), target=torch.tensor([1, 0, 1, 0]), groups=groups)
        tensor(1.)
    """

    def compute(self) -> Tensor:
        """Give the gap of all rows so far; NaN while a group lacks either label."""
        return self._result(measures.odds_gap(self.counts), self.counts.sum(-1))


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

    def update(self, preds: Tensor, features: Tensor) -> None:
        """Add rows: ``preds`` of (rows,) or (rows, 1), and ``features`` of (rows, ...)."""
        decisions = self._decisions(preds)
        features = torch.as_tensor(features).detach()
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
        return consistency(decisions, find_neighbours(features, self.k)).to(self.device, self.dtype)
