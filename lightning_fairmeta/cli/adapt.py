"""``fairmeta adapt``."""

from pathlib import Path
from typing import Any

from lightning_fairmeta.cli.parser import Parser
from lightning_fairmeta.cli.printing import as_argument
from lightning_fairmeta.cli.resuming import only_checkpoint
from lightning_fairmeta.correction.forecast import CONFIDENCE
from lightning_fairmeta.errors import InputError, counted, quoted
from lightning_fairmeta.methods.catalogue import load_method
from lightning_fairmeta.outputs import check_no_input
from lightning_fairmeta.serving.adapted import AdaptedTasks
from lightning_fairmeta.serving.adapted_model import AdaptedModel
from lightning_fairmeta.serving.files import check_holds_only, files_of, saved_kind
from lightning_fairmeta.serving.folder import locked
from lightning_fairmeta.serving.loading import load


def run(arguments: list[str]) -> None:
    parser = Parser.of_command(adapt, skip={"rows", "each_task"})
    parser.add_argument("rows", nargs="?", help="The task's labelled rows, if it has any.")
    parser.add_argument(
        "--each_task",
        action="store_true",
        help="Give each task in the rows a model. Labels may be empty or absent. The folder's other tasks stay.",
    )
    parser.add_dialect()
    adapt(**parser.given(arguments[1:], names=["task"]))


def adapt(
    checkpoint: str,
    rows: str | None = None,
    *,
    out: Path,
    unlabelled: str | None = None,
    each_task: bool = False,
    task: list[str] | None = None,
    check: bool = True,
    overwrite: bool = False,
    **dialect: Any,
) -> None:
    """Give a new task its own model, or each of many.

    Args:
        checkpoint: One that fairmeta fit wrote, the folder of its run, or the folder of fairmeta correct.
        out: The folder for the model.
        unlabelled: More of the task's rows, with their group but no label.
        task: With --each_task, the column of the task, if it is not that of training.
        check: With false, adapt on rows that the checks refuse.
        overwrite: Also replace a model of another checkpoint or task, or anything else that was saved there.
    """
    if task and not each_task:
        raise InputError("--task names the column for --each_task. Give both, or neither.")
    check_no_input(files_of(out), files_of(checkpoint))
    check_holds_only(out, "tasks" if each_task else "model", overwrite)
    method = load(checkpoint) if saved_kind(checkpoint) == "correction" else load_method(only_checkpoint(checkpoint))
    if each_task:
        _merge(method.adapt_all(rows, unlabelled, task=task, check=check, **dialect), out, check, overwrite)
    else:
        _save(method.adapt(rows, unlabelled, check=check, **dialect), out, overwrite)
    print(f"  fairmeta predict {as_argument(out)} ROWS --out predictions.csv")


def _save(site: AdaptedModel, folder: Path, overwrite: bool) -> None:
    site.save(folder, overwrite=overwrite)
    if site.forecaster and site.forecaster.learned and not site.forecaster.has_unseen_group:
        print(site.forecaster.forecast(CONFIDENCE), end="\n\n")
    print(f"Saved. Check its gap on other rows, and predict, with:\n  fairmeta evaluate {as_argument(folder)} ROWS")


def _merge(sites: AdaptedTasks, folder: Path, check: bool, overwrite: bool) -> None:
    """Save, and keep the models of other tasks. Commands that update one folder take turns."""
    with locked(folder):
        try:
            earlier = load(folder) if saved_kind(folder) == AdaptedTasks.kind else None
            merged = earlier.updated_by(sites, check=check) if earlier else sites
        except InputError as error:
            if not overwrite:
                raise InputError(f"{error} To replace all that {folder} holds, give overwrite=True.") from error
            earlier = None
            merged = sites
        merged.save(folder, overwrite=overwrite)
    saved = {key: member.name for key, member in sites.tasks.items() if merged.tasks[key] is member}
    replaced = [name for key, name in saved.items() if earlier and key in earlier.tasks]
    sentences = [f"\nSaved {counted(len(saved), 'model')}."]
    if replaced:
        sentences.append(f"Replaced {quoted(replaced)}.")
    if len(merged) > len(saved):
        sentences.append(f"Kept {counted(len(merged) - len(saved), 'other')}.")
    print(*sentences, "Audit them on other rows, and predict, with:")
    print(f"  fairmeta audit {as_argument(folder)} ROWS --out audit")
