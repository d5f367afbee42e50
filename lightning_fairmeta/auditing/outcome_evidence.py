"""The `Evidence` for classes and for numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import nan

import pandas as pd

from lightning_fairmeta.auditing.bounds import UNDECIDED, Bounds, Verdict
from lightning_fairmeta.auditing.cautions import IN_SAMPLE, REPEATED, about_sizes, out_of_reach
from lightning_fairmeta.auditing.evidence import Evidence, rows_to_settle
from lightning_fairmeta.auditing.outcomes import Outcomes
from lightning_fairmeta.errors import as_amount, in_words, quoted

_PARITY = "demographic_parity"


@dataclass(frozen=True, repr=False)
class OutcomeEvidence(Evidence):
    """A figure that has no meaning for the label is NaN, such as the impact ratio, or the accuracy of numbers.

    Attributes:
        rmse: The root of the mean squared error, in the label's unit.
        distribution_gap: The widest gap in selection rates that any cut-off, or any choice of classes, would leave.
    """

    rmse: float = nan
    correlation: float = nan
    distribution_gap: float = nan
    gap_unit: str = ""

    def __repr__(self) -> str:
        known = pd.Series(
            {name: getattr(self, name) for name in ("accuracy", "balanced_accuracy", "rmse", "correlation")}
        )
        figures = "".join(f", {in_words(str(name))} {as_amount(value)}" for name, value in known.dropna().items())
        lines = [
            f"A demographic parity gap of at most {self.max_gap:g}{self.gap_unit}: {self.verdict}.",
            *(f"Caution: {caution}" for caution in self.cautions),
            f"On {self.rows:,} rows the gap is {self.gap:.3f} ({self.confidence * 100:g}% interval "
            f"{self.interval[0]:.3f} to {self.interval[1]:.3f}){figures}.",
        ]
        if pd.notna(self.distribution_gap):
            lines.append(f"The distance between the groups' distributions, not judged, is {self.distribution_gap:.3f}.")
        return self._joined(lines)


def weigh_outcomes(
    outcomes: Outcomes, bounds: Bounds, cautions: Sequence[str], in_sample: bool, repeated: bool
) -> OutcomeEvidence:
    """Do what `weigh_evidence` does for yes and no."""

    def verdict_of(times: float) -> Verdict:
        return outcomes.verdict(outcomes.interval(bounds.confidence, times=times), bounds, times)

    assert bounds.max_gap is not None
    rows, interval, verdict = len(outcomes.decisions), outcomes.interval(bounds.confidence), verdict_of(1)
    if verdict == "met" and (in_sample or repeated):
        verdict = UNDECIDED
    groups = pd.DataFrame(outcomes.table(bounds.confidence))
    evidence = OutcomeEvidence(
        groups=groups.set_index(list(groups.loc[:, :"rows"].columns[:-1])),
        gaps=pd.DataFrame([(outcomes.gap, *interval)], [_PARITY], ["gap", "low", "high"]),
        rows=rows,
        labelled_rows=int(outcomes.labelled.sum()),
        criterion=_PARITY,
        max_gap=bounds.max_gap,
        gap_unit=bounds.gap_unit,
        confidence=bounds.confidence,
        gap=outcomes.gap,
        interval=interval,
        verdict=verdict,
        rows_needed=rows_to_settle(rows, verdict_of) if verdict == UNDECIDED and not outcomes.constant else None,
        constant=outcomes.constant,
        in_sample=in_sample,
        repeated=repeated,
        impact_ratio=nan,
        impact_ratio_interval=(nan, nan),
        adverse=False,
        cautions=[],
        distribution_gap=outcomes.distribution_gap,
        **{"accuracy": nan, "balanced_accuracy": nan} | outcomes.figures(),
    )
    return replace(
        evidence, cautions=[*outcomes.cautions(bounds.confidence), *_cautions(evidence, outcomes), *cautions]
    )


def _cautions(evidence: Evidence, outcomes: Outcomes) -> Iterator[str]:
    measure = outcomes.label_type.measures[0]
    found, of_constant = getattr(evidence, measure), outcomes.of_a_constant()
    if evidence.labelled_rows and not evidence.constant and not outcomes.label_type.beats(found, of_constant):
        yield (
            f"The model is no better than a constant: its {in_words(measure)} is {as_amount(found)}, against "
            f"{as_amount(of_constant)} with one prediction for all."
        )
    yield from [IN_SAMPLE] * evidence.in_sample + [REPEATED] * evidence.repeated
    if unlabelled := evidence.rows - evidence.labelled_rows:
        yield f"{unlabelled:,} rows have no label. They count for the gap, and not for the {in_words(measure)}."
    if not outcomes.sizes.all():
        yield f"There are no rows to compare for {quoted(outcomes.names[outcomes.sizes == 0])}."
    else:
        yield from about_sizes(outcomes.names, outcomes.sizes, outcomes.names)
        yield from out_of_reach(evidence)
