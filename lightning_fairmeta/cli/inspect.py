"""``fairmeta inspect``."""

import json
from typing import Any

from lightning_fairmeta.cli.config_parser import data_parser, parse_options
from lightning_fairmeta.cli.printing import with_flags
from lightning_fairmeta.data.inspection import inspect_table
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.tables.terminal import as_table

_MOST_TASKS, _MOST_GROUPS_SHOWN = 60, 6


def _as_text(found: dict[str, Any]) -> str:
    rows, tasks = found["rows"], found["tasks"]
    facts = ", ".join(f"{name}={fact!r}" for name, fact in found["file"].items())
    if len(found["groups"]) > _MOST_GROUPS_SHOWN:
        tasks = [
            {key: task[key] for key in ("task", "split", "rows", "support", "label_gap", "note")} for task in tasks
        ]
    shortened = len(tasks) > _MOST_TASKS or len(found["groups"]) > _MOST_GROUPS_SHOWN
    return "\n\n".join(
        [
            f"{rows['used']:,} of {rows['read']:,} rows are used." + (f" Read with {facts}." if facts else ""),
            as_table(found["columns"]),
            f"{found['labels']['reading']} The gap in the labels is {found['label_gap']:.3f}.",
            as_table(found["groups"]),
            as_table(tasks[:_MOST_TASKS]) + f"\n--json has all {len(tasks):,} tasks with all their counts." * shortened,
            "\n".join(f"Warning: {with_flags(remark)}" for remark in found["warnings"]) or "No warnings.",
        ]
    )


def run(arguments: list[str]) -> None:
    """Print how the table was read."""
    parser = data_parser("inspect", "Show how a table is read, before any training.")
    parser.add_argument("--json", action="store_true", help="print all of it as JSON")
    options, _ = parse_options(parser, arguments)
    found = inspect_table(EpisodicDataModule(**options["data"]))
    print(json.dumps(found, indent=1, allow_nan=False) if options["json"] else _as_text(found))
