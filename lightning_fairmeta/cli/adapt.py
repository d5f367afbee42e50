"""``fairmeta adapt``."""

from lightning_fairmeta.cli.parser import PlainParser, parse_with_dialect
from lightning_fairmeta.cli.printing import as_argument
from lightning_fairmeta.cli.resuming import only_checkpoint
from lightning_fairmeta.methods.catalogue import load_method


def run(arguments: list[str]) -> None:
    """Adapt a checkpoint to a task's rows, and save the model."""
    parser = PlainParser(prog="fairmeta adapt", description="Give a new task its own model.")
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="one that fairmeta fit wrote, or a folder with just one"
    )
    parser.add_argument("rows", metavar="ROWS", help="the task's labelled rows")
    parser.add_argument("--unlabelled", metavar="ROWS", help="more of its rows, with their group but no label")
    parser.add_argument("--out", metavar="DIR", required=True, help="the folder for the model")
    options, dialect = parse_with_dialect(parser, arguments[1:])

    method = load_method(only_checkpoint(options.checkpoint))
    method.adapt(options.rows, options.unlabelled, **dialect).save(options.out)
    folder = as_argument(options.out)
    print(f"Saved. Check its gap on other labelled rows, and predict, with:\n  fairmeta evaluate {folder} ROWS")
    print(f"  fairmeta predict {folder} ROWS --out predictions.csv")
