"""``fairmeta export``."""

from pathlib import Path

from lightning_fairmeta.cli.parser import Parser
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.serving.loading import choose_one, load_adapted


def run(arguments: list[str]) -> None:
    export(**Parser.of_command(export).given(arguments[1:]))


def export(folder: str, *, out: Path, task: str | None = None) -> None:
    """Write a model as one ONNX file, from columns to decisions.

    Args:
        folder: A folder that fairmeta adapt wrote.
        out: The file to write, such as site.onnx.
        task: Whose model, if the folder holds those of many tasks.
    """
    if out.is_dir() or (out.exists() and out.suffix.lower() != ".onnx"):
        raise InputError(f"--out {out} exists and is no ONNX file. Choose a name that ends in .onnx.")
    choose_one(load_adapted(folder), folder, task).export_onnx(out)
    print(f"Wrote {out}.")
