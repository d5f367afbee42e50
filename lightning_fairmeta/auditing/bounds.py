"""What decisions are judged against, and the verdict."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lightning_fairmeta.errors import InputError, check_amounts, check_flags, warn

Verdict = Literal["met", "not met", "not enough evidence"]
UNDECIDED: Verdict = "not enough evidence"
WORST_FIRST = ("not met", UNDECIDED, "met")
ROWS_TO_JUDGE = 30
"""With fewer, the limits of a group's rate can lie 40 points apart."""


class _Default(float):
    """A number that the user did not choose."""


USUAL_RATIO: float = _Default(0.8)
"""An audit's default, which holds only where some decision is favourable."""


@dataclass(frozen=True)
class Bounds:
    """The largest gap and the smallest impact ratio that are accepted. None turns one off."""

    max_gap: float | None
    min_ratio: float | None
    confidence: float
    adverse: bool
    gap_unit: str = ""

    def __post_init__(self) -> None:
        check_amounts(max_gap=self.max_gap or 0, min_ratio=self.min_ratio or 0, confidence=self.confidence)
        check_flags(adverse=self.adverse)
        if (self.max_gap or 0) >= 1 or not 0 < self.confidence < 1:
            raise InputError(
                f"max_gap={self.max_gap} and confidence={self.confidence} must be shares below 1, such as 0.1 and 0.95."
            )
        if self.min_ratio is not None and not 0 < self.min_ratio <= 1:
            raise InputError(f"min_ratio={self.min_ratio} must be above 0 and at most 1. For four fifths give 0.8.")
        if self.max_gap is None and self.min_ratio is None:
            raise InputError("With neither max_gap nor min_ratio there is nothing to judge. Give one of them.")
        if self.confidence < 0.5:
            warn(f"With confidence={self.confidence}, a verdict says little. Did you mean {1 - self.confidence:g}?")

    def excess(self, gap: Any, ratio: Any) -> Any:
        """Give how far some figures lie beyond the bound that they miss most. It is at most 0 within all."""
        beyond = [] if self.max_gap is None else [gap - self.max_gap]
        return np.fmax.reduce(beyond + ([] if self.min_ratio is None else [self.min_ratio - ratio]))

    def verdict(self, gaps: tuple[Any, Any], ratios: tuple[Any, Any]) -> np.ndarray:
        """Judge the limits of gaps and ratios. Every bound must be met, and one that fails is enough."""
        least, most = self.excess(gaps[0], ratios[1]), self.excess(gaps[1], ratios[0])
        return np.select([most <= 0, least > 0], ["met", "not met"], UNDECIDED)

    def __str__(self) -> str:
        gap = [] if self.max_gap is None else [f"a gap of at most {self.max_gap:g}{self.gap_unit}"]
        of = " of negative decisions" * self.adverse
        return " and ".join(
            gap + ([] if self.min_ratio is None else [f"an impact ratio{of} of at least {self.min_ratio:g}"])
        )
