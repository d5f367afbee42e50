"""Which part of a data set's item is its features."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import joblib
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_fairmeta.errors import InputError, quoted

LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_MASK = "attention_mask"


def feature_keys(item: Any, given: Sequence[str], roles: Collection[str], wanted: Sequence[str]) -> list[str] | None:
    """Return the keys of an item's features, or None for an item that is no dict.

    Args:
        given: Those that the user named.
        roles: The keys of the task, the label and the group.
        wanted: The arguments of the encoder, if there is one.
    """
    if not isinstance(item, Mapping):
        if given:
            raise InputError(f"features= names keys, but an item is a {type(item).__name__}. Leave it out.")
        return None
    if given:
        # Without its mask, an encoder would take padding for words.
        lacks_mask = _MASK in item and _MASK in wanted and _MASK not in given
        return [*given, _MASK] if lacks_mask else list(given)
    others = [key for key in item if key not in roles and key not in LABEL_KEYS]
    if by_name := [key for key in others if key in wanted]:
        return by_name
    if "features" in others:
        return ["features"]
    if next(iter(item)) not in others or _MASK in item:
        raise InputError(
            f"An item has the keys {quoted(item)}, and its first is not all its features. Name them with features=. "
            "Several, such as tokens and their mask, need a method with an encoder=."
        )
    return others[:1]


def features_of(item: Any, keys: Sequence[str] | None) -> Any:
    """Return a dict of an item's features by their keys or, without keys, the item or the first of its parts."""
    if keys is not None:
        if not isinstance(item, Mapping) or not all(key in item for key in keys):
            found = f"has the keys {quoted(item)}" if isinstance(item, Mapping) else f"is a {type(item).__name__}"
            raise InputError(f"The features are an item's {quoted(keys)}, but this item {found}.")
        return {key: item[key] for key in keys}
    has_parts = isinstance(item, tuple) or (isinstance(item, list) and np.ndim(item[0]) > 0)
    return item[0] if has_parts else item


def as_items(given: Any, keys: Sequence[str] | None) -> Any:
    """Return a sequence of items. A dict of columns, such as a slice of a data set, is taken apart."""
    if isinstance(given, Mapping) and _are_columns(given, keys or []):
        return [dict(zip(given, values, strict=True)) for values in zip(*given.values(), strict=True)]
    if isinstance(given, str | Mapping | pd.DataFrame) or not hasattr(given, "__len__"):
        raise InputError(
            f"This model takes items as in training, but got a {type(given).__name__}. Give a list of them, even of "
            "one, or a data set."
        )
    return given


def _are_columns(given: Mapping[str, Any], keys: Sequence[str]) -> bool:
    def has_parts(value: Any) -> bool:
        return isinstance(value, list) or getattr(value, "ndim", 0) > 0

    if not all(map(has_parts, given.values())) or len(set(map(len, given.values()))) != 1:
        return False
    # One item's tokens are a list too, but of numbers.
    return any(np.ndim(first) or isinstance(first, str) for key in keys for first in given.get(key, [])[:1])


def item_hash(features: Any) -> int:
    """Return 64 bits that tell an item's features from others. An encoder's output varies with the batch and device."""
    parts = features.values() if isinstance(features, Mapping) else [features]
    return int(joblib.hash([_comparable(part) for part in parts])[:16], 16)


def _comparable(part: Any) -> Any:
    """Return numbers in one form, whether they came as a list, an array, an image or a tensor."""
    try:
        return np.asarray(part.detach().cpu().float() if isinstance(part, Tensor) else part, np.float32).tobytes()
    except (TypeError, ValueError):
        return part


def as_tensor(features: Any) -> Tensor:
    try:
        return torch.as_tensor(features)
    except (TypeError, RuntimeError, ValueError) as error:
        raise InputError(
            f"An item of the data set begins with a {type(features).__name__}. Give the data set a transform that "
            "makes it a tensor."
        ) from error
