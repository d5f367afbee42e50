"""The types of label. Each is one object, and a model's is its ``schema.label_type``.

Code that this layer cannot hold, such as a type's correction, stands in one class for each type in the layer that
needs it, and is looked up by the type's ``name``.
"""

from lightning_fairmeta.functional.label_types.base import Criterion, LabelType, Link, TargetType
from lightning_fairmeta.functional.label_types.binary import BINARY, BinaryLabel
from lightning_fairmeta.functional.label_types.classes import ClassLabel
from lightning_fairmeta.functional.label_types.numbers import NUMBER, NumberLabel

__all__ = [
    "BINARY",
    "NUMBER",
    "BinaryLabel",
    "ClassLabel",
    "Criterion",
    "LabelType",
    "Link",
    "NumberLabel",
    "TargetType",
]
