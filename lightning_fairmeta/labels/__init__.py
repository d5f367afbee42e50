"""The types of label. Each is one object, which reads its column, states its loss, and measures its decisions.

They import no torch, so that an audit can use them. A model's is its ``schema.label_type``.
"""

from typing import Any

from lightning_fairmeta.errors import InputError, check_choice, check_counts
from lightning_fairmeta.labels.base import LabelType, Link, TargetType
from lightning_fairmeta.labels.binary import BINARY, BinaryLabel
from lightning_fairmeta.labels.classes import ClassLabel
from lightning_fairmeta.labels.numbers import NUMBER, NumberLabel

__all__ = [
    "BINARY",
    "NUMBER",
    "BinaryLabel",
    "ClassLabel",
    "LabelType",
    "Link",
    "NumberLabel",
    "TargetType",
    "label_class",
    "label_from_plain",
    "label_of_loader",
]

_CLASSES: dict[str, type[LabelType]] = {kind.name: kind for kind in (BinaryLabel, ClassLabel, NumberLabel)}


def label_class(target_type: str) -> type[LabelType]:
    """Return the class that a user's ``target_type`` names."""
    check_choice("target_type", target_type, _CLASSES)
    return _CLASSES[target_type]


def label_from_plain(plain: dict[str, Any]) -> LabelType:
    """Undo `LabelType.to_plain`."""
    fields = dict(plain)
    return label_class(fields.pop("target_type"))(**fields)


def label_of_loader(target_type: str | None, num_classes: int | None) -> LabelType:
    """Return what a model's arguments say of the labels in a user's own loader."""
    if num_classes is None:
        return label_class(target_type or BinaryLabel.name).of_tensors()
    check_counts(2, num_classes=num_classes)
    if target_type not in (None, ClassLabel.name):
        raise InputError(f"num_classes has no meaning for target_type={target_type!r}. Leave out one of the two.")
    return ClassLabel.of_codes(int(num_classes))
