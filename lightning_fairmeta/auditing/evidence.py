"""What some labelled rows show about a model's gap, and what they cannot show."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from lightning_fairmeta.auditing.cautions import REALISTIC_ROWS, about_model, about_rows
from lightning_fairmeta.auditing.intervals import compared_counts, gap_interval, rate_limits, ratio_interval
from lightning_fairmeta.functional import measures
from lightning_fairmeta.functional.label_types import BINARY

Verdict = Literal["met", "not met", "not enough evidence"]
_RATES = {"selection_rate": (0, 1), "true_positive_rate": (1,), "false_positive_rate": (0,)}
_MOST_ROWS = 10**8


def _verdict(
    counts: np.ndarray, criterion: str, max_gap: float, min_ratio: float | None, adverse: bool, confidence: float
) -> Verdict:
    """Every bound must be met, and one that fails is enough."""
    low, high = gap_interval(counts, criterion, confidence)
    met, failed = high <= max_gap, low > max_gap
    if min_ratio is not None:
        low, high = ratio_interval(_favoured(counts, adverse), confidence)
        met, failed = met and low >= min_ratio, failed or high < min_ratio
    return "met" if met else "not met" if failed else "not enough evidence"


def _favoured(counts: np.ndarray, adverse: bool) -> np.ndarray:
    """Give counts of (group, without the favourable decision or with it)."""
    return counts.sum(1)[:, :: -1 if adverse else 1]


def _rows_to_settle(counts: np.ndarray, verdict_of: Callable[[np.ndarray], Verdict]) -> int | None:
    def settles(rows: int) -> bool:
        return verdict_of(counts * rows / counts.sum()) != "not enough evidence"

    few, enough = int(counts.sum()) - 1, _MOST_ROWS
    if not settles(enough):
        return None
    while enough - few > 1:
        middle = (few + enough) // 2
        few, enough = (few, middle) if settles(middle) else (middle, enough)
    return enough


@dataclass(frozen=True, repr=False)
class Evidence:
    """A model's figures on some rows. Printing it gives them in words.

    Attributes:
        groups: For each group, its counts by label and decision, and its rates with their limits.
        gaps: The gap and its limits under each criterion, since closing one gap can open another.
        gap: The largest difference between two groups' rates; NaN where a group has no rows to compare.
        interval: The limits of the true gap, at ``confidence``.
        verdict: *met* where the whole interval is within ``max_gap``, and *not met* where it is all above.
            Where there is a ``min_ratio``, both bounds must be met, and one that fails is enough.
        rows_needed: Where the evidence is not enough, how many fresh rows in all would settle it if the rates
            stayed as they are. None where it is settled, or where no number would do.
        constant: Every row got the same decision, which closes every gap, so the verdict is never *met*.
        in_sample: The model adapted on these rows, so the verdict is never *met*.
        repeated: Many rows are copies of others, which narrows the interval, so the verdict is never *met*.
        impact_ratio: The lowest of the groups' rates of the favourable decision, over the highest. That decision is
            the positive one, unless ``adverse``. NaN where a group has no rows, or nobody got it.
        cautions: Reasons not to rely on the verdict alone, as sentences.
    """

    groups: pd.DataFrame
    gaps: pd.DataFrame
    rows: int
    accuracy: float
    balanced_accuracy: float
    criterion: str
    max_gap: float
    confidence: float
    gap: float
    interval: tuple[float, float]
    verdict: Verdict
    rows_needed: int | None
    constant: bool
    in_sample: bool
    repeated: bool
    impact_ratio: float
    impact_ratio_interval: tuple[float, float]
    adverse: bool
    cautions: list[str]
    min_ratio: float | None = None

    def __repr__(self) -> str:
        name, (low, high), level = self.criterion.replace("_", " "), self.impact_ratio_interval, self.confidence * 100
        others = [f"{other} {gap:.3f}" for other, gap in self.gaps["gap"].drop(self.criterion).items()]
        ratio = "" if self.min_ratio is None else f" and an impact ratio of at least {self.min_ratio:g}"
        lines = [
            f"{'An' if name[0] == 'e' else 'A'} {name} gap of at most {self.max_gap:g}{ratio}: {self.verdict}.",
            *(f"Caution: {caution}" for caution in self.cautions),
            f"On {self.rows:,} rows the gap is {self.gap:.3f} ({level:g}% interval {self.interval[0]:.3f} to "
            f"{self.interval[1]:.3f}), accuracy {self.accuracy:.3f}, balanced accuracy {self.balanced_accuracy:.3f}.",
            f"The impact ratio of {'negative' if self.adverse else 'positive'} decisions is {self.impact_ratio:.3f} "
            f"({low:.3f} to {high:.3f}).",
            f"Other gaps, not judged: {', '.join(others).replace('_', ' ')}.",
        ]
        if self.rows_needed and self.rows_needed <= REALISTIC_ROWS:
            lines.append(f"At these rates, about {self.rows_needed:,} fresh rows in all would settle it.")
        return "\n".join(lines)


def weigh_evidence(
    counts: np.ndarray,
    names: Sequence[Any],
    criterion: str,
    max_gap: float,
    confidence: float,
    adverse: bool = False,
    cautions: Sequence[str] = (),
    min_ratio: float | None = None,
    *,
    in_sample: bool = False,
    repeated: bool = False,
) -> Evidence:
    """Judge counts of (group, label, decision). ``cautions`` are those that the counts cannot show."""
    columns = {"rows": counts.sum((1, 2))}
    cells = ("true_negatives", "false_positives", "false_negatives", "true_positives")
    columns |= dict(zip(cells, counts.reshape(-1, 4).T, strict=True))
    for rate, labels in _RATES.items():
        limits = rate_limits(counts[:, labels, :].sum(1), (1 - confidence) / 2)
        columns |= dict(zip((rate, f"{rate}_low", f"{rate}_high"), limits, strict=True))
    gaps = {
        name: (
            np.ptp(rate_limits(compared_counts(counts, name), 0.5)[0], axis=1).max(),
            *gap_interval(counts, name, confidence),
        )
        for name in BINARY.compared_classes
    }
    gap, low, high = map(float, gaps[criterion])
    favoured = _favoured(counts, adverse)
    verdict_of = partial(
        _verdict, criterion=criterion, max_gap=max_gap, min_ratio=min_ratio, adverse=adverse, confidence=confidence
    )
    rates, tallies = rate_limits(favoured, 0.5)[0], torch.from_numpy(counts)
    constant, verdict = bool(measures.is_constant(tallies)), verdict_of(counts)
    if verdict == "met" and (constant or in_sample or repeated):
        verdict = "not enough evidence"
    open_to_rows = verdict == "not enough evidence" and not constant
    evidence = Evidence(
        groups=pd.DataFrame(columns, index=pd.Index(names, name="group")),
        gaps=pd.DataFrame.from_dict(gaps, orient="index", columns=["gap", "low", "high"]),
        rows=int(counts.sum()),
        accuracy=float(measures.accuracy(tallies)),
        balanced_accuracy=float(measures.balanced_accuracy(tallies)),
        criterion=criterion,
        max_gap=max_gap,
        confidence=confidence,
        gap=gap,
        interval=(low, high),
        verdict=verdict,
        rows_needed=_rows_to_settle(counts, verdict_of) if open_to_rows else None,
        constant=constant,
        in_sample=in_sample,
        repeated=repeated,
        impact_ratio=float(rates.min() / rates.max()) if rates.max() > 0 else math.nan,
        impact_ratio_interval=ratio_interval(favoured, confidence),
        adverse=bool(adverse),
        cautions=[],
        min_ratio=min_ratio,
    )
    return replace(evidence, cautions=[*about_model(evidence, counts), *about_rows(evidence, counts), *cautions])
