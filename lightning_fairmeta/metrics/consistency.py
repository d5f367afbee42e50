"""Whether similar people get the same decision."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities.data import dim_zero_cat

from lightning_fairmeta.errors import InputError, check_aligned, check_counts
from lightning_fairmeta.functional.neighbours import consistency, consistency_of_classes, find_neighbours
from lightning_fairmeta.metrics.base import FairnessMetric, PredsAre, as_tensor


class Consistency(FairnessMetric):
    """Cons: ``1 - mean |decision - mean decision of the row's k nearest neighbours|``, the row itself excluded.

    Give the unprotected features, on comparable scales. The metric keeps every row until it is reset, and is
    NaN with k rows or fewer. With more classes, it is the share of neighbours that get the row's own decision.
    Numbers are compared in their own unit, so divide them by the labels' standard deviation.

    Examples:
        >>> metric = Consistency(k=1, preds_are="decisions")
        >>> metric(preds=torch.tensor([1, 0, 1, 1]), features=torch.tensor([[0.0], [1], [10], [11]]))
        tensor(0.5000)
    """

    higher_is_better: bool | None = True
    plot_upper_bound: float | None = 1.0
    decisions: list[Tensor]
    features: list[Tensor]

    def __init__(
        self, k: int = 5, preds_are: PredsAre = "logits", *, num_classes: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(preds_are, num_classes, **kwargs)
        check_counts(1, k=k)
        self.k = int(k)
        # Both are flat and of the metric's dtype, as is the stand-in that a process without rows sends.
        self.add_state("decisions", [], dist_reduce_fx="cat")
        self.add_state("features", [], dist_reduce_fx="cat")

    def update(self, preds: Tensor, *others: Tensor, features: Tensor | None = None, target: Any = None) -> None:
        """Add rows as ``(preds, features=...)`` or ``(preds, target, features)``. ``features`` is (rows, ...)."""
        given, _ = self._inputs("features", others, features, target)
        check_aligned(preds=preds, features=given)
        decisions = self._scores(preds) if self.preds_are == "numbers" else self._decisions(preds)[0]
        features = as_tensor(given)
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
        neighbours = find_neighbours(features, self.k)
        measure = consistency if self.preds_are == "numbers" else consistency_of_classes
        return measure(decisions.cpu(), neighbours).to(self.dtype).to(self.device)
