"""The result of ``evaluate``: an audit with a shorter printout."""

import math
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from lightning_fairmeta.auditing.redaction import has_partial_gap
from lightning_fairmeta.auditing.result import Audit
from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.cautions import Caution
from lightning_fairmeta.core.intervals import ENDS
from lightning_fairmeta.core.judge import UNDECIDED, Verdict
from lightning_fairmeta.core.sums import GAP_NAMES
from lightning_fairmeta.errors import as_amount, counted, in_words, quoted
from lightning_fairmeta.tables.terminal import printable

# No task that needs few-shot learning can collect more rows than this.
_REALISTIC_ROWS = 100_000
_MEASURES = ("accuracy", "balanced_accuracy", "rmse", "correlation")


@dataclass(frozen=True, repr=False, eq=False)
class Evidence:
    """A model's figures at one task, which is the worst if the rows are of several. Printing it gives them in words.

    A figure that has no meaning for the label is NaN, such as the accuracy of numbers.

    Attributes:
        verdict: *met*, *not met* or *not enough evidence*, as an audit gives it.
        gap: The largest difference between two groups' rates; NaN where a group has no rows to compare.
        interval: The limits of the true gap.
        impact_ratio: The lowest of the groups' rates of the favourable decision, over the highest.
        adverse_ratio: The same of the adverse decision, if there is one.
        distribution_gap: The widest gap in selection rates that any cut-off, or any choice of classes, would leave.
        labelled_rows: How many of the ``rows`` have a label. Parity and the impact ratio are of all rows.
        rows_needed: Where the evidence is not enough, how many rows in all would settle it if the rates stayed as they
            are. None where it is settled, or where no number would do.
        cautions: Reasons not to rely on the verdict alone, as sentences. ``caution_codes`` names each.
        groups: For each group, its counts by label and decision, and its rates with their limits.
        gaps: The gap and its limits under each criterion, since closing one gap can open another.
        tasks: The audit's row for each task and attribute.
        redacted: What is printed: the same, with figures that leave out the groups under ``min_cell``.
    """

    bounds: Bounds
    task: Any
    attribute: str
    verdict: Verdict
    gap: float
    interval: tuple[float, float]
    impact_ratio: float
    impact_ratio_interval: tuple[float, float]
    adverse_ratio: float
    distribution_gap: float
    rows: int
    labelled_rows: int
    rows_needed: int | None
    accuracy: float
    balanced_accuracy: float
    rmse: float
    correlation: float
    cautions: list[str]
    caution_codes: list[str]
    groups: pd.DataFrame
    gaps: pd.DataFrame
    tasks: pd.DataFrame
    redacted: "Evidence | None" = None

    @classmethod
    def of(cls, audit: Audit) -> "Evidence":
        """Take an audit's worst row. It is of all protected columns together, unless another's verdict is worse."""
        worst = audit.ranked[audit.ranked["verdict"] == audit.ranked["verdict"].iloc[0]]
        of_all_columns = worst[worst["attribute"] == audit.tasks["attribute"].iloc[-1]]
        place = (of_all_columns if len(of_all_columns) else worst).index[0]
        return replace(cls._of_row(audit, place), redacted=cls._of_row(audit.redacted, place))

    @classmethod
    def _of_row(cls, audit: Audit, place: int) -> "Evidence":
        judged = audit.judged.whole
        row = judged.tasks.iloc[place]
        keys = ["task", "attribute"]
        groups = judged.groups[judged.groups[keys].eq(row[keys]).all(axis=1)].drop(columns=keys)
        rows_needed = None if math.isnan(row["rows_needed"]) else int(row["rows_needed"])

        def estimate(name: str) -> list[float]:
            return [float(row.get(name + end, math.nan)) for end in ENDS]

        cautions = list(row["cautions"])
        codes = [caution.code for caution in cautions]
        unlabelled = row["rows"] - row["labelled_rows"]
        if unlabelled and "selective_labels" not in codes and "hidden_labels" not in codes:
            cautions.append(Caution.of("some_unlabelled" if row["labelled_rows"] else "no_labels", rows=unlabelled))
        is_open = row["verdict"] == UNDECIDED and not any(caution.blocks for caution in cautions)
        is_out_of_reach = rows_needed is None or rows_needed > _REALISTIC_ROWS
        if is_open and is_out_of_reach and not has_partial_gap(codes, audit.bounds.criterion):
            cautions.append(Caution.of("out_of_reach"))

        gap, gap_low, gap_high = estimate("gap")
        ratio, ratio_low, ratio_high = estimate("impact_ratio")
        gaps = {criterion: estimate(name) for criterion, name in GAP_NAMES.items() if name in row}
        figures: dict[str, Any] = {
            name: estimate(name)[0] for name in (*_MEASURES, "adverse_ratio", "distribution_gap")
        }
        return cls(
            bounds=audit.bounds,
            task=row["task"],
            attribute=row["attribute"],
            verdict=str(row["verdict"]),  # type: ignore[arg-type]
            gap=gap,
            interval=(gap_low, gap_high),
            impact_ratio=ratio,
            impact_ratio_interval=(ratio_low, ratio_high),
            rows=int(row["rows"]),
            labelled_rows=int(row["labelled_rows"]),
            rows_needed=rows_needed,
            cautions=list(map(str, cautions)),
            caution_codes=[caution.code for caution in cautions],
            groups=groups.set_index(list(groups.columns.intersection(["group", "class"], sort=False))),
            gaps=pd.DataFrame(gaps or {audit.bounds.criterion: estimate("gap")}, ["gap", "low", "high"]).T,
            tasks=audit.tasks,
            **figures,
        )

    @property
    def constant(self) -> bool:
        """Whether every row got the same decision."""
        return "constant" in self.caution_codes

    @property
    def in_sample(self) -> bool:
        """Whether the model adapted on these rows, or was trained on them."""
        return not {"in_sample", "training_rows"}.isdisjoint(self.caution_codes)

    @property
    def repeated(self) -> bool:
        """Whether many rows look like copies of others."""
        return "copies" in self.caution_codes

    def __repr__(self) -> str:
        return repr(self.redacted) if self.redacted else "\n".join(map(printable, self._lines()))

    def _lines(self) -> list[str]:
        bounds = str(self.bounds)
        lines = [f"{bounds[0].upper()}{bounds[1:]}: {self.verdict}."]
        if (count := self.tasks["task"].nunique()) > 1:
            lines.append(f"Each of the {count:,} tasks is judged alone. The worst is {quoted([self.task])}.")
        if self.tasks["attribute"].nunique() > 1:
            lines.append(f"The figures are by {self.attribute}.")
        lines += [f"Caution: {caution}" for caution in self.cautions]
        if "hidden_groups" in self.caution_codes and math.isnan(self.gap):
            return lines

        measures = {name: getattr(self, name) for name in _MEASURES}
        known = "".join(f", {in_words(name)} {as_amount(value)}" for name, value in measures.items() if pd.notna(value))
        low, high = self.interval
        level = f"{self.bounds.confidence * 100:g}%"
        lines.append(
            f"On {counted(self.rows, 'row')} the gap is {_as_figure(self.gap)} "
            f"({level} interval {low:.3f} to {high:.3f}){known}."
        )
        if pd.notna(self.impact_ratio):
            low, high = self.impact_ratio_interval
            adverse = ""
            if self.bounds.adverse:
                adverse = f", and that of the adverse decision {_as_figure(self.adverse_ratio)}"
            lines.append(f"The impact ratio is {self.impact_ratio:.3f} ({low:.3f} to {high:.3f}){adverse}.")
        if pd.notna(self.distribution_gap):
            lines.append(f"The distance between the groups' distributions is {self.distribution_gap:.3f}.")
        others = self.gaps["gap"].drop(self.bounds.criterion).dropna()
        if len(others):
            listed = ", ".join(f"{in_words(str(name))} {gap:.3f}" for name, gap in others.items())
            lines.append(f"Other gaps, not judged: {listed}.")
        if self.rows_needed and self.rows_needed <= _REALISTIC_ROWS:
            lines.append(f"At these rates, about {self.rows_needed:,} rows in all would settle it.")
        return lines


def _as_figure(value: float) -> str:
    return "unknown" if math.isnan(value) else f"{value:.3f}"
