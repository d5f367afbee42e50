"""A user's frozen encoder, which turns items such as texts or images into rows of numbers."""

import hashlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.features.items import as_tensor, features_of, item_hash

Collate = Callable[[list[Any]], Any]
ITEMS_AT_ONCE = 512
"""So many are loaded together, and sorted into batches by their shapes."""
_BATCH_SIZE = 64


@dataclass(frozen=True)
class Embedder:
    """What a model stores of its encoder, and the user's code while that is at hand.

    Attributes:
        checksum: Of the encoder's weights.
        keys: Those of an item that hold its features, or None where items are no dicts.
        columns: The keys that hold an item's ``"tasks"``, ``"targets"`` and ``"groups"``, where those were named.
        needs_collating: Whether the data's ``collate_fn`` does more than pad, so that no item can do without it.
    """

    checksum: str
    keys: list[str] | None
    columns: dict[str, str]
    needs_collating: bool = False
    module: nn.Module | None = field(default=None, compare=False)
    collate_fn: Collate | None = field(default=None, compare=False)

    def given(self, module: nn.Module | None, collate_fn: Collate | None) -> "Embedder":
        """Take back the user's code, and refuse another encoder."""
        if module is None:
            raise InputError("This model was fitted on an encoder's output. Hand it back with encoder=.")
        if module is not self.module and checksum_of(module) != self.checksum:
            raise InputError(
                "The encoder has other weights than the one that this model was fitted on. Give that one, in the "
                "same precision, or fit again."
            )
        return replace(self, module=module, collate_fn=collate_fn if self.needs_collating else None)

    def embed(self, items: Any, width: int) -> Tensor:
        """Return a row for each item of a sequence or a map-style data set."""
        if self.needs_collating and self.collate_fn is None:
            raise InputError(
                "In training, a collate_fn prepared the items for the encoder. Hand it back with "
                "load(..., collate_fn=), or as the attribute collate_fn of a method that came from a checkpoint."
            )
        parts = [
            self.embed_some([items[place] for place in range(start, min(start + ITEMS_AT_ONCE, len(items)))])
            for start in range(0, len(items), ITEMS_AT_ONCE)
        ]
        return torch.cat(parts) if parts else torch.zeros(0, width)

    def embed_some(self, items: list[Any]) -> Tensor:
        """Do so for as many as fit into memory."""
        assert self.module is not None
        features = [features_of(item, self.keys) for item in items]
        collate = self.collate_fn or _stacked
        batches = list(_batches(features, may_pad=self.collate_fn is not None))
        rows = [_encoded(self.module, collate([features[place] for place in batch]), len(batch)) for batch in batches]
        return torch.cat(rows)[np.concatenate(batches).argsort()]

    def hashes(self, items: Any) -> np.ndarray:
        """Return the hash of each item, by which an audit knows those that a model adapted on."""
        return np.array([item_hash(features_of(items[place], self.keys)) for place in range(len(items))], np.uint64)

    def to_plain(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("checksum", "keys", "columns", "needs_collating")}


def checksum_of(module: nn.Module) -> str:
    checksum = hashlib.sha256()
    for tensor in module.state_dict().values():
        checksum.update(tensor.cpu().float().contiguous().numpy().data)
    return checksum.hexdigest()[:16]


def argument_names(module: nn.Module) -> list[str]:
    """Return the names that an encoder's ``forward`` declares."""
    return list(inspect.signature(module.forward).parameters)


def _shapes(features: Any) -> tuple[tuple[int, ...], ...]:
    parts = features.values() if isinstance(features, Mapping) else [features]
    return tuple((len(part),) if isinstance(part, str | list) else tuple(getattr(part, "shape", ())) for part in parts)


def _batches(features: Sequence[Any], may_pad: bool) -> Iterator[list[int]]:
    """Yield the places of each batch. Padding is left to the user's collator, which knows the encoder's mask."""
    shapes = list(map(_shapes, features))
    may_pad = may_pad or isinstance(_only(features[0]), str)
    alike = defaultdict(list)
    for place in sorted(range(len(shapes)), key=shapes.__getitem__):
        alike[None if may_pad else shapes[place]].append(place)
    for places in alike.values():
        for start in range(0, len(places), _BATCH_SIZE):
            yield places[start : start + _BATCH_SIZE]


def _only(features: Any) -> Any:
    """Return the value of a dict with one key, and anything else as it is."""
    return next(iter(features.values())) if isinstance(features, Mapping) and len(features) == 1 else features


def _stacked(features: list[Any]) -> Any:
    if isinstance(features[0], Mapping):
        return {key: _stacked([item[key] for item in features]) for key in features[0]}
    return features if isinstance(features[0], str) else torch.stack(list(map(as_tensor, features)))


def _encoded(module: nn.Module, batch: Any, rows: int) -> Tensor:
    """Run the encoder in evaluation mode and in its own precision, wherever it is."""
    weight = next((weight for weight in module.parameters() if weight.is_floating_point()), torch.zeros(()))

    def moved(part: Tensor) -> Tensor:
        return part.to(weight.device, weight.dtype if part.is_floating_point() else part.dtype)

    batch = apply_to_collection(dict(batch) if isinstance(batch, Mapping) else batch, Tensor, moved)
    names = argument_names(module)
    by_name = isinstance(batch, dict) and (batch.keys() <= set(names) or "kwargs" in names)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
        try:
            if by_name and not isinstance(_only(batch), list):
                output = module.eval()(**batch)
            else:
                output = module.eval()(_only(batch))
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"The encoder failed on a batch of {_described(batch)}: {error}. Prepare the items as it expects, as "
                "with its tokenizer or image processor, in the data set or in collate_fn=."
            ) from error
        output = _pooled(output, batch.get("attention_mask") if isinstance(batch, dict) else None)
    if not isinstance(output, Tensor) or output.ndim < 2 or len(output) != rows or output.shape[2:].numel() != 1:
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        keys = f" with the keys {quoted(output)}" if isinstance(output, Mapping) else ""
        raise InputError(
            f"For {rows} items the encoder gave {found}{keys}, but must give (items, width). Wrap it in a module "
            "that pools its output."
        )
    output = output.flatten(1).cpu().float()
    if not output.isfinite().all():
        raise InputError("The encoder gave NaN or infinity. Look for such values, or an empty mask, in the items.")
    return output


def _described(batch: Any) -> str:
    if isinstance(batch, dict):
        return " and ".join(f"{key!r} as {_described(part)}" for key, part in batch.items())
    return f"{batch.dtype} of shape {tuple(batch.shape)}" if isinstance(batch, Tensor) else f"a {type(batch).__name__}"


def _pooled(output: Any, mask: Tensor | None) -> Any:
    """Return the mean over the tokens or places of a Hugging Face model's last layer, and any other output as it is."""
    states = getattr(output, "last_hidden_state", None)
    if states is None:
        return output
    if states.ndim == 4:
        return states.mean((2, 3))
    if mask is None:
        return states.mean(1)
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
