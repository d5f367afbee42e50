"""Whether similar people get the same decision."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities.data import dim_zero_cat

from lightning_fairmeta.errors import InputError, check_aligned, check_counts
from lightning_fairmeta.functional.neighbours import consistency, consistency_of_classes, find_neighbours
from lightning_fairmeta.metrics.base import FairnessMetric, PredsAre, as_array


class Consistency(FairnessMetric):
    """Cons: ``1 - mean |decision - mean decision of the row's k nearest neighbours|``, the row itself excluded.

    Give the unprotected features, on comparable scales. The metric keeps every row until it is reset, and is
    NaN with k rows or fewer. With more classes, it is the share of neighbours that get the row's own decision.
    Numbers are compared in their own unit, so divide them by the labels' standard deviation.

    Examples:
        >>> metric = Consistency(k=1)
        >>> metric(preds=torch.tensor([1, 0, 1, 1]), features=torch.tensor([[0.0], [1], [10], [11]]))
        tensor(0.5000)
    """

    higher_is_better: bool | None = True
    plot_upper_bound: float | None = 1.0
    decisions: list[Tensor]
    features: list[Tensor]

    def __init__(
        self, k: int = 5, preds_are: PredsAre | None = None, *, num_classes: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(preds_are, num_classes, **kwargs)
        check_counts(1, k=k)
        self.k = int(k)
        # Both are flat and of the metric's dtype, as is the stand-in that a process without rows sends.
        self.add_state("decisions", [], dist_reduce_fx="cat")
        self.add_state("features", [], dist_reduce_fx="cat")

    def update(self, preds: Tensor, target: Any = None, features: Any = None) -> None:
        """Add rows. ``features`` is (rows, ...). ``target`` is not used, and lets other metrics share the call."""
        self._require("features", features)
        check_aligned(preds=preds, features=features)
        decisions = self._decisions(self._scores(preds)).T
        if not isinstance(features, Tensor):
            features = torch.tensor(as_array(features).astype(float))
        if len(features) != len(decisions):
            raise InputError(f"features has {len(features)} rows, but preds has {len(decisions)}.")
        if not len(decisions):
            return
        if not features.isfinite().all():
            raise InputError("features holds NaN or infinity, which has no distance. Fill in missing values first.")
        if self.decisions:
            width = len(self.features[0]) * len(self.readings) // len(self.decisions[0])
            if width != features[0].numel():
                raise InputError(f"features has {features[0].numel()} values a row, but earlier batches had {width}.")
        self.decisions.append(torch.tensor(decisions.flatten(), dtype=self.dtype).to(self.device))
        self.features.append(features.detach().to(self.dtype, copy=True).reshape(-1).to(self.device))

    def compute(self) -> Tensor:
        """Return the consistency of all rows so far."""
        if not len(self.decisions):
            return self._as_result(torch.nan)
        decisions = dim_zero_cat(self.decisions).cpu().reshape(-1, len(self.readings))[:, self._reading()]
        features = dim_zero_cat(self.features).reshape(len(decisions), -1)
        measure = consistency if self.preds_are == "numbers" else consistency_of_classes
        return self._as_result(measure(decisions, find_neighbours(features, self.k)))
