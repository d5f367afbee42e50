"""One run of a comparison, and the file that keeps it."""

import hashlib
import json
import logging
import warnings
from collections.abc import Collection, Iterator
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
from lightning_fairmeta.comparison.candidates import Candidate, Rival
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.fairbatch.callback import FairBatch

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
    run: Run, entrant: Candidate | Rival, data: EpisodicDataModule, steps: int, aim: Aim
) -> tuple[Run, Outcome]:
    """Train and score. A failure becomes the outcome, so that it ends no other run."""
    try:
        with _quietly(run.seed):
            if isinstance(entrant, Rival):
                figures = {"test": protocol.score_rival(entrant(data, aim), data, aim, entrant.most_draws)}
            else:
                model = entrant.build(run.weight, aim)
                callbacks = [FairBatch(criterion=aim.criterion)] if entrant.with_fairbatch else []
                trainer = protocol.fit(model, data, steps, callbacks=callbacks)
                splits = ["test"] if run.weight is None else ["val", "test"]
                figures = {split: protocol.score_method(model, data, trainer, split, aim) for split in splits}
    except Exception as error:
        return run, {"error": f"{type(error).__name__}: {error}"}
    return run, {split: table.reset_index().to_dict("records") for split, table in figures.items()}


def fingerprint(data: EpisodicDataModule, *settings: Any) -> str:
    """Return a hash of all that a run's outcome depends on, beside the `Run` itself."""
    table = data.task_table
    digest = hashlib.sha256()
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

    def _path(self, run: Run) -> Path | None:
        if self.folder is None or run.method not in self.methods:
            return None
        return self.folder / f"{hashlib.sha256(f'{self.key} {run!r}'.encode()).hexdigest()[:20]}.json"

    def get(self, run: Run) -> Outcome | None:
        """Return a run's outcome, if it was kept."""
        path = self._path(run)
        try:
            return json.loads(path.read_bytes()) if path else None
        except (FileNotFoundError, ValueError):
            return None

    def put(self, run: Run, outcome: Outcome) -> None:
        """Keep an outcome. A failure is not kept, so the next call tries again."""
        path = self._path(run)
        if path and "error" not in outcome:
            with atomic_write(path) as file:
                file.write(json.dumps(outcome | {"run": str(run)}).encode())
