"""The correction of each type of label."""

from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.binary import BinaryCorrection
from lightning_fairmeta.correction.classes import ClassCorrection
from lightning_fairmeta.correction.numbers import NumberCorrection
from lightning_fairmeta.correction.prior import Correction

_CORRECTIONS: dict[str, type[Correction]] = {
    "binary": BinaryCorrection,
    "multiclass": ClassCorrection,
    "continuous": NumberCorrection,
}


def new_correction(inputs: int, num_groups: int, aim: Aim, group_aware: bool) -> Correction:
    """Give one that has learned nothing yet, for the aim's type of label."""
    return _CORRECTIONS[aim.label_type.name](inputs, num_groups, aim, group_aware)
