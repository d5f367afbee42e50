"""``fairmeta audit``. That of a table imports no torch."""

from inspect import signature
from pathlib import Path
from typing import Any

from lightning_fairmeta.auditing.decisions import audit
from lightning_fairmeta.auditing.result import FILES, Audit, check_audit_folder
from lightning_fairmeta.cli.parser import DIALECT, Parser
from lightning_fairmeta.cli.printing import as_argument, with_flags
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.outputs import check_no_input

_NAMES = ("positive", "positive_target", "sensitive", "task", "person", "missing")


def run(arguments: list[str]) -> None:
    """Print the finding and the notes, and write the page and the tables."""
    parser = Parser(prog="fairmeta audit", description="Judge decisions at each task, for each protected column.")
    parser.add_argument("source", type=str, help="A table of decisions, or a folder that fairmeta adapt wrote.")
    parser.add_argument("rows", nargs="?", help="After a folder, the rows for its models to decide on.")
    parser.add_argument("--out", type=Path, help="The folder for the page and the tables. By default audit.")
    parser.add_argument("--title", type=str, help="The title of the page.")
    parser.add_argument("--overwrite", type=bool, help="Also replace files there that are not an audit's.")
    parser.add_argument("--check", type=bool, help="With false, trust odd values and rows that predict would refuse.")
    parser.add_function_arguments(audit, as_group=False, skip={"table", "check", *DIALECT})
    parser.add_dialect()
    options = parser.given(arguments[1:], _NAMES)
    source = options.pop("source")
    rows = options.pop("rows", None)
    title = options.pop("title", None)
    out = options.pop("out", Path("audit"))
    overwrite = options.pop("overwrite", False)

    if rows is None and Path(source, "model.json").is_file():
        raise InputError(f"Give the rows for the models to decide on: fairmeta audit {as_argument(source)} ROWS.")
    check_no_input([out / name for name in FILES], [rows or source])
    check_audit_folder(out, with_drift=rows is not None, overwrite=overwrite)
    result = audit(source, **options) if rows is None else _audit_models(source, rows, options)
    for line in str(result).splitlines():
        print(with_flags(line, "audit"))
    result.save(out, title, overwrite=overwrite)
    print(f"\nWrote {as_argument(out / 'audit.html')}, and its tables as CSV.")


def _audit_models(folder: str, rows: str, options: dict[str, Any]) -> Audit:
    from lightning_fairmeta.serving.loading import load_adapted

    models = load_adapted(folder)
    for name in options:
        if name not in DIALECT and name not in signature(models.audit).parameters:
            raise InputError(f"--{name} is for a table of decisions. Saved models know their own columns.")
    return models.audit(rows, **options)
