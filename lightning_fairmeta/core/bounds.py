"""The bounds on the gap and the impact ratio, against which decisions are judged."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lightning_fairmeta.core.sums import CRITERIA, PARITY
from lightning_fairmeta.errors import InputError, check_amounts, check_choice, check_flags, in_words

FOUR_FIFTHS = 0.8
MinRatio = float | Literal["auto"] | None


@dataclass(frozen=True)
class Bounds:
    """The largest gap and the smallest impact ratio that are accepted. None turns one off.

    Attributes:
        adverse: The positive decision is the bad outcome, so ``min_ratio`` bounds the ratio of both decisions.
        criterion: Which gap ``max_gap`` bounds. The ratio is always of all rows.
    """

    max_gap: float | None
    min_ratio: float | None
    confidence: float = 0.95
    adverse: bool = False
    criterion: str = PARITY
    gap_unit: str = ""

    def __post_init__(self) -> None:
        check_amounts(max_gap=self.max_gap or 0, min_ratio=self.min_ratio or 0, confidence=self.confidence)
        check_flags(adverse=self.adverse)
        check_choice("criterion", self.criterion, CRITERIA)
        if (self.max_gap or 0) >= 1 or not 0 < self.confidence < 1:
            raise InputError(
                f"max_gap={self.max_gap} and confidence={self.confidence} must be shares below 1, such as 0.1 and 0.95."
            )
        if self.min_ratio is not None and not 0 < self.min_ratio <= 1:
            raise InputError(f"min_ratio={self.min_ratio} must be above 0 and at most 1. For four fifths give 0.8.")
        if self.max_gap is None and self.min_ratio is None:
            raise InputError("With neither max_gap nor min_ratio there is nothing to judge. Give one of them.")
        if self.confidence < 0.5:
            raise InputError(
                f"With confidence={self.confidence}, luck could give 'met'. Did you mean {1 - self.confidence:g}?"
            )

    def excess(self, gap: Any, ratio: Any) -> Any:
        """Return the larger violation of the two bounds by a gap and a ratio. It is at most 0 where both hold."""
        gap_excess = np.nan if self.max_gap is None else gap - self.max_gap
        ratio_excess = np.nan if self.min_ratio is None else self.min_ratio - ratio
        # A figure that is on its bound but for rounding is not beyond it.
        return np.round(np.fmax(gap_excess, ratio_excess), 12)

    def __str__(self) -> str:
        parts = []
        if self.max_gap is not None:
            article = "a" if self.criterion == PARITY else "an"
            parts.append(f"{article} {in_words(self.criterion)} gap of at most {self.max_gap:g}{self.gap_unit}")
        if self.min_ratio is not None:
            both = " for both decisions" if self.adverse else ""
            parts.append(f"an impact ratio of at least {self.min_ratio:g}{both}")
        return " and ".join(parts)
