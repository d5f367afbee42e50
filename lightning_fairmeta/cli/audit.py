"""``fairmeta audit``. The audit of a table imports no torch."""

from inspect import signature
from pathlib import Path
from typing import Any, Literal

from lightning_fairmeta.auditing.decisions import audit
from lightning_fairmeta.auditing.result import FILES, Audit, check_audit_folder
from lightning_fairmeta.cli.parser import DIALECT, Parser
from lightning_fairmeta.cli.printing import as_argument, with_flags
from lightning_fairmeta.core.judge import NOT_MET
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.outputs import check_no_input

_NAMES = ("positive", "positive_target", "sensitive", "task", "person", "missing")
_STATUS_NOT_MET = 3


def run(arguments: list[str]) -> None:
    """Print the finding and the notes, and write the page and the tables."""
    parser = Parser(prog="fairmeta audit", description="Judge decisions at each task, for each protected column.")
    parser.add_argument("source", type=str, help="A table of decisions, or a folder that fairmeta adapt wrote.")
    parser.add_argument(
        "rows", nargs="?", help="After a folder, rows for its models to decide on. Without, its history."
    )
    parser.add_argument("--out", type=Path, help="The folder for the page and the tables. By default audit.")
    parser.add_argument("--title", type=str, help="The title of the page.")
    parser.add_argument("--overwrite", type=bool, help="Also replace files there that are not an audit's.")
    parser.add_argument("--check", type=bool, help="With false, trust odd values and rows that predict would refuse.")
    parser.add_argument(
        "--fail_on", type=Literal["not_met"], help="Exit with status 3 on that verdict, also a recent one."
    )
    parser.add_function_arguments(audit, as_group=False, skip={"table", "check", *DIALECT})
    parser.add_dialect()
    options = parser.given(arguments[1:], _NAMES)
    source = options.pop("source")
    rows = options.pop("rows", None)
    title = options.pop("title", None)
    out = options.pop("out", Path("audit"))
    overwrite = options.pop("overwrite", False)
    fail_on = options.pop("fail_on", None)

    is_history = rows is None and Path(source, "model.json").is_file()
    optional = {"drift": rows is not None, "periods": is_history or "period" in options}
    check_no_input([out / name for name in FILES], [rows or source])
    check_audit_folder(out, [name for name, is_written in optional.items() if is_written], overwrite)
    if is_history:
        result = _audit_record(source, options)
    elif rows is None:
        result = audit(source, **options)
    else:
        result = _audit_models(source, rows, options)
    for line in str(result).splitlines():
        print(with_flags(line, "audit"))
    result.save(out, title, overwrite=overwrite)
    print(f"\nWrote {as_argument(out / 'audit.html')}, and its tables as CSV.")
    if fail_on and result.verdict == NOT_MET:
        raise SystemExit(_STATUS_NOT_MET)


def _audit_record(folder: str, options: dict[str, Any]) -> Audit:
    from lightning_fairmeta.serving.adapted import AdaptedTasks
    from lightning_fairmeta.serving.loading import load_for_history

    models = load_for_history(folder)
    if not isinstance(models, AdaptedTasks) or not len(models.record):
        raise InputError(
            f"{folder} has no record of decisions, which fairmeta update makes. Give the rows for its models to "
            f"decide on instead: fairmeta audit {as_argument(folder)} ROWS."
        )
    for name in options:
        if name not in signature(models.history).parameters:
            raise InputError(f"--{name} is for a table of rows. The record knows its own columns and capacities.")
    return models.history(**options)


def _audit_models(folder: str, rows: str, options: dict[str, Any]) -> Audit:
    from lightning_fairmeta.serving.loading import load_adapted

    if options.keys() & {"period", "window"}:
        raise InputError(
            "With rows, today's rules would decide anew, which says nothing of past periods. Leave out the rows for "
            "the recorded history, or audit the log of decisions: fairmeta audit LOG --period COLUMN."
        )
    models = load_adapted(folder)
    for name in options:
        if name not in DIALECT and name not in signature(models.audit).parameters:
            raise InputError(f"--{name} is for a table of decisions. Saved models know their own columns.")
    return models.audit(rows, **options)
