"""``fairmeta inspect``."""

import json
from typing import Any

from lightning_fairmeta.cli.config_parser import data_parser, parse_options
from lightning_fairmeta.cli.printing import with_flags
from lightning_fairmeta.data.inspection import inspect_table
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.tables.terminal import as_table

_MOST_TASKS = 60
_MOST_GROUPS_SHOWN = 6
_WITHOUT_COUNTS = ("task", "split", "rows", "support", "label_gap", "note")


def _as_text(found: dict[str, Any]) -> str:
    summary = f"{found['rows']['used']:,} of {found['rows']['read']:,} rows are used."
    if found["file"]:
        facts = ", ".join(f"{name}={fact!r}" for name, fact in found["file"].items())
        summary += f" Read with {facts}."
    return "\n\n".join(
        [
            summary,
            as_table(found["columns"]),
            f"{found['labels']['reading']} The gap in the labels is {found['label_gap']:.3f}.",
            as_table(found["groups"]),
            _table_of_tasks(found["tasks"], len(found["groups"])),
            "\n".join(f"Warning: {with_flags(remark)}" for remark in found["warnings"]) or "No warnings.",
        ]
    )


def _table_of_tasks(tasks: list[dict[str, Any]], num_groups: int) -> str:
    shown = tasks[:_MOST_TASKS]
    if num_groups > _MOST_GROUPS_SHOWN:
        shown = [{key: task[key] for key in _WITHOUT_COUNTS} for task in shown]
    if shown == tasks:
        return as_table(shown)
    return f"{as_table(shown)}\n--json has all {len(tasks):,} tasks with all their counts."


def run(arguments: list[str]) -> None:
    """Print how the table was read."""
    parser = data_parser("inspect", "Show how a table is read, before any training.")
    parser.add_argument("--json", action="store_true", help="Print all of it as JSON.")
    options, _ = parse_options(parser, arguments)
    found = inspect_table(EpisodicDataModule(**options["data"]))
    print(json.dumps(found, indent=1, allow_nan=False) if options["json"] else _as_text(found))
