"""Opens whichever kind of thing was saved."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.serving.adapted import AdaptedTasks
from lightning_fairmeta.serving.adapted_model import AdaptedModel
from lightning_fairmeta.serving.files import read_model
from lightning_fairmeta.serving.folder import Stored
from lightning_fairmeta.serving.lineage import Lineage
from lightning_fairmeta.serving.snapshots import from_snapshot


def load(
    folder: str | PathLike[str],
    network: nn.Module | None = None,
    *,
    estimator: Any = None,
    encoder: nn.Module | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    version: str | None = None,
) -> Any:
    """Open a saved `AdaptedModel`, `AdaptedTasks` or `TaskCorrection`. No code is run from its files.

    Args:
        network: Needed where the method had a network of your own. Only its architecture is used.
        estimator: Needed where the correction had one: its ``estimator_``. One that scores otherwise is refused.
        encoder: Needed where the method had one. One with other weights is refused.
        collate_fn: Needed where that of training did more than pad the encoder's items.
        version: One of the `AdaptedTasks.versions` of the folder. Those rules come with the whole record.
    """
    read = read_model(Path(folder))
    if read.description["kind"] == "correction":
        if version is not None:
            raise InputError(f"{folder} holds a correction for all tasks, which has no versions. Leave out version=.")
        # It brings scikit-learn, which a model that only predicts does not need.
        from lightning_fairmeta.serving.task_correction import TaskCorrection

        return TaskCorrection.from_files(read.description, read.tensors, estimator)
    model: AdaptedModel | AdaptedTasks
    try:
        if read.description["kind"] == AdaptedTasks.kind:
            model = tasks_in(Stored.of(Path(folder), read), network, version)
        else:
            model = AdaptedModel.from_files(read.description, read.tensors, network)
    except RuntimeError as error:
        raise InputError(f"The given network is not the one that was saved in {folder}. {error}") from error
    if isinstance(model, AdaptedModel) and version not in (None, model.version):
        raise InputError(
            f"{folder} holds the model of one task, of version {model.version!r} and not {version!r}. Only a folder "
            "of the models from adapt_all keeps earlier versions."
        )
    model.schema = model.schema.with_estimator(estimator).with_embedder(encoder, collate_fn)
    return model


def tasks_in(stored: Stored, network: nn.Module | None = None, version: str | None = None) -> AdaptedTasks:
    """Build the models of a folder of many tasks, by default the current ones."""
    description, tensors = stored.model if version is None else from_snapshot(stored.snapshot(stored.find(version)))
    models = AdaptedTasks.from_files(description, dict(tensors), network)
    models.record = stored.record
    models.lineage = Lineage((stored.revisions[-1].id,), tuple(stored.revisions))
    return models


def load_adapted(folder: str | PathLike[str]) -> AdaptedModel | AdaptedTasks:
    """Open what can predict, and refuse anything else."""
    if not isinstance(model := load(folder), AdaptedModel | AdaptedTasks):
        raise InputError(f"{folder} holds a correction for all tasks. Give a task its model with fairmeta adapt first.")
    return model


def load_for_history(folder: str | PathLike[str]) -> AdaptedModel | AdaptedTasks:
    """Open models for their record, which scores no row and so needs no estimator."""
    read = read_model(Path(folder))
    if read.description["kind"] != AdaptedTasks.kind:
        return load_adapted(folder)
    return tasks_in(Stored.of(Path(folder), read))


def choose_one(loaded: AdaptedModel | AdaptedTasks, folder: str | PathLike[str], task: str | None) -> AdaptedModel:
    """Return the model of one task. A command names that task where the folder holds several."""
    if isinstance(loaded, AdaptedModel):
        if task is not None:
            raise InputError(f"{folder} holds the model of one task. Leave out --task.")
        return loaded
    if task not in loaded and (task is not None or len(loaded) > 1):
        absent = "" if task is None else f", and none of {task!r}"
        raise InputError(f"{folder} holds the models of {quoted(loaded)}{absent}. Name one of them with --task.")
    return loaded[next(iter(loaded)) if task is None else task]
