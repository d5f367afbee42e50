"""A label that is a number."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_fairmeta.errors import InputError, as_amount, quoted
from lightning_fairmeta.functional import measures
from lightning_fairmeta.functional.label_types.base import LabelType, Link, Scored, SquaredGaps


@dataclass(frozen=True)
class NumberLabel(LabelType):
    """Numbers, which the network predicts under the squared error. The gap is that of the groups' mean predictions."""

    unit: float = 1.0
    name, link, num_classes, chance = "continuous", Link.IDENTITY, 1, 0.0
    widest_gap, gap_unit, cost = math.inf, " standard deviations", "squared error, as a share of the label's variance"
    constraint_scores, measures, cost_heading = ("logit",), ("rmse", "correlation"), "error added"
    other_gaps, worse = ("distribution_gap",), "higher RMSE"
    # Predictions that vary this little explain at most 1% of the labels' variance.
    _NEARLY_CONSTANT = 0.1

    def check_targets(self, targets: Tensor, name: str) -> None:
        if len(wrong := targets[~targets.isfinite()]):
            raise InputError(f"{name} holds {quoted(wrong[:1])}. Give finite numbers, and mask rows without one.")

    def clamped(self, targets: Tensor) -> Tensor:
        return targets

    def classes_of(self, targets: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(targets), -1, 0)

    def _wanted_output(self) -> str:
        return "one number a row, of shape (rows,) or (rows, 1): end it with Linear(..., 1)."

    def _row_losses(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        return (logits - targets.to(logits.dtype)).square()

    def can_learn_from(self, targets: Tensor, mask: Tensor) -> Tensor:
        return mask.any(-1)

    def decide(self, logits: Tensor) -> Tensor:
        return logits

    def measure(self, scored: Scored) -> dict[str, Tensor]:
        logits, targets, groups, mask, count = scored
        usual, rows = super().measure(scored), mask.sum(-1)
        ours, theirs = (_centred(values.double(), mask) for values in (logits, targets))
        spread, label_spread = (self.variety_of(values, mask) for values in (logits, targets))
        constant = spread <= 1e-6 * label_spread
        correlation = torch.where(constant, 0, (ours * theirs).sum(-1) / (rows * spread * label_spread))
        return usual | {
            "rmse": torch.where(rows > 0, self.unit * usual["loss"].sqrt(), torch.nan),
            "correlation": torch.where(label_spread > 0, correlation, torch.nan),
            "disc": self.moments(logits, groups, mask, count).gap(),
            "distribution_gap": measures.distribution_gap(logits, groups, mask, count),
            "constant": constant.double(),
            "prediction_spread": spread,
            "label_spread": label_spread,
        }

    def squared_gaps(self, scored: Scored, criterion: str) -> SquaredGaps:
        sizes, means, variances = (part[..., 0, :] for part in self.moments(scored.logits, *scored[2:]))
        # The floor keeps the limit of a constant prediction defined.
        noise = (variances / (sizes - 1)).clamp(min=1e-18)
        return SquaredGaps(sizes, [measures.denoised_square(sizes, means, noise)], measures.noisiest_pair(sizes, noise))

    def variety_of(self, values: Tensor, mask: Tensor) -> Tensor:
        return _centred(values.double(), mask).square().sum(-1).div(mask.sum(-1)).sqrt()

    def describe_variety(self, decisions: float, labels: float | None = None) -> str:
        theirs = "" if labels is None else f", and the labels one of {as_amount(self.unit * labels)}"
        return f"its predictions have a standard deviation of {as_amount(self.unit * decisions)}{theirs}"

    def merit(self, figures: Any) -> Any:
        return -figures["rmse"]

    def beats(self, ours: float, theirs: float) -> bool:
        return ours < theirs

    def could_match(self, others: Any, best: Any) -> Any:
        return ~(others["rmse_low"] > best["rmse_high"])


def _centred(values: Tensor, mask: Tensor) -> Tensor:
    return (values - values.where(mask, torch.nan).nanmean(-1, keepdim=True)).where(mask, 0)


NUMBER = NumberLabel()
