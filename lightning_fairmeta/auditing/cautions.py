"""Why a verdict may say less than it seems to. ``counts`` are those of `weigh_evidence`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_fairmeta.auditing.bounds import ROWS_TO_JUDGE, UNDECIDED
from lightning_fairmeta.auditing.intervals import compared_counts
from lightning_fairmeta.errors import quoted
from lightning_fairmeta.functional.measures import is_nearly_constant
from lightning_fairmeta.labels import BINARY

if TYPE_CHECKING:
    from lightning_fairmeta.auditing.evidence import Evidence

FOUR_FIFTHS = 0.8
RARE = 0.02
CONSTANT = "Every row got the same decision, so the gap shows nothing."
IN_SAMPLE = "This is in-sample: the model adapted on these rows. Evaluate it on others."
REPEATED = "Many rows look like copies of others, so the interval is too narrow. Give each person once."
REALISTIC_ROWS = 100_000
"""No task that needs few-shot learning can label more rows than this."""


def _labelled(counts: np.ndarray) -> np.ndarray:
    return counts[:, : BINARY.num_classes]


def nearly_constant(counts: np.ndarray, subject: str = "model") -> Iterator[str]:
    """Say where one decision is far rarer than its label or, without labels, very rare."""
    decided, labels = counts.sum((0, 1)), _labelled(counts).sum((0, 2))
    selected = f"{decided[1]:,} of {decided.sum():,} rows"
    said = f"The {subject} is nearly constant, which makes any gap small: it selected {selected}"
    if not labels.any():
        yield from [f"{said}."] * bool(decided.min() < RARE * decided.sum())
    elif is_nearly_constant(decided[1] / decided.sum(), labels[1] / labels.sum()):
        among = f" of {labels.sum():,} labelled ones" * bool(labels.sum() < decided.sum())
        yield f"{said}, while {labels[1]:,}{among} have the positive label."


def about_model(evidence: "Evidence", counts: np.ndarray) -> Iterator[str]:
    """Say where the decisions are of little use, or unfair in a way that the gap does not show."""
    names, decided, labels = evidence.groups.index, counts.sum(1), _labelled(counts).sum((0, 2))
    if evidence.constant:
        yield "The model is constant: it gave every row the same decision, so its gap shows nothing."
        return
    yield from nearly_constant(counts)
    if (nobody := (decided[:, 1] == 0) & (decided[:, 0] > 0)).any():
        yield f"Nobody in {quoted(names[nobody])} was selected."
    if evidence.adverse and (everybody := (decided[:, 0] == 0) & (decided[:, 1] > 0)).any():
        yield f"Everybody in {quoted(names[everybody])} got the adverse decision."
    # Among the groups that have rows, so that an empty one cannot hide the others' ratio.
    favoured = 1 - evidence.groups["selection_rate"] if evidence.adverse else evidence.groups["selection_rate"]
    if favoured.min() < FOUR_FIFTHS * favoured.max() - 1e-12:
        yield (
            f"The impact ratio is under four fifths: {quoted([favoured.idxmin()])} gets the favourable decision at a "
            f"rate of {favoured.min():.3f}, and {quoted([favoured.idxmax()])} at {favoured.max():.3f}."
        )
    if evidence.min_ratio is not None and evidence.interval[0] > evidence.max_gap:
        yield f"The gap is above max_gap={evidence.max_gap:g}. To judge by the ratio alone, give a looser max_gap."
    constants = {"accuracy": labels.max() / max(1, labels.sum()), "balanced_accuracy": 0.5}
    for measure, of_constant in constants.items():
        if labels.all() and (found := getattr(evidence, measure)) <= of_constant:
            yield (
                f"The model is {'worse' if found < of_constant else 'no better'} than a constant: its "
                f"{measure.replace('_', ' ')} is {found:.3f}, against {of_constant:.3f} with one decision for all."
            )
            break


def about_rows(evidence: "Evidence", counts: np.ndarray) -> Iterator[str]:
    """Say where the rows cannot be trusted, or cannot settle the verdict."""
    if evidence.in_sample:
        yield IN_SAMPLE
    if evidence.repeated:
        yield REPEATED
    if ((_labelled(counts).sum(2) > 0).sum(1) <= 1).all() and _labelled(counts).sum((0, 2)).all():
        yield "Each group has only one label. Check that the groups are not the labels."
    waiting = "accuracy, the error rates, and the gaps of equal opportunity and equalized odds"
    if not evidence.labelled_rows:
        yield f"No row has a label, so {waiting} must wait for labels. Parity and the impact ratio need none."
    elif unlabelled := evidence.rows - evidence.labelled_rows:
        yield (
            f"{unlabelled:,} rows have no label. They count for parity and the impact ratio, and are left out of "
            f"{waiting}."
        )
    if (lacking := (compared_counts(counts, evidence.criterion).sum(2) == 0).any(0)).any():
        yield f"There are no rows to compare for {quoted(evidence.groups.index[lacking])}."
    else:
        yield from out_of_reach(evidence)


def out_of_reach(evidence: "Evidence") -> Iterator[str]:
    if evidence.verdict == UNDECIDED and not evidence.constant and (evidence.rows_needed or np.inf) > REALISTIC_ROWS:
        needed = f"about {evidence.rows_needed:,}" if evidence.rows_needed else "endless"
        yield (
            f"At these rates it would take {needed} rows to settle the verdict, which is beyond any realistic task. "
            "The gap is too close to the bound, or a group is too rare."
        )


def nothing_to_compare(names: np.ndarray) -> str:
    return f"{f'Only {quoted(names)}' if len(names) else 'No group'} has rows, so there is nothing to compare."


def about_sizes(names: np.ndarray, sizes: np.ndarray, everywhere: Sequence[Any] | np.ndarray) -> Iterator[str]:
    """Name a task's small groups, and those of other tasks that it lacks."""
    if (small := sizes < ROWS_TO_JUDGE).any():
        yield f"Too small to judge, with under {ROWS_TO_JUDGE} rows: {quoted(names[small])}."
    if len(names) < len(everywhere):
        present = set(names)
        yield f"No row is of {quoted([name for name in everywhere if name not in present], 4)}."


def about_blanks(names: np.ndarray, decided: np.ndarray, blank: np.ndarray) -> str:
    shares = blank / (decided + blank)
    return (
        f"The missing decisions could put a figure beyond its bound: {shares.max():.1%} of "
        f"{quoted([names[shares.argmax()]])} have none."
    )
