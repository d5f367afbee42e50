"""Reading the batches of a Trainer's loaders for the weights lever."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from lightning_fairmeta.errors import InputError
from lightning_fairmeta.fairbatch.coding import LabelCodes, TrainingRows, distinct, places
from lightning_fairmeta.fairbatch.label_check import REORDERED, BatchLabels, try_out
from lightning_fairmeta.fairbatch.loaders import NotedBatches, SideLoader, is_indexed, with_batches
from lightning_fairmeta.fairbatch.logits import Model
from lightning_fairmeta.fairbatch.readers import IndexReader, KeyReader, Probe, Rows, holds, keys_of, tensors_in
from lightning_fairmeta.fairbatch.settings import Settings

_TRIED_ROWS = 8


class TrainingBatches:
    """Tells the rows of each step: from the batches' keys or, where those would not do, by the rows' indices.

    Args:
        loader: The only training loader, or None where there are several.
        contents: Gives `IndexReader`'s ``contents`` for the loader.

    Attributes:
        loader: What to train on: the user's loader, or a copy that notes the rows which it draws.
        rows: The length of its data set, or 0 where that is not known.
    """

    def __init__(self, loader: Any, targets: Any, groups: Any, contents: Callable[[Any], np.ndarray | None]) -> None:
        self.loader = loader
        self.reader: KeyReader | IndexReader = KeyReader(targets, groups)
        self.rows = 0
        self._groups = groups
        self._noted: NotedBatches | None = None
        if not is_indexed(loader):
            return
        self.rows = len(loader.dataset)
        probe = Probe(loader)
        in_batch = holds(probe.batch, targets) and holds(probe.batch, groups)
        # A place is one in an item, which collating may change.
        are_names = all(isinstance(key, str) for key in keys_of(targets) + keys_of(groups))
        if in_batch and ((are_names and probe.repeats) or not probe.keeps_order):
            return
        if not probe.keeps_order:
            raise InputError(f"The loader's {REORDERED}")
        given = TrainingRows.of_dataset(targets, groups, loader.dataset)
        self._given = given
        self.reader = IndexReader(given.targets, given.groups, contents(loader))
        self._noted = NotedBatches(loader.batch_sampler)
        self.loader = with_batches(loader, self._noted)

    def try_out(self, model: Model, settings: Settings, keys: list[Any]) -> tuple[LabelCodes, BatchLabels | None]:
        """Check labels that are looked up by index against some batches. Return them, and where batches hold them."""
        given = self._given
        labels = LabelCodes.found_in(given.targets, settings.classes or given.order, keys)
        codes = labels.of(given.targets), places(given.groups, distinct(given.groups))
        generator = np.random.default_rng(0)
        counted = np.flatnonzero((codes[0] >= 0).any(1))
        batches = (generator.choice(counted, self.loader.batch_size or _TRIED_ROWS) for _ in itertools.count())
        loader = SideLoader(self.loader, min(1, self.loader.num_workers))
        return labels, try_out(loader, model, batches, labels, codes, settings.check)

    def read(self, parts: list[Any]) -> list[Rows | int]:
        """Return the rows of each of `parts_of`, or only their number where they have no groups."""
        if self._noted is not None:
            return [self.reader.read(parts[0], self._noted.pending.popleft())]
        have_groups = [holds(part, self._groups) for part in parts]
        if not any(have_groups):
            # Reading raises the error that says what is missing.
            self.reader.read(parts[0], None)
        return [
            self.reader.read(part, None) if has_groups else len(tensors_in(part)[0])
            for part, has_groups in zip(parts, have_groups, strict=True)
        ]


def parts_of(batch: Any, loaders: Any) -> Iterator[Any]:
    """Yield each loader's part of a batch. A loader that has run out gives None."""
    if isinstance(loaders, Mapping):
        for name, loader in loaders.items():
            yield from parts_of(batch[name], loader)
    elif isinstance(loaders, list | tuple):
        for part, loader in zip(batch, loaders, strict=True):
            yield from parts_of(part, loader)
    elif batch is not None:
        yield batch
