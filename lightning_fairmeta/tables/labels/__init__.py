"""A label column as a model reads it and predicts it, with a class for each type of label."""

from typing import Any

from lightning_fairmeta.errors import InputError, check_choice, check_counts
from lightning_fairmeta.tables.labels.base import Labels
from lightning_fairmeta.tables.labels.binary import BinaryLabels
from lightning_fairmeta.tables.labels.classes import ClassLabels
from lightning_fairmeta.tables.labels.numbers import NumberLabels

__all__ = [
    "BinaryLabels",
    "ClassLabels",
    "Labels",
    "NumberLabels",
    "labels_class",
    "labels_from_plain",
    "labels_of_loader",
]

_CLASSES: dict[str, type[Labels]] = {own.target_type: own for own in (BinaryLabels, ClassLabels, NumberLabels)}


def labels_class(target_type: str) -> type[Labels]:
    check_choice("target_type", target_type, _CLASSES)
    return _CLASSES[target_type]


def labels_from_plain(plain: dict[str, Any]) -> Labels:
    """Undo `Labels.to_plain`."""
    fields = dict(plain)
    return labels_class(fields.pop("target_type", BinaryLabels.target_type))(**fields)


def labels_of_loader(target_type: str | None, num_classes: int | None) -> Labels | None:
    """Give what a model's arguments say of the labels in a user's own loader."""
    if num_classes is None:
        return labels_class(target_type or BinaryLabels.target_type).of_tensors()
    check_counts(2, num_classes=num_classes)
    if target_type not in (None, ClassLabels.target_type):
        raise InputError(f"num_classes has no meaning for target_type={target_type!r}. Leave out one of the two.")
    return ClassLabels.of_codes(int(num_classes))
