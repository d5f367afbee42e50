"""Opens whichever kind of thing was saved."""

from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.serving.adapted import AdaptedModel, AdaptedTasks
from lightning_fairmeta.serving.files import read_model


def load(folder: str | PathLike[str], network: nn.Module | None = None) -> Any:
    """Open a saved `AdaptedModel`, `AdaptedTasks` or `TaskCorrection`. No code is run from its files.

    Args:
        network: Needed where the method had a network of your own. Only its architecture is used.
    """
    description, tensors = read_model(Path(folder))
    if description["kind"] == "correction":
        # It brings scikit-learn, which a model that only predicts does not need.
        from lightning_fairmeta.serving.task_correction import TaskCorrection

        return TaskCorrection.from_files(description, tensors)
    try:
        model_class = AdaptedTasks if description["kind"] == AdaptedTasks.kind else AdaptedModel
        return model_class.from_files(description, tensors, network)
    except RuntimeError as error:
        raise InputError(f"The given network is not the one that was saved in {folder}. {error}") from error


def load_adapted(folder: str | PathLike[str]) -> AdaptedModel | AdaptedTasks:
    """Open what can predict, and refuse anything else."""
    if not isinstance(model := load(folder), AdaptedModel | AdaptedTasks):
        raise InputError(f"{folder} holds a correction for all tasks. Give a task its model with fairmeta adapt first.")
    return model


def choose_one(loaded: AdaptedModel | AdaptedTasks, folder: str | PathLike[str], task: str | None) -> AdaptedModel:
    """Give the model of one task. A command names that task where the folder holds several."""
    if isinstance(loaded, AdaptedModel):
        if task is not None:
            raise InputError(f"{folder} holds the model of one task. Leave out --task.")
        return loaded
    if task not in loaded and (task is not None or len(loaded) > 1):
        absent = "" if task is None else f", and none of {task!r}"
        raise InputError(f"{folder} holds the models of {quoted(loaded)}{absent}. Name one of them with --task.")
    return loaded[next(iter(loaded)) if task is None else task]
