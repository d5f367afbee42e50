"""One run of a comparison, and the file that keeps it."""

import hashlib
import json
import logging
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_fairmeta import __version__
from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.comparison import protocol
from lightning_fairmeta.comparison.candidates import MOST_DRAWS, RIVALS, Candidate
from lightning_fairmeta.data.module import EpisodicDataModule

Outcome = dict[str, Any]
"""A run's figures by split, each a list with a record for each task; or its ``error``."""


@dataclass(frozen=True)
class Run:
    """A method on one fold. ``weight`` is its fixed weight on fairness, if it has one."""

    method: str
    shots: int
    seed: int
    fold: int
    weight: float | None = None

    def __str__(self) -> str:
        weight = "" if self.weight is None else f", weight {self.weight:g}"
        return f"{self.method} ({self.shots} shots, seed {self.seed}, fold {self.fold}{weight})"


@contextmanager
def _quietly(seed: int) -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        logging.disable(disabled)


def execute(
    run: Run, data: EpisodicDataModule, steps: int, criterion: str, entered: Mapping[str, Candidate]
) -> tuple[Run, Outcome]:
    """Train and score. A failure becomes the outcome, so that it ends no other run."""
    try:
        with _quietly(run.seed):
            if run.method in RIVALS:
                scorer = RIVALS[run.method](data, criterion)
                figures = {"test": protocol.score_rival(scorer, data, criterion, MOST_DRAWS.get(run.method))}
            else:
                candidate = entered[run.method]
                model = candidate.build(run.weight, criterion)
                trainer = protocol.fit(model, data, steps, callbacks=candidate.callbacks(criterion))
                splits = ["test"] if run.weight is None else ["val", "test"]
                figures = {split: protocol.score_method(model, data, trainer, split, criterion) for split in splits}
    except Exception as error:
        return run, {"error": f"{type(error).__name__}: {error}"}
    return run, {split: table.reset_index().to_dict("records") for split, table in figures.items()}


def fingerprint(data: EpisodicDataModule, *settings: Any) -> str:
    """Give a hash of all that a run's outcome depends on, beside the `Run` itself."""
    table, digest = data.task_table, hashlib.sha256()
    used = table.frame.drop(columns=list(table.roles.drop))
    for part in (table.cells, pd.util.hash_pandas_object(used, index=False).to_numpy()):
        digest.update(part.tobytes())
    if table.dataset is not None:
        sample = data.task_set.store().gather(np.linspace(0, len(table.cells) - 1, 64, dtype=int))
        digest.update(sample.features.numpy().tobytes())
    names = ("tasks_per_batch", "val_tasks", "balance_classes", "min_rows", "draws", "max_scored_rows", "episode_seed")
    options = [getattr(data, name) for name in names]
    digest.update(repr([__version__, list(used), table.roles, table.dialect, settings, options]).encode())
    return digest.hexdigest()


@dataclass(frozen=True)
class RunCache:
    """The finished runs of one table under one set of settings. Without a folder it keeps nothing."""

    folder: Path | None
    key: str
    methods: Collection[str]
    """Those whose runs it keeps."""

    def _path(self, run: Run) -> Path:
        assert self.folder is not None
        return self.folder / f"{hashlib.sha256(f'{self.key} {run!r}'.encode()).hexdigest()[:20]}.json"

    def get(self, run: Run) -> Outcome | None:
        try:
            return json.loads(self._path(run).read_bytes()) if self.folder and run.method in self.methods else None
        except (FileNotFoundError, ValueError):
            return None

    def put(self, run: Run, outcome: Outcome) -> None:
        """Keep an outcome. A failure is not kept, so the next call tries again."""
        if self.folder and run.method in self.methods and "error" not in outcome:
            with atomic_write(self._path(run)) as file:
                file.write(json.dumps(outcome | {"run": str(run)}).encode())
