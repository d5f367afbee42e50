"""``fairmeta export``."""

from pathlib import Path

from lightning_fairmeta.cli.parser import Parser
from lightning_fairmeta.outputs import check_no_input
from lightning_fairmeta.serving.files import files_of
from lightning_fairmeta.serving.loading import choose_one, load_adapted


def run(arguments: list[str]) -> None:
    export(**Parser.of_command(export).given(arguments[1:]))


def export(folder: str, *, out: Path, task: str | None = None, overwrite: bool = False) -> None:
    """Write a model as one ONNX file, from columns to decisions.

    Args:
        folder: A folder that fairmeta adapt wrote.
        out: The file to write, such as site.onnx.
        task: Whose model, if the folder holds those of many tasks.
        overwrite: Also replace a file that is not an earlier export.
    """
    check_no_input([out], files_of(folder))
    choose_one(load_adapted(folder), folder, task).export_onnx(out, overwrite=overwrite)
    print(f"Wrote {out}.")
