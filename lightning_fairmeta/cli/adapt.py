"""``fairmeta adapt``."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lightning_fairmeta.cli.parser import Parser
from lightning_fairmeta.cli.printing import as_argument
from lightning_fairmeta.cli.resuming import only_checkpoint
from lightning_fairmeta.cli.spelling import capacities_in
from lightning_fairmeta.core.capacities import read_capacities
from lightning_fairmeta.core.codebook import code_tasks
from lightning_fairmeta.correction.forecast import CONFIDENCE
from lightning_fairmeta.errors import InputError, counted, quoted, warn
from lightning_fairmeta.methods.catalogue import load_method
from lightning_fairmeta.outputs import check_no_input
from lightning_fairmeta.serving.adapted import AdaptedTasks
from lightning_fairmeta.serving.adapted_model import AdaptedModel
from lightning_fairmeta.serving.files import check_holds_only, files_of, saved_kind
from lightning_fairmeta.serving.folder import locked
from lightning_fairmeta.serving.loading import load
from lightning_fairmeta.serving.rows import read_for
from lightning_fairmeta.tables.dialect import Dialect
from lightning_fairmeta.tables.formats import with_index_as_columns


def run(arguments: list[str]) -> None:
    parser = Parser.of_command(adapt, skip={"rows", "each_task", "capacity"})
    parser.add_argument("rows", nargs="?", help="The task's labelled rows, if it has any.")
    parser.add_argument(
        "--each_task",
        action="store_true",
        help="Give each task in the rows a model. Labels may be empty or absent. The folder's other tasks stay.",
    )
    parser.add_argument(
        "--capacity",
        help="The share to select: 0.15, or with --each_task '{north: 0.15, south: 0.25}'. A task that is adapted "
        "again keeps its own, unless you give another or none.",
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
    capacity: str | None = None,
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
        overwrite: Also replace a model of another checkpoint or task, or anything else there but a record.
    """
    if task and not each_task:
        raise InputError("--task names the column for --each_task. Give both, or neither.")
    given = capacities_in(capacity)
    check_no_input(files_of(out), files_of(checkpoint))
    check_holds_only(out, "tasks" if each_task else "model", overwrite)
    is_correction = saved_kind(checkpoint) == "correction"
    method = load(checkpoint) if is_correction else load_method(only_checkpoint(checkpoint))
    has_correction = is_correction or method.architecture.corrected
    keeps_capacities = has_correction and (capacity is None or isinstance(given, dict))
    if each_task:
        # No update may change a capacity between reading it and saving.
        with locked(out) if saved_kind(out) == AdaptedTasks.kind else nullcontext():
            if keeps_capacities:
                given = _with_own_capacities(given, out, [rows, unlabelled], task, Dialect(**dialect))
            sites = method.adapt_all(rows, unlabelled, task=task, capacity=given, check=check, **dialect)
            _merge(sites, out, check, overwrite)
    else:
        earlier = _capacity_of(_readable(out)) if capacity is None else None
        # With overwrite, the earlier model may be of another task.
        if earlier and keeps_capacities and not overwrite:
            given = earlier
        site = method.adapt(rows, unlabelled, capacity=given, check=check, **dialect)
        _save(site, out, overwrite)
        if earlier not in (None, _capacity_of(site)):
            warn(f"The model that was replaced had a capacity of {earlier}. To keep it, adapt again with capacity=.")
    print(f"  fairmeta predict {as_argument(out)} ROWS --out predictions.csv")


def _readable(folder: Path) -> Any:
    """Return what a folder holds, or None. Saving says what is wrong with one that cannot be opened."""
    try:
        return load(folder)
    except InputError:
        return None


def _capacity_of(site: Any) -> float | None:
    return site.forecaster.aim.capacity if isinstance(site, AdaptedModel) and site.forecaster else None


def _with_own_capacities(
    given: Any, folder: Path, tables: list[str | None], task: list[str] | None, dialect: Dialect
) -> Any:
    """Return the given capacities, and that of each other task in the tables that has its own in a folder."""
    earlier = _readable(folder)
    if not isinstance(earlier, AdaptedTasks) or not earlier.own_capacities:
        return given
    if task and not earlier.seen.has_columns(task):
        return given
    named: dict[str, Any] = {}
    for table in filter(None, tables):
        cells = with_index_as_columns(read_for(earlier.schema, table, dialect).cells)
        columns = earlier.seen.columns_among(cells.columns)
        if not columns:
            return given
        tasks = code_tasks(cells, columns)
        named |= zip(tasks.keys, tasks.names, strict=True)
    shares = earlier.own_capacities | read_capacities(given, named)
    return {name: shares.get(key) for key, name in named.items()}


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
                raise InputError(f"{error} To replace all the models in {folder}, give overwrite=True.") from error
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
    sentences.append(f"The rules have version {merged.version}.")
    print(*sentences, "Audit them on other rows, and predict, with:")
    print(f"  fairmeta audit {as_argument(folder)} ROWS --out audit")
