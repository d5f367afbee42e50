"""What an audit found: its tables, its page and its files."""

import datetime
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import pandas as pd

from lightning_fairmeta import pages
from lightning_fairmeta.atomic import write_together
from lightning_fairmeta.auditing.finding import word_finding
from lightning_fairmeta.auditing.judging import Judged
from lightning_fairmeta.auditing.redaction import (
    has_partial_gap,
    without_partial_figures,
    without_partial_periods,
    without_small_shares,
)
from lightning_fairmeta.auditing.running import OF_KNOWN_GROUPS
from lightning_fairmeta.auditing.tally import Tally
from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.intervals import ENDS
from lightning_fairmeta.core.judge import NOT_MET, ROWS_TO_JUDGE, WORST_FIRST, Verdict
from lightning_fairmeta.core.sums import PARITY
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.outputs import FileKind
from lightning_fairmeta.tables.spreadsheet import as_csv
from lightning_fairmeta.tables.terminal import printable

DRIFT_COLUMNS = ["task", "column", "rows_that", "share_before", "share_now", "rows_before", "rows_now"]

_TABLE = FileKind.of_table("an audit's table", "task", "attribute", "(rows|group)")
FILES = {
    "audit.html": pages.PAGE,
    "overall.csv": _TABLE,
    "tasks.csv": _TABLE,
    "groups.csv": _TABLE,
    "drift.csv": FileKind.of_table("an audit's table", "task", "column"),
    "periods.csv": FileKind.of_table("an audit's table", "task", "attribute", "period"),
}
_OPTIONAL_TABLES = ("drift", "periods")


def check_audit_folder(folder: Path, tables: Collection[str], overwrite: bool) -> None:
    """Refuse a folder in which saving an audit would replace something else. ``tables`` names its optional ones."""
    for name, kind in FILES.items():
        if Path(name).stem in tables or Path(name).stem not in _OPTIONAL_TABLES:
            kind.check(folder / name, overwrite)


class Subject(NamedTuple):
    """What was audited: the file's name if it has one, the decision in words, and the columns of tasks and people."""

    source: str
    decision: str
    task_columns: Sequence[Any]
    person_columns: Sequence[Any]
    label_type: LabelType

    @classmethod
    def of(cls, table: Any, decision: str, tally: Tally, label_type: LabelType) -> "Subject":
        source = PurePath(table).name if isinstance(table, str | PathLike) else ""
        return cls(source, decision, tally.tasks, tally.person, label_type)

    @property
    def noun(self) -> str:
        """What a task is called, such as "site" for the column site_id."""
        if len(self.task_columns) != 1 or not isinstance(self.task_columns[0], str):
            return "task"
        return re.sub(r"(?i)[ _](id|name|code|no)$", "", self.task_columns[0].strip()).replace("_", " ")

    @property
    def plural(self) -> str:
        if re.search(r"(?i)(ss|us|x|ch|sh)$", self.noun):
            return self.noun + "es"
        return re.sub(r"(?<=[^aeiou])y$", "ie", self.noun).removesuffix("s") + "s"


@dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """The result of an audit. Printing it gives the finding in words.

    ``overall``, ``tasks``, ``groups`` and ``periods`` hold every figure. All that is printed, saved or logged hides
    small groups.

    Attributes:
        notes: What concerns the whole audit, such as rows that were left out.
        drift: A row for each task and column that has moved since its model adapted.
        drift_checked: The number of tasks that were checked for that. None for a table of decisions.
        adapt_again: The tasks that have moved, and those that have no model of their own.
        version: Of the rules that decided the rows, if a model did. A history has each period's in ``periods``.
        date: When the audit was made.
    """

    judged: Judged
    bounds: Bounds
    subject: Subject
    notes: list[str]
    drift: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=DRIFT_COLUMNS))
    drift_checked: int | None = None
    adapt_again: list[Any] = field(default_factory=list)
    version: str | None = None
    date: datetime.date = field(default_factory=datetime.date.today)

    @property
    def verdict(self) -> Verdict:
        """The worst verdict of any task, or of all together. It is *not met* too where a recent verdict is."""
        rows = pd.concat([self.judged.whole.tasks, self.judged.whole.overall])
        if rows.filter(["recent_verdict"]).eq(NOT_MET).any(axis=None):
            return NOT_MET
        return next(verdict for verdict in WORST_FIRST if rows["verdict"].eq(verdict).any())

    @cached_property
    def overall(self) -> pd.DataFrame:
        """A row for each attribute: all tasks together, with the groups compared within tasks."""
        return self._worded(self.judged.whole.overall)

    @cached_property
    def tasks(self) -> pd.DataFrame:
        """A row for each task and attribute, with its ``verdict`` and ``cautions``."""
        return self._worded(self.judged.whole.tasks)

    @cached_property
    def groups(self) -> pd.DataFrame:
        """A row for each task, attribute and group, and for each class if there are several."""
        return self._without_unused_labels(self.judged.whole.groups)

    @cached_property
    def periods(self) -> pd.DataFrame:
        """A row for each task, attribute and period: its own figures, and the running total. Empty without periods."""
        table = self.judged.whole.periods
        return table.drop(columns=list(table.filter(like=OF_KNOWN_GROUPS)))

    def _without_unused_labels(self, table: pd.DataFrame) -> pd.DataFrame:
        """Drop the columns that need labels, unless the table had any."""
        codes = {caution.code for found in self.judged.whole.tasks["cautions"] for caution in found}
        withheld = codes & {"selective_labels", "selective_periods"}
        if self.judged.whole.groups["labelled_rows"].any() or self.bounds.criterion != PARITY or withheld:
            return table
        return table.iloc[:, : table.columns.get_loc("labelled_rows")]

    def _worded(self, judged: pd.DataFrame) -> pd.DataFrame:
        """Return a table of tasks as the user gets it, with its cautions as sentences and as codes."""
        sentences = [" ".join(map(str, found)) for found in judged["cautions"]]
        table = judged.drop(columns="excess").assign(cautions=sentences)
        codes = [" ".join(dict.fromkeys(caution.code for caution in found)) for found in judged["cautions"]]
        table.insert(table.columns.get_loc("cautions") + 1, "caution_codes", codes)
        if self.bounds.criterion == PARITY:
            table = table.drop(columns=["parity_gap" + end for end in ENDS], errors="ignore")
        return self._without_unused_labels(table)

    @cached_property
    def ranked(self) -> pd.DataFrame:
        """The rows of ``tasks``, the worst first: by verdict, and then by the strength of the evidence."""
        tasks = self.judged.whole.tasks
        gap_low = tasks.get("distribution_gap_low", tasks["gap_low"])
        ratio_high = tasks.filter(like="ratio_high").min(axis=1)
        keys = {
            "passes": ~tasks.filter(["verdict", "recent_verdict"]).eq(NOT_MET).any(axis=1),
            "verdict": tasks["verdict"].map(WORST_FIRST.index),
            "certain": -self.bounds.excess(gap_low, ratio_high),
            "measured": -tasks["excess"],
        }
        order = pd.DataFrame(keys).sort_values(list(keys), kind="stable").index
        return self.tasks.loc[order]

    @cached_property
    def worst(self) -> pd.DataFrame:
        """Each task's worst row, the worst first."""
        return self.ranked.drop_duplicates("task")

    @cached_property
    def redacted(self) -> "Audit":
        """The audit as it is shown, whose figures leave out the hidden groups."""
        judged = self.judged._replace(whole=self.judged.shown)
        subject = self.subject._replace(label_type=judged.shown_label_type)
        return replace(self, judged=judged, subject=subject, drift=without_small_shares(self.drift, judged.min_cell))

    @property
    def finding(self) -> list[str]:
        """The finding, as sentences."""
        worst = self.redacted.worst
        plural = self.subject.plural
        return word_finding(self.judged, worst, plural, self.bounds.criterion, self.drift, self.adapt_again)

    def __repr__(self) -> str:
        lines = [f"Bounds: {self.bounds}.", *self.finding, *(f"Note: {note}" for note in self.notes)]
        if self.version:
            lines.insert(1, f"Rules: version {self.version}.")
        return "\n".join(map(printable, lines))

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables as they are saved, by name, with ``drift`` only where it could be checked, and any ``periods``."""
        shown = self.redacted
        groups = shown.groups
        # A group's ratio is to the highest rate, which may be hidden.
        beside_hidden = groups["rows"].isna().groupby([groups["task"], groups["attribute"]]).transform("any")
        ratios = {name: ratio.mask(beside_hidden) for name, ratio in groups.filter(like="impact_ratio").items()}
        tables = {
            "overall": without_partial_figures(shown.overall, self.bounds.criterion),
            "tasks": without_partial_figures(shown.tasks, self.bounds.criterion),
            "groups": groups.assign(**ratios),
        }
        if self.judged.timeline:
            tables["periods"] = without_partial_periods(shown.periods, shown.tasks, self.bounds.criterion)
        if self.drift_checked is not None:
            tables["drift"] = shown.drift
        if self.version:
            tables |= {name: tables[name].assign(version=self.version) for name in ("overall", "tasks")}
        return tables

    def save(self, folder: str | PathLike[str], title: str | None = None, *, overwrite: bool = False) -> None:
        """Write ``audit.html``, which needs no network, and the tables as CSV. Together they replace an earlier audit.

        Args:
            title: Of the page.
            overwrite: Also replace files of those names that are not an audit's.
        """
        tables = self.tables
        check_audit_folder(Path(folder), tables, overwrite)
        contents = {f"{name}.csv": as_csv(table) for name, table in tables.items()}
        contents["audit.html"] = self.page(title)
        names = [name for name, kind in FILES.items() if name in contents or kind.matches(Path(folder, name))]
        write_together({Path(folder, name): contents.get(name) for name in names})

    def page(self, title: str | None = None) -> bytes:
        """Return the content of ``audit.html``."""
        shown = self.redacted
        source = f" of {self.subject.source}" if self.subject.source else ""
        return pages.render(
            "audit",
            audit=shown,
            title=title or f"Fairness audit{source}",
            worst=shown.worst.to_dict("records"),
            overall=shown.overall.to_dict("records"),
            widest_gaps=_least_of_each_task(shown.tasks, -shown.tasks["gap"]),
            lowest_ratios=_least_of_each_task(shown.tasks, shown.tasks.filter(regex="_ratio$").min(axis=1)),
            tasks=_by_task(shown.tasks),
            groups=_by_task(shown.groups.assign(hidden=shown.groups["rows"].isna())),
            periods=_by_task(shown.periods),
            timeline=self.judged.timeline,
            drift=_by_task(shown.drift),
            rows_to_judge=ROWS_TO_JUDGE,
            has_partial_gap=lambda codes: has_partial_gap(codes.split(), self.bounds.criterion),
        )


def _least_of_each_task(tasks: pd.DataFrame, figure: pd.Series) -> dict[Any, dict[str, Any]]:
    rows = tasks.loc[figure.sort_values(kind="stable").index].drop_duplicates("task")
    return {row["task"]: row for row in rows.to_dict("records")}


def _by_task(table: pd.DataFrame) -> dict[Any, list[Any]]:
    records: dict[Any, list[Any]] = {}
    # "class" can be no attribute.
    for record in table.rename(columns={"class": "class_name"}).itertuples(index=False):
        records.setdefault(record.task, []).append(record)
    return records
