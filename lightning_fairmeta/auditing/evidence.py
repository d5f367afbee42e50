"""What some rows show about a model's gap, and what they cannot show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_fairmeta.auditing.bounds import UNDECIDED, Bounds, Verdict
from lightning_fairmeta.auditing.cautions import REALISTIC_ROWS, about_model, about_rows
from lightning_fairmeta.auditing.intervals import (
    favoured_counts,
    gap_interval,
    group_ratios,
    measured_gap,
    rate_columns,
    ratio_interval,
)
from lightning_fairmeta.functional import measures
from lightning_fairmeta.labels import BINARY

_MOST_ROWS = 10**8


def _verdict(counts: np.ndarray, criterion: str, bounds: Bounds) -> Any:
    ratios = ratio_interval(favoured_counts(counts, bounds.adverse), bounds.confidence)
    return bounds.verdict(gap_interval(counts, criterion, bounds.confidence), ratios).item()


def rows_to_settle(rows: int, verdict_of: Callable[[float], Verdict]) -> int | None:
    """Find the fewest rows that settle a verdict, from what it would be with so many times the present ones."""

    def settles(more: int) -> bool:
        return verdict_of(more / rows) != UNDECIDED

    few, enough = rows - 1, _MOST_ROWS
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
        labelled_rows: How many of the ``rows`` have a label. Parity and the impact ratio are of all rows, and the other
            figures of these; without any, they are NaN.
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
    labelled_rows: int = 0

    def __repr__(self) -> str:
        name, (low, high), level = self.criterion.replace("_", " "), self.impact_ratio_interval, self.confidence * 100
        others = [f"{other} {gap:.3f}" for other, gap in self.gaps["gap"].drop(self.criterion).items()]
        ratio = "" if self.min_ratio is None else f" and an impact ratio of at least {self.min_ratio:g}"
        accuracy = f", accuracy {self.accuracy:.3f}, balanced accuracy {self.balanced_accuracy:.3f}"
        lines = [
            f"{'An' if name[0] == 'e' else 'A'} {name} gap of at most {self.max_gap:g}{ratio}: {self.verdict}.",
            *(f"Caution: {caution}" for caution in self.cautions),
            f"On {self.rows:,} rows the gap is {self.gap:.3f} ({level:g}% interval {self.interval[0]:.3f} to "
            f"{self.interval[1]:.3f}){accuracy if self.labelled_rows else ''}.",
            f"The impact ratio of {'negative' if self.adverse else 'positive'} decisions is {self.impact_ratio:.3f} "
            f"({low:.3f} to {high:.3f}).",
        ]
        if self.labelled_rows or self.criterion != "demographic_parity":
            lines.append(f"Other gaps, not judged: {', '.join(others).replace('_', ' ')}.")
        return self._joined(lines)

    def _joined(self, lines: list[str]) -> str:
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
    """Judge counts of (group, label, decision), in which a place after the labels may hold the rows without one.

    ``cautions`` are those that the counts cannot show.
    """
    labelled, cells = (
        counts[:, : BINARY.num_classes],
        ("true_negatives", "false_positives", "false_negatives", "true_positives"),
    )
    columns = {"rows": counts.sum((1, 2))} | dict(zip(cells, labelled.reshape(-1, 4).T, strict=True))
    columns |= rate_columns(counts, confidence)
    gaps = {name: (measured_gap(counts, name), *gap_interval(counts, name, confidence)) for name in BINARY.criteria}
    gap, low, high = map(float, gaps[criterion])
    ratio, *ratio_limits = (float(part.min()) for part in group_ratios(favoured_counts(counts, adverse), confidence))
    verdict_of = partial(_verdict, criterion=criterion, bounds=Bounds(max_gap, min_ratio, confidence, adverse))
    constant, verdict, tallies = not counts.sum((0, 1)).all(), verdict_of(counts), torch.from_numpy(labelled)
    if verdict == "met" and (constant or in_sample or repeated):
        verdict = UNDECIDED
    open_to_rows = verdict == UNDECIDED and not constant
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
        rows_needed=rows_to_settle(int(counts.sum()), lambda times: verdict_of(counts * times))
        if open_to_rows
        else None,
        constant=constant,
        in_sample=in_sample,
        repeated=repeated,
        impact_ratio=ratio,
        impact_ratio_interval=(ratio_limits[0], ratio_limits[1]),
        adverse=bool(adverse),
        cautions=[],
        min_ratio=min_ratio,
        labelled_rows=int(labelled.sum()),
    )
    return replace(evidence, cautions=[*about_model(evidence, counts), *about_rows(evidence, counts), *cautions])
