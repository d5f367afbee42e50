"""The package's methods by name."""

from os import PathLike

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.methods import checkpoints
from lightning_fairmeta.methods.base import MetaLearner
from lightning_fairmeta.methods.decision import DecisionPDFM
from lightning_fairmeta.methods.laftr import LAFTR
from lightning_fairmeta.methods.pdfm import PDFM
from lightning_fairmeta.methods.presets import FMAML, MAML, FairMAML, MaskedMAML, Pretrain

METHODS: dict[str, type[MetaLearner]] = {
    method.__name__: method for method in (DecisionPDFM, FMAML, FairMAML, LAFTR, MAML, MaskedMAML, PDFM, Pretrain)
}


def load_method(path: str | PathLike[str]) -> MetaLearner:
    """Load a checkpoint of any of them, on the CPU."""
    name = checkpoints.read_entry(checkpoints.read_file(path))["method"]
    if name not in METHODS:
        raise InputError(f"{path} is of your own class {name}. In Python, use {name}.load_from_checkpoint.")
    return METHODS[name].load_from_checkpoint(str(path), map_location="cpu", weights_only=True)
