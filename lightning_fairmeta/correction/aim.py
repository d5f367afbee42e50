"""What the user asks of a correction: the bound, the operating point, and the loss that follows from them."""

from dataclasses import dataclass, fields, replace
from functools import reduce
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightning_fairmeta.core import gaps
from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.capacities import check_capacity
from lightning_fairmeta.core.sums import CRITERIA, PARITY
from lightning_fairmeta.errors import InputError, check_amounts, check_choice, check_flags, warn
from lightning_fairmeta.labels import BINARY, LabelType

MissCost = float | Literal["balanced"]
PRICE_OF_ACCURACY = 0.25
"""The bound wins, but not at any price: a point beyond it is worth four points of accuracy."""
# Any excess counts this much more. Otherwise a task with endless rows would often miss its bound by a hair.
_PRICE_OF_ANY_EXCESS = 0.005
# An aim may accept any gap, but a bound that is judged must be below 1.
_WIDEST_BOUND = 0.999


@dataclass(frozen=True)
class Aim:
    """The bound to keep, and the operating point. `TaskCorrection` explains each.

    The methods take ``rates`` of positive decisions, as (..., sets of labels, groups).
    """

    criterion: str = PARITY
    max_gap: float = 0.02
    min_ratio: float | None = None
    adverse: bool = False
    capacity: float | None = None
    miss_cost: MissCost = 1.0
    label_type: LabelType = BINARY

    @classmethod
    def checked(
        cls,
        criterion: str,
        max_gap: float,
        min_ratio: float | None,
        adverse: bool,
        capacity: float | None,
        miss_cost: MissCost,
    ) -> "Aim":
        """Return the aim of a user's arguments in plain types, and refuse arguments that make no sense."""
        check_choice("criterion", criterion, CRITERIA)
        check_flags(adverse=adverse)
        check_amounts(max_gap=max_gap, min_ratio=min_ratio or 0)
        if max_gap > 1:
            raise InputError(
                f"max_gap={max_gap} is a difference of rates, from 0 to 1, or of standard deviations, up to 1. "
                "For 5 points give 0.05."
            )
        if min_ratio is not None:
            if not 0 < min_ratio <= 1:
                raise InputError(f"min_ratio={min_ratio} must be above 0 and at most 1. For four fifths give 0.8.")
            if criterion != PARITY:
                raise InputError(
                    f"min_ratio bounds the ratio of selection rates, which {criterion} does not compare. "
                    "Leave out one of the two."
                )
            min_ratio = float(min_ratio)
        if isinstance(miss_cost, str):
            check_choice("miss_cost", miss_cost, ["balanced"])
        else:
            check_amounts(miss_cost=miss_cost)
            if miss_cost == 0:
                raise InputError("miss_cost=0 would select nobody. Give a missed positive's cost in false alarms.")
            miss_cost = float(miss_cost)
        if capacity is not None:
            check_capacity(capacity)
            if miss_cost != 1:
                warn(f"capacity={capacity} fixes how many rows are selected, so miss_cost={miss_cost!r} has no effect.")
            capacity = float(capacity)
            miss_cost = 1.0
        return cls(str(criterion), float(max_gap), min_ratio, bool(adverse), capacity, miss_cost)

    def for_label(self, label_type: LabelType) -> "Aim":
        """Return this aim for a type of label, and refuse settings that have no meaning for that type."""
        label_type.check_criterion(self.criterion)
        for name in ("min_ratio", "adverse", "capacity", "miss_cost"):
            if getattr(self, name) != getattr(Aim, name):
                label_type.require_favourable(f"{name}=")
        return replace(self, label_type=label_type)

    def with_capacity(self, capacity: float) -> "Aim":
        """Return this aim for a task with a capacity of its own, which takes the place of any costs."""
        return replace(self, capacity=capacity, miss_cost=1.0)

    def without_bound(self) -> "Aim":
        """Return the aim that has the same operating point, and accepts any gap."""
        return replace(self, max_gap=self.label_type.widest_gap, min_ratio=None)

    def to_plain(self) -> dict[str, Any]:
        """Return the user's settings. The type of label is stored with the schema."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name != "label_type"}

    @property
    def needs_labels(self) -> bool:
        return self.criterion != PARITY

    @property
    def rows_of_a_task(self) -> int:
        """The most rows of one task to learn from. A gap within one label rests on few of them, and so needs more."""
        return 4000 if self.needs_labels else 1000

    @property
    def bound(self) -> str:
        """The argument that sets the bound, as the user would write it."""
        return f"max_gap={self.max_gap}" if self.min_ratio is None else f"min_ratio={self.min_ratio}"

    def bounds(self) -> Bounds:
        """Return what decisions that keep this aim are judged against."""
        max_gap = min(self.max_gap, _WIDEST_BOUND) if self.min_ratio is None else None
        unit = self.label_type.gap_unit
        return Bounds(max_gap, self.min_ratio, adverse=self.adverse, criterion=self.criterion, gap_unit=unit)

    def __str__(self) -> str:
        if self.min_ratio is None:
            return f"the gap is at most {self.max_gap:g}{self.label_type.gap_unit}"
        if self.adverse:
            return f"the ratios of negative and of positive decisions are both at least {self.min_ratio:g}"
        return f"the impact ratio is at least {self.min_ratio:g}"

    # Figures that are reported. Drawn rates may lie outside 0 to 1, so these are clipped.

    def gap(self, rates: Tensor) -> np.ndarray:
        """Return the gap between the groups."""
        return np.minimum(gaps.gap(rates.numpy()), self.label_type.widest_gap)

    def impact_ratio(self, rates: Tensor) -> np.ndarray:
        """Return the ratio of the groups' rates of the favourable decision."""
        return _ratio(1 - rates if self.adverse else rates)

    def bounded_ratio(self, rates: Tensor) -> np.ndarray:
        """Return the lowest of the ratios that ``min_ratio`` bounds."""
        return _ratio(self._bounded_rates(rates))

    def _bounded_rates(self, rates: Tensor) -> Tensor:
        # Where 1% and 8% get an adverse decision, the ratio of the favourable one is 0.93 and hides the difference.
        return torch.cat([rates, 1 - rates], dim=-2) if self.adverse else rates

    # The objective of the search, which spends most of its time here, and so works in place

    def excess(self, rates: Tensor) -> Tensor:
        """Return how far the rates lie beyond the bound, as a difference of rates. It is 0 within the bound."""
        if self.min_ratio is not None:
            bounded = self._bounded_rates(rates)
            shortfalls = self.min_ratio * bounded.amax(-1) - bounded.amin(-1)
            return reduce(torch.maximum, shortfalls.unbind(-1)).clamp_(min=0)
        ranges = (rates[..., 0] - rates[..., 1]).abs_() if rates.shape[-1] == 2 else rates.amax(-1) - rates.amin(-1)
        widest = reduce(torch.maximum, ranges.unbind(-1)).clamp_(max=self.label_type.widest_gap)
        return widest.sub_(self.max_gap).clamp_(min=0)

    def loss(self, rates: Tensor) -> Tensor:
        """Return the penalty on the excess, which is weighed against `PRICE_OF_ACCURACY` times the accuracy lost."""
        excess = self.excess(rates)
        mild_excess = self.label_type.mild_gap - self.max_gap
        if mild_excess > 0:
            # Up to the mild gap, a point of the gap is worth only one of accuracy.
            excess = excess.lerp(excess.sub(mild_excess).clamp_(min=0), 1 - PRICE_OF_ACCURACY)
        return excess.add_(excess.sign(), alpha=_PRICE_OF_ANY_EXCESS)


def _ratio(rates: Tensor) -> np.ndarray:
    """Return `gaps.impact_ratio`, and 0 where nobody gets the decision."""
    return np.nan_to_num(gaps.impact_ratio(rates.numpy().clip(0, 1)))
