"""What an audit found: its tables, its finding in words, and its files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pandas as pd

from lightning_fairmeta import pages
from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.auditing.bounds import ROWS_TO_JUDGE, UNDECIDED, WORST_FIRST, Bounds
from lightning_fairmeta.errors import InputError, counted, quoted
from lightning_fairmeta.tables.spreadsheet import as_csv

DRIFT_COLUMNS = ["task", "column", "rows_that", "share_before", "share_now", "rows_before", "rows_now"]


class Subject(NamedTuple):
    """What was audited: the file's name if it has one, what the decision is, the task's columns, and the gap's unit."""

    source: str
    selected: str
    task_columns: Sequence[Any]
    unit: float = 1.0


@dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """The result of an audit. Printing it gives the finding in words.

    Attributes:
        groups: A row for each task, attribute and group that has rows.
        tasks: A row for each task and attribute, with its ``verdict`` and ``cautions``.
        notes: What concerns the whole audit, such as rows that were left out.
        drift: A row for each task and column that has moved since its model adapted.
        drift_checked: The number of tasks that were checked for that. None for a table of decisions.
        adapt_again: The tasks that have moved, and those that have no model of their own.
    """

    groups: pd.DataFrame
    tasks: pd.DataFrame
    bounds: Bounds
    subject: Subject
    notes: list[str]
    drift: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=DRIFT_COLUMNS))
    drift_checked: int | None = None
    adapt_again: list[Any] = field(default_factory=list)
    wording: ClassVar[str] = "selections"

    @cached_property
    def worst(self) -> pd.DataFrame:
        """Each task's worst row of ``tasks``, the worst first: by verdict, and then by the strength of the evidence."""
        tasks, excess = self.tasks, self.bounds.excess
        keys = {
            "verdict": tasks["verdict"].map(WORST_FIRST.index),
            "certain": -excess(tasks["gap_low"], tasks.get("impact_ratio_high")),
            "measured": -excess(tasks["gap"], tasks.get("impact_ratio")),
        }
        return tasks.loc[pd.DataFrame(keys).sort_values(list(keys), kind="stable").index].drop_duplicates("task")

    @property
    def finding(self) -> list[str]:
        """The finding, as sentences."""
        worst, excess = self.worst, self.bounds.excess
        failed, undecided, met = (worst[worst["verdict"] == verdict] for verdict in WORST_FIRST)
        beyond = self.tasks["task"][excess(self.tasks["gap"], self.tasks.get("impact_ratio")) > 0]

        def where(tasks: pd.DataFrame) -> str:
            if not self.subject.task_columns:
                return ""
            return f" at {len(tasks):,} of {counted(len(worst), 'task')} ({quoted(tasks['task'], 5)})"

        sentences = [f"A bound is not met{where(failed)}.", self._clearest(failed.iloc[0])] if len(failed) else []
        if len(undecided):
            sentences.append(f"There is {UNDECIDED}{where(undecided)}, which is no sign of fairness.")
            if suspects := undecided["task"].isin(beyond).sum():
                at = f"At {suspects:,} of those" if len(undecided) > 1 else "There"
                sentences.append(f"{at} a measured figure is beyond a bound, though chance could explain it.")
        sentences += [f"Every bound is met{where(met)}."] * bool(len(met))
        if doubted := self.tasks["task"][
            self.tasks["task"].isin(met["task"]) & (self.tasks["cautions"] != "")
        ].nunique():
            which = f"{doubted:,} of those" if len(met) > 1 else "That verdict"
            sentences.append(f"{which} should be read with the cautions, on the page or in the table of tasks.")
        if len(self.drift):
            moved = self.drift.groupby("task", sort=False)["column"].agg(lambda columns: quoted(columns, 3))
            listed = [f"{quoted([task])} in {columns}" for task, columns in moved.head(5).items()]
            more = f"; and {len(moved) - 5:,} more" * (len(moved) > 5)
            sentences.append(f"Rows have changed since their model adapted: {'; '.join(listed)}{more}.")
        return sentences + [f"Adapt again: {quoted(self.adapt_again)}."] * bool(self.adapt_again)

    def _clearest(self, row: pd.Series) -> str:
        groups = self.groups[(self.groups["task"] == row["task"]) & (self.groups["attribute"] == row["attribute"])]
        at = f" at {quoted([row['task']])}," * bool(self.subject.task_columns)
        return f"The clearest case is{at} by {row['attribute']}: {self._apart(groups)}."

    def _apart(self, groups: pd.DataFrame) -> str:
        low, high = self._surest(groups, "selection_rate")
        return (
            f"{low['selection_rate']:.1%} of {quoted([low['group']])} were selected, and {high['selection_rate']:.1%} "
            f"of {quoted([high['group']])}"
        )

    @staticmethod
    def _surest(groups: pd.DataFrame, figure: str) -> tuple[Any, Any]:
        """Give the two groups that are most surely apart. The extremes may be those of tiny groups."""
        return groups.loc[groups[f"{figure}_high"].idxmin()], groups.loc[groups[f"{figure}_low"].idxmax()]

    def __repr__(self) -> str:
        return "\n".join([f"Bounds: {self.bounds}.", *self.finding, *(f"Note: {note}" for note in self.notes)])

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables by name, with ``drift`` only where it could be checked."""
        return {"groups": self.groups, "tasks": self.tasks} | (
            {} if self.drift_checked is None else {"drift": self.drift}
        )

    def save(self, folder: str | PathLike[str]) -> None:
        """Write ``audit.html``, which needs no network, and the tables as CSV. They replace an earlier audit's."""
        folder = Path(folder)
        if folder.is_file():
            raise InputError(f"{folder} is a file. Give a folder for the audit's page and tables.")
        files = {folder / f"{name}.csv": as_csv(table) for name, table in self.tables.items()}
        if foreign := [path for path, content in files.items() if path.exists() and not _begins_as(path, content)]:
            raise InputError(f"{foreign[0]} exists and is not from an audit. Choose another folder.")
        for path, content in (files | {folder / "audit.html": self.page()}).items():
            with atomic_write(path) as file:
                file.write(content)
        if (stale := folder / "drift.csv") not in files and stale.exists() and _begins_as(stale, as_csv(self.drift)):
            stale.unlink()

    def page(self) -> bytes:
        """Give the content of ``audit.html``."""

        def by_task(table: pd.DataFrame) -> dict[Any, list[dict[str, Any]]]:
            records: dict[Any, list[dict[str, Any]]] = {}
            for record in table.to_dict("records"):
                records.setdefault(record["task"], []).append(record)
            return records

        return pages.render(
            "audit",
            audit=self,
            worst=self.worst.to_dict("records"),
            rows=int((self.worst["rows"] + self.worst["unknown_rows"]).sum()),
            attributes=list(self.tasks["attribute"].unique()),
            labelled="labelled_rows" in self.groups,
            rows_to_judge=ROWS_TO_JUDGE,
            **{name: by_task(getattr(self, name)) for name in ("groups", "tasks", "drift")},
        )


def _begins_as(path: Path, table: bytes) -> bool:
    """Say whether a file has a table's first three columns."""
    start = b",".join(table.split(b",", 3)[:3])
    with path.open("rb") as file:
        return file.read(len(start)) == start
