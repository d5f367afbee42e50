"""``fairmeta export``."""

from pathlib import Path

from lightning_fairmeta.cli.parser import PlainParser
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.serving.loading import choose_one, load_adapted


def run(arguments: list[str]) -> None:
    """Write one task's model as ONNX."""
    parser = PlainParser(
        prog="fairmeta export", description="Write a model as one ONNX file, from columns to decisions."
    )
    parser.add_argument("model", metavar="DIR", help="a folder that fairmeta adapt wrote")
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="the file to write, such as site.onnx")
    parser.add_argument("--task", metavar="NAME", help="whose model, if the folder holds those of many tasks")
    options = parser.parse_args(arguments[1:])
    if options.out.is_dir() or (options.out.exists() and options.out.suffix.lower() != ".onnx"):
        raise InputError(f"--out {options.out} exists and is no ONNX file. Choose a name that ends in .onnx.")
    choose_one(load_adapted(options.model), options.model, options.task).export_onnx(options.out)
    print(f"Wrote {options.out}.")
