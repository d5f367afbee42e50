"""``fairmeta adapt``."""

from pathlib import Path

from filelock import FileLock

from lightning_fairmeta.cli.parser import PlainParser, add_names, parse_with_dialect
from lightning_fairmeta.cli.printing import as_argument
from lightning_fairmeta.cli.resuming import only_checkpoint
from lightning_fairmeta.correction.forecast import CONFIDENCE
from lightning_fairmeta.errors import InputError, counted, quoted
from lightning_fairmeta.methods.catalogue import load_method
from lightning_fairmeta.serving.adapted_tasks import AdaptedTasks
from lightning_fairmeta.serving.loading import check_holds_only, load, saved_kind
from lightning_fairmeta.serving.model import AdaptedModel


def run(arguments: list[str]) -> None:
    """Adapt a checkpoint or a correction to one task's rows or to many's, and save the result."""
    parser = PlainParser(prog="fairmeta adapt", description="Give a new task its own model, or each of many.")
    parser.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="one that fairmeta fit wrote, a folder with just one, or that of fairmeta correct",
    )
    parser.add_argument("rows", metavar="ROWS", nargs="?", help="the task's labelled rows, if it has any")
    parser.add_argument("--unlabelled", metavar="ROWS", help="more of its rows, with their group but no label")
    parser.add_argument("--out", metavar="DIR", required=True, help="the folder for the model")
    parser.add_argument(
        "--each_task",
        action="store_true",
        help="give each task in ROWS a model; labels may be empty or absent, and other tasks in DIR are kept",
    )
    add_names(parser, "--task", "with --each_task, the column of the task, if it is not that of training")
    options, dialect = parse_with_dialect(parser, arguments[1:])
    if options.task and not options.each_task:
        raise InputError("--task names the column for --each_task. Give both, or neither.")

    check_holds_only(options.out, "tasks" if options.each_task else "model")
    source, given = options.checkpoint, (options.rows, options.unlabelled)
    method = load(source) if saved_kind(source) == "correction" else load_method(only_checkpoint(source))
    if options.each_task:
        _merge(method.adapt_all(*given, task=options.task, **dialect), Path(options.out))
    else:
        _save(method.adapt(*given, **dialect), options.out)
    print(f"  fairmeta predict {as_argument(options.out)} ROWS --out predictions.csv")


def _save(site: AdaptedModel, folder: str) -> None:
    site.save(folder)
    if site.forecaster and site.forecaster.learned:
        print(site.forecaster.forecast(CONFIDENCE), end="\n\n")
    print(f"Saved. Check its gap on other rows, and predict, with:\n  fairmeta evaluate {as_argument(folder)} ROWS")


def _merge(sites: AdaptedTasks, folder: Path) -> None:
    """Save, and keep the models of other tasks. Commands that update one folder take turns."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        earlier = load(folder) if saved_kind(folder) else None
        (merged := earlier.updated_by(sites) if earlier else sites).save(folder)
    saved = {key: member.name for key, member in sites.members.items() if merged.members[key] is member}
    replaced = [name for key, name in saved.items() if earlier and key in earlier.members]
    changes = f" Replaced {quoted(replaced)}." * bool(replaced)
    changes += f" Kept {counted(len(merged) - len(saved), 'other')}." * (len(merged) > len(saved))
    print(f"\nSaved {counted(len(saved), 'model')}.{changes} Audit them on other rows, and predict, with:")
    print(f"  fairmeta audit {as_argument(folder)} ROWS --out audit")
