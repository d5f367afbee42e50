"""``fairmeta update``."""

import warnings
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_fairmeta.auditing.periods import period_name
from lightning_fairmeta.cli.parser import Parser
from lightning_fairmeta.cli.predictions import PREDICTION, as_predictions
from lightning_fairmeta.cli.printing import as_argument, with_flags
from lightning_fairmeta.cli.spelling import capacities_in
from lightning_fairmeta.core.codebook import code_tasks, normalise
from lightning_fairmeta.errors import InputError, counted, quoted
from lightning_fairmeta.serving.adapted import AdaptedTasks
from lightning_fairmeta.serving.folder import editing
from lightning_fairmeta.serving.loading import tasks_in
from lightning_fairmeta.serving.rows import read_for
from lightning_fairmeta.tables.dialect import Dialect

_MOST_CAUTIONS = 20


def run(arguments: list[str]) -> None:
    parser = Parser.of_command(update, skip={"period", "decision", "capacity"})
    # Without a type, a value stays as it was typed.
    parser.add_argument("--period", required=True, help="The period's name, such as 2027-01.")
    parser.add_argument(
        "--decision",
        help="The column of the decisions that were made. By default prediction in the output of fairmeta predict, "
        "and otherwise the models' own.",
    )
    parser.add_argument("--capacity", help="The share to select from now on: 0.15, or '{north: 0.15, south: 0.25}'.")
    parser.add_dialect()
    update(**parser.given(arguments[1:]))


def update(
    folder: Path,
    rows: Path,
    *,
    period: str,
    decision: str | None = None,
    window: int | None = None,
    capacity: str | None = None,
    check: bool = True,
    overwrite: bool = False,
    **dialect: Any,
) -> None:
    """Record a period's decisions, and steer each task's rule. Commands that change one folder take turns.

    Args:
        folder: A folder that fairmeta adapt --each_task wrote.
        rows: The people who were decided on, with their task and group.
        window: Hold the gap of the last so many periods, and not that of all so far.
        check: With false, record rows that the checks refuse.
        overwrite: Replace the counts of a period that is already recorded.
    """
    capacities = capacities_in(capacity)
    name = period_name(period)
    with editing(folder) as stored:
        earlier = tasks_in(stored)
        table = read_for(earlier.schema, rows, Dialect(**dialect))
        predictions = as_predictions(table.cells, earlier.schema.label_type)
        if predictions is not None:
            _check_kept(earlier, predictions, rows)
            table = table._replace(cells=predictions)
            decision = decision or PREDICTION
        with warnings.catch_warnings(record=True) as caught:
            sites = earlier.update(
                table, period, decision, window=window, capacity=capacities, check=check, overwrite=overwrite
            )
        tasks = code_tasks(table.cells, sites.task_columns_in(table.cells))
        sites.save(folder, overwrite=overwrite)

    cautions = _tasks_by_caution(sites, tasks.keys)
    shown = tuple(cautions)[:_MOST_CAUTIONS]
    for warning in caught:
        # The cautions are printed below, with their tasks.
        if not str(warning.message).endswith(shown):
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
    print(f"Recorded {name!r}: {counted((tasks.codes >= 0).sum(), 'row')} at {counted(len(tasks.keys), 'task')}.")
    if decision in (None, PREDICTION):
        print("The decisions are the models' own. Where people made others, name their column with --decision.")
    if sites.version == earlier.version:
        print(f"No rule has changed, so the version is still {sites.version}.")
    else:
        print(f"The rules now have version {sites.version}, after {earlier.version}.")
    for caution in shown:
        print(with_flags(f"Caution at {quoted(cautions[caution], 5)}: {caution}", "update"))
    if len(cautions) > len(shown):
        print(f"The summary of the loaded models has {counted(len(cautions) - len(shown), 'more caution')}.")
    print(f"Judge all recorded decisions with:\n  fairmeta audit {as_argument(folder)} --out audit")


def _check_kept(sites: AdaptedTasks, cells: pd.DataFrame, rows: Path) -> None:
    """Refuse predictions that do not say whose they are."""
    headers = set(map(normalise, cells.columns))
    if not sites.seen.columns_among(cells.columns) or not headers >= set(map(normalise, sites.schema.sensitive)):
        needed = ",".join([*sites.seen.columns, *sites.schema.sensitive])
        raise InputError(
            f"The record counts by task and group, which {rows.name} lacks. "
            f"Run fairmeta predict with --keep {as_argument(f'[{needed}]')}."
        )


def _tasks_by_caution(sites: AdaptedTasks, keys: list[str]) -> dict[str, list[Any]]:
    """Return the distinct cautions of some tasks, with the names of those that have each."""
    having: dict[str, list[Any]] = {}
    for task in map(sites.task_for, keys):
        for caution in task.cautions:
            having.setdefault(caution, []).append(task.name)
    return having
