"""A map-style data set's features: loaded when a batch needs them, or run through an encoder once."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.features.embedder import ITEMS_AT_ONCE, Collate, Embedder, argument_names, checksum_of
from lightning_fairmeta.features.items import as_tensor, feature_keys, features_of
from lightning_fairmeta.processes import Processes

PADDING = -1
"""The position that stands for no row."""
MOST_VALUES_IN_MEMORY = 2**28


@dataclass
class Items:
    """A data set, with what `EpisodicDataModule.from_dataset` was told of its items.

    Attributes:
        columns: The keys that were named for ``"tasks"``, ``"targets"`` and ``"groups"``.
    """

    dataset: Any
    features: Sequence[str] = ()
    collate_fn: Collate | None = None
    columns: dict[str, str] = field(default_factory=dict)
    _embedded: tuple[Embedder, np.ndarray] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_embedded": None}

    def keys(self, wanted: Sequence[str] = ()) -> list[str] | None:
        return feature_keys(self.dataset[0], self.features, self.columns.values(), wanted)

    def embedder(self, encoder: nn.Module) -> Embedder:
        """Describe how an encoder takes these items."""
        plain = Embedder(checksum_of(encoder), self.keys(argument_names(encoder)), self.columns, module=encoder)
        if self.collate_fn is None or self._only_pads(plain):
            return plain
        return replace(plain, needs_collating=True, collate_fn=self.collate_fn)

    def _only_pads(self, plain: Embedder) -> bool:
        """Say whether some items get the same rows alone as in a batch of the collator."""
        some = [self.dataset[place] for place in np.linspace(0, len(self.dataset) - 1, 4, dtype=int).tolist()]
        collated = replace(plain, collate_fn=self.collate_fn).embed_some(some)
        try:
            alone = plain.embed_some(some)
        except Exception:
            # Whatever the encoder makes of items that were never meant for it.
            return False
        return alone.shape == collated.shape and bool((alone - collated).norm() <= 0.01 * collated.norm())

    def embeddings(self, embedder: Embedder, processes: Processes | None = None, verbose: bool = False) -> np.ndarray:
        """Return a row for each item, and a last one of zeros. They are computed once, by all processes together."""
        if self._embedded is None or self._embedded[0] != embedder:
            collated = replace(embedder, collate_fn=self.collate_fn or embedder.collate_fn)
            self._embedded = embedder, self._embed(collated, processes or Processes(), verbose)
        return self._embedded[1]

    def _embed(self, embedder: Embedder, processes: Processes, verbose: bool) -> np.ndarray:
        count = len(self.dataset)
        step = ITEMS_AT_ONCE * processes.count
        values = None
        with tqdm(desc="Encoding", total=count, unit="item", leave=False, disable=not verbose) as bar:
            for start in range(0, count, step):
                parts = np.array_split(np.arange(start, min(start + step, count)), processes.count)
                own = [self.dataset[place] for place in parts[processes.rank].tolist()]
                gathered = processes.gather(embedder.embed_some(own).numpy() if own else None)
                rows = np.concatenate([part for part in gathered if part is not None])
                values = _zeros(count + 1, rows.shape[1]) if values is None else values
                values[start : start + len(rows)] = rows
                bar.update(len(rows))
        assert values is not None
        return values


def _zeros(rows: int, width: int) -> np.ndarray:
    """Return an array in memory or, if it is large, in a temporary file that goes with it."""
    if rows * width <= MOST_VALUES_IN_MEMORY:
        return np.zeros((rows, width), np.float32)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.float32, "w+", shape=(rows, width))


class EmbeddedFeatures:
    """Looks rows up among `Items.embeddings`. ``items`` holds each row's item."""

    def __init__(self, embeddings: np.ndarray, items: np.ndarray) -> None:
        self._embeddings = embeddings
        self._items = np.append(items, PADDING)
        self.width = embeddings.shape[1]

    def spread(self, positions: np.ndarray) -> Tensor:
        return torch.from_numpy(np.asarray(self._embeddings[self._items[positions]]))


class DatasetFeatures:
    """Loads each row's features when a batch needs them. ``items`` holds each row's item."""

    def __init__(self, source: Items, items: np.ndarray) -> None:
        self._dataset = source.dataset
        self._items = items
        self._keys = source.keys()
        if source.collate_fn or len(self._keys or ()) > 1:
            given = "collate_fn=" if source.collate_fn else f"features={quoted(source.features)}"
            raise InputError(f"A network takes one tensor a row, so {given} needs a method with an encoder=.")
        first = self._load(0)
        self.shape = first.shape
        self.dtype = torch.float32 if first.is_floating_point() else first.dtype
        self.width = first.numel()

    def _load(self, position: int) -> Tensor:
        features = features_of(self._dataset[int(self._items[position])], self._keys)
        return as_tensor(features[self._keys[0]] if self._keys else features)

    def spread(self, positions: np.ndarray) -> Tensor:
        features = torch.zeros((len(positions), *self.shape), dtype=self.dtype)
        for place, position in enumerate(positions.tolist()):
            if position == PADDING:
                continue
            if (row := self._load(position)).shape != self.shape:
                raise InputError(
                    f"Item {self._items[position]} of the data set has shape {tuple(row.shape)}, but the first has "
                    f"{tuple(self.shape)}. Resize or pad the items to one shape, or give the method an encoder=."
                )
            features[place] = row
        return features
