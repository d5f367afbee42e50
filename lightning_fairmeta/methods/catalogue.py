"""The package's methods by name."""

from os import PathLike

import lightning_fairmeta
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.methods import checkpoints
from lightning_fairmeta.methods.base import MetaLearner


def methods() -> dict[str, type[MetaLearner]]:
    """Import and give every public method."""
    names = [name for name, home in lightning_fairmeta._HOMES.items() if home.startswith("methods.")]
    return {name: getattr(lightning_fairmeta, name) for name in names}


def load_method(path: str | PathLike[str]) -> MetaLearner:
    """Load a checkpoint of any of them, on the CPU."""
    name = checkpoints.read_entry(checkpoints.read_file(path))["method"]
    if name not in methods():
        raise InputError(f"{path} is of your own class {name}. In Python, use {name}.load_from_checkpoint.")
    return methods()[name].load_from_checkpoint(str(path), map_location="cpu", weights_only=True)
