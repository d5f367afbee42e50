"""``fairmeta adapt``."""

from pathlib import Path

from lightning_fairmeta.cli.parser import PlainParser, parse_with_dialect
from lightning_fairmeta.cli.printing import as_argument
from lightning_fairmeta.cli.resuming import only_checkpoint
from lightning_fairmeta.correction.forecast import CONFIDENCE
from lightning_fairmeta.deploy.loading import holds_correction, load
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.methods.catalogue import load_method


def run(arguments: list[str]) -> None:
    """Adapt a checkpoint or a correction to a task's rows, and save the model."""
    parser = PlainParser(prog="fairmeta adapt", description="Give a new task its own model.")
    parser.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="one that fairmeta fit wrote, a folder with just one, or that of fairmeta correct",
    )
    parser.add_argument("rows", metavar="ROWS", nargs="?", help="the task's labelled rows, if it has any")
    parser.add_argument("--unlabelled", metavar="ROWS", help="more of its rows, with their group but no label")
    parser.add_argument("--out", metavar="DIR", required=True, help="the folder for the model")
    options, dialect = parse_with_dialect(parser, arguments[1:])

    if holds_correction(Path(options.out)):
        raise InputError(f"--out {options.out} holds a correction for all tasks, which would be lost. Choose another.")
    source = options.checkpoint
    method = load(source) if holds_correction(Path(source)) else load_method(only_checkpoint(source))
    site = method.adapt(options.rows, options.unlabelled, **dialect)
    site.save(options.out)
    if site.forecaster and site.forecaster.learned:
        print(site.forecaster.forecast(CONFIDENCE), end="\n\n")
    folder = as_argument(options.out)
    print(f"Saved. Check its gap on other labelled rows, and predict, with:\n  fairmeta evaluate {folder} ROWS")
    print(f"  fairmeta predict {folder} ROWS --out predictions.csv")
