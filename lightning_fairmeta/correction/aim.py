"""What the user asks of a correction."""

from dataclasses import asdict, dataclass, replace
from functools import reduce
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from lightning_fairmeta.core.sums import Criterion
from lightning_fairmeta.errors import InputError, check_amounts, check_choice, check_flags, warn
from lightning_fairmeta.labels import BINARY, LabelType

MissCost = float | Literal["balanced"]
PRICE_OF_ACCURACY = 0.25
"""The bound wins, but not at any price: a point beyond it is worth four points of accuracy."""
# Any miss counts this much more. Otherwise a task with endless rows would still miss its bound by a hair quite often.
_PRICE_OF_A_MISS = 0.005


@dataclass(frozen=True)
class Aim:
    """The bound to keep, and the operating point. `TaskCorrection` explains each."""

    criterion: str = "demographic_parity"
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
        """Refuse what a user may have given by mistake, and give the rest in plain types."""
        check_choice("criterion", criterion, get_args(Criterion))
        check_flags(adverse=adverse)
        check_amounts(max_gap=max_gap, min_ratio=min_ratio or 0, capacity=capacity or 0)
        if max_gap > 1:
            raise InputError(
                f"max_gap={max_gap} is a difference of rates, from 0 to 1, or of standard deviations, up to 1. "
                "For 5 points give 0.05."
            )
        if min_ratio is not None and not 0 < min_ratio <= 1:
            raise InputError(f"min_ratio={min_ratio} must be above 0 and at most 1. For four fifths give 0.8.")
        if min_ratio is not None and criterion != "demographic_parity":
            raise InputError(
                f"min_ratio bounds the ratio of selection rates, which {criterion} does not compare. "
                "Leave out one of the two."
            )
        if capacity is not None and not 0 < capacity < 1:
            raise InputError(f"capacity={capacity} must be a share of a task's rows, between 0 and 1, such as 0.15.")
        if isinstance(miss_cost, str):
            check_choice("miss_cost", miss_cost, ["balanced"])
        else:
            check_amounts(miss_cost=miss_cost)
            if not (miss_cost := float(miss_cost)):
                raise InputError("miss_cost=0 would select nobody. Give a missed positive's cost in false alarms.")
        if capacity is not None and miss_cost != 1:
            warn(f"capacity={capacity} fixes how many rows are selected, so miss_cost={miss_cost!r} has no effect.")
            miss_cost = 1.0
        ratio, share = (None if value is None else float(value) for value in (min_ratio, capacity))
        return cls(str(criterion), float(max_gap), ratio, bool(adverse), share, miss_cost)

    def for_label(self, label_type: LabelType) -> "Aim":
        """Give this aim for a type of label, and refuse what has no meaning for that."""
        label_type.check_criterion(self.criterion)
        for name in ("min_ratio", "adverse", "capacity", "miss_cost"):
            if getattr(self, name) != getattr(Aim, name):
                label_type.require_favourable(f"{name}=")
        return replace(self, label_type=label_type)

    def to_plain(self) -> dict[str, Any]:
        """Give the user's settings. The type of label is stored with the schema."""
        return {name: value for name, value in asdict(self).items() if name != "label_type"}

    @property
    def needs_labels(self) -> bool:
        return self.criterion != "demographic_parity"

    @property
    def rows_of_a_task(self) -> int:
        """How many to learn from. A gap within one label rests on few of a task's rows, and so needs more."""
        return 4000 if self.needs_labels else 1000

    @property
    def bound(self) -> str:
        """The argument that sets the bound, as the user would write it."""
        return f"max_gap={self.max_gap}" if self.min_ratio is None else f"min_ratio={self.min_ratio}"

    def __str__(self) -> str:
        if self.min_ratio is None:
            return f"the gap is at most {self.max_gap:g}{self.label_type.gap_unit}"
        return f"the impact ratio is at least {self.min_ratio:g}"

    # ``rates`` are of positive decisions, as (..., sets of labels, groups).

    def gap(self, rates: Tensor) -> Tensor:
        # The search spends most of its time here, and usually on two groups and one set of labels.
        gaps = (rates[..., 0] - rates[..., 1]).abs_() if rates.shape[-1] == 2 else rates.amax(-1) - rates.amin(-1)
        return reduce(torch.maximum, gaps.unbind(-1)).clamp_(max=self.label_type.widest_gap)

    def _favoured(self, rates: Tensor) -> Tensor:
        return 1 - rates[..., 0, :] if self.adverse else rates[..., 0, :]

    def impact_ratio(self, rates: Tensor) -> Tensor:
        favoured = self._favoured(rates).clamp(0, 1)
        return (favoured.amin(-1) / favoured.amax(-1)).nan_to_num()

    def excess(self, rates: Tensor) -> Tensor:
        """Give how far the rates are beyond the bound, as a difference of rates."""
        if self.min_ratio is None:
            return self.gap(rates).sub_(self.max_gap).clamp_(min=0)
        favoured = self._favoured(rates)
        return (self.min_ratio * favoured.amax(-1) - favoured.amin(-1)).clamp(min=0)

    def loss(self, rates: Tensor) -> Tensor:
        """Give what the correction weighs against `PRICE_OF_ACCURACY` times the accuracy that it loses."""
        excess = self.excess(rates)
        if (mild := self.label_type.mild_gap - self.max_gap) > 0:
            # Up to there, a point of the gap is worth one of accuracy.
            excess = excess.lerp(excess.sub(mild).clamp_(min=0), 1 - PRICE_OF_ACCURACY)
        return excess.add_(excess.sign(), alpha=_PRICE_OF_A_MISS)
