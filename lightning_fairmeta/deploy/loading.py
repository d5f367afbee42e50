"""Opens whichever kind of thing was saved."""

from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from lightning_fairmeta.deploy.files import DESCRIPTION, read_model
from lightning_fairmeta.deploy.model import AdaptedModel
from lightning_fairmeta.errors import InputError


def load(folder: str | PathLike[str], network: nn.Module | None = None) -> Any:
    """Open the `AdaptedModel` or the `TaskCorrection` that its ``save`` wrote. No code is run from its files.

    Args:
        network: Needed where the method had a network of your own. Only its architecture is used.
    """
    description, tensors = read_model(Path(folder))
    if "correction" in description:
        # It brings scikit-learn, which a model that only predicts does not need.
        from lightning_fairmeta.deploy.task_correction import TaskCorrection

        return TaskCorrection.from_files(description, tensors)
    try:
        return AdaptedModel.from_files(description, tensors, network)
    except RuntimeError as error:
        raise InputError(f"The given network is not the one that was saved in {folder}. {error}") from error


def holds_correction(folder: Path) -> bool:
    """Say whether a `TaskCorrection` was saved in a folder, even if it has been damaged since."""
    return (folder / DESCRIPTION).is_file() and b'\n "correction": {' in (folder / DESCRIPTION).read_bytes()


def load_adapted(folder: str | PathLike[str]) -> AdaptedModel:
    """Open the model of one task, and refuse anything else."""
    if not isinstance(model := load(folder), AdaptedModel):
        raise InputError(f"{folder} holds a correction for all tasks. Give a task its model with fairmeta adapt first.")
    return model
