"""What some labelled rows show about a model's gap, and what they cannot show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from scipy.stats import beta

from lightning_fairmeta.errors import quoted
from lightning_fairmeta.functional import measures
from lightning_fairmeta.functional.label_types import BINARY

Verdict = Literal["met", "not met", "not enough evidence"]
_RATES = {"selection_rate": (0, 1), "true_positive_rate": (1,), "false_positive_rate": (0,)}
_MOST_ROWS = 10**8


def _rate_limits(decided: np.ndarray, tail: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give rates and Clopper and Pearson's exact limits, from counts of (..., decision)."""
    no, yes = decided[..., 0], decided[..., 1]
    rates = np.divide(yes, yes + no, out=np.full(yes.shape, np.nan), where=yes + no > 0)
    return rates, np.where(yes > 0, beta.ppf(tail, yes, no + 1), 0), np.where(no > 0, beta.isf(tail, yes + 1, no), 1)


def _compared(counts: np.ndarray, criterion: str) -> np.ndarray:
    """Give counts of (sets of labels, groups, decision)."""
    return np.stack([counts[:, labels, :].sum(1) for labels in BINARY.compared_classes[criterion]])


def gap_interval(counts: np.ndarray, criterion: str, confidence: float) -> tuple[float, float]:
    """Give limits for the largest difference between two groups' rates, from counts of (group, label, decision).

    A difference combines the exact limits of its two rates, in squares (Newcombe, 1998). The largest difference
    is below its own upper limit, so that side needs no allowance for the number of pairs; the lower side does.
    """
    # Under half, since combining the limits in squares falls just short of its rate on a few rows.
    decided, tail = _compared(counts, criterion), 0.35 * (1 - confidence)
    different = ~np.eye(len(counts), dtype=bool)
    rates, low, high = _rate_limits(decided, tail)
    differences = rates[:, :, None] - rates[:, None, :]
    upper = differences + np.hypot((high - rates)[:, :, None], (rates - low)[:, None, :])
    _, low, high = _rate_limits(decided, tail / (len(decided) * math.comb(len(counts), 2)))
    lower = differences - np.hypot((rates - low)[:, :, None], (high - rates)[:, None, :])
    # A group without rows could have any rate.
    return float(np.nan_to_num(lower).max().clip(0)), float(np.nan_to_num(upper[:, different], nan=1).max().clip(0, 1))


def _verdict(interval: tuple[float, float], max_gap: float) -> Verdict:
    return "met" if interval[1] <= max_gap else "not met" if interval[0] > max_gap else "not enough evidence"


def _rows_to_settle(counts: np.ndarray, criterion: str, max_gap: float, confidence: float) -> int | None:
    def settles(rows: int) -> bool:
        return (
            _verdict(gap_interval(counts * rows / counts.sum(), criterion, confidence), max_gap)
            != "not enough evidence"
        )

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
        rows_needed: Where the evidence is not enough, how many fresh rows in all would settle it if the rates
            stayed as they are. None where it is settled, or where no number would do.
        constant: Every row got the same decision, which closes every gap and is of no use.
        in_sample: The model adapted on these rows, so the verdict is never *met*.
        repeated: Many rows are copies of others, which narrows the interval, so the verdict is never *met*.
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

    def __repr__(self) -> str:
        name = self.criterion.replace("_", " ")
        lines = [
            f"A {name} gap of at most {self.max_gap:g}: {self.verdict}.",
            f"On {self.rows:,} rows the gap is {self.gap:.3f} ({self.confidence * 100:g}% interval "
            f"{self.interval[0]:.3f} to {self.interval[1]:.3f}), "
            f"accuracy {self.accuracy:.3f}, balanced accuracy {self.balanced_accuracy:.3f}.",
        ]
        if self.constant:
            lines.append("The model is constant: it gave every row the same decision, so its gap shows nothing.")
        if self.in_sample:
            lines.append("This is in-sample: the model adapted on these rows. Evaluate it on others.")
        if self.repeated:
            lines.append("Many rows look like copies of others, so the interval is too narrow. Give each person once.")
        if math.isnan(self.gap):
            rates = [rate for rate, labels in _RATES.items() if labels in BINARY.compared_classes[self.criterion]]
            lines.append(
                f"There are no rows to compare for {quoted(self.groups.index[self.groups[rates].isna().any(axis=1)])}."
            )
        if self.rows_needed:
            lines.append(f"At these rates, about {self.rows_needed:,} fresh rows in all would settle it.")
        return "\n".join(lines)


def weigh_evidence(
    counts: np.ndarray,
    names: Sequence[Any],
    criterion: str,
    max_gap: float,
    confidence: float,
    in_sample: bool = False,
    repeated: bool = False,
) -> Evidence:
    """Judge counts of (group, label, decision)."""
    columns = {"rows": counts.sum((1, 2))}
    cells = ("true_negatives", "false_positives", "false_negatives", "true_positives")
    columns |= dict(zip(cells, counts.reshape(-1, 4).T, strict=True))
    for rate, labels in _RATES.items():
        limits = _rate_limits(counts[:, labels, :].sum(1), (1 - confidence) / 2)
        columns |= dict(zip((rate, f"{rate}_low", f"{rate}_high"), limits, strict=True))
    gaps = {
        name: (
            np.ptp(_rate_limits(_compared(counts, name), 0.5)[0], axis=1).max(),
            *gap_interval(counts, name, confidence),
        )
        for name in BINARY.compared_classes
    }
    gap, low, high = map(float, gaps[criterion])
    verdict = _verdict((low, high), max_gap)
    if verdict == "met" and (in_sample or repeated):
        verdict = "not enough evidence"
    tallies = torch.from_numpy(counts)
    return Evidence(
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
        rows_needed=_rows_to_settle(counts, criterion, max_gap, confidence)
        if verdict == "not enough evidence"
        else None,
        constant=bool(measures.is_constant(tallies)),
        in_sample=in_sample,
        repeated=repeated,
    )
