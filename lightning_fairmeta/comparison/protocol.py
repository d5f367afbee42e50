"""Cross-validation over tasks, in which every method gets the same draws."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment

from lightning_fairmeta.comparison.rivals import OfSchema, Scorer
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.data.loaders import EvaluationLoader
from lightning_fairmeta.data.module import UNLABELLED, EpisodicDataModule
from lightning_fairmeta.data.splits import ROWS_TO_JUDGE, can_be_judged
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.methods.base import MetaLearner
from lightning_fairmeta.methods.figures import at_capacity, by_task, neighbours_of, record_episodes

_DEFAULT_AIM = Aim()


def folds(data: EpisodicDataModule, count: int, seed: int, **changes: Any) -> Iterator[EpisodicDataModule]:
    """Yield DataModules whose test tasks together are all the tasks that can show a gap, each once."""
    judged = np.flatnonzero(can_be_judged(data.task_table.counts))
    if len(judged) < max(count, 3):
        raise InputError(
            f"Only {len(judged)} tasks have {ROWS_TO_JUDGE} rows and two groups, which is too few to compare on "
            f"{count} folds."
        )
    for tested in np.array_split(np.random.default_rng(seed).permutation(judged), count):
        names = [data.task_table.task_names[task] for task in tested]
        yield data.with_settings(test_tasks=names, seed=seed, unlabelled=UNLABELLED, **changes)


def fit(model: MetaLearner, data: EpisodicDataModule, steps: int, **options: Any) -> Trainer:
    """Train on the CPU without output, and return the Trainer."""
    settings: dict[str, Any] = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
        "devices": 1,
        # Inside a cluster's job, Lightning would otherwise take this run for one of the job's processes.
        "plugins": [LightningEnvironment()],
    }
    trainer = Trainer(max_steps=steps, limit_val_batches=0, **(settings | options))
    trainer.fit(model, data)
    return trainer


def score_method(model: MetaLearner, data: EpisodicDataModule, trainer: Trainer, split: str, aim: Aim) -> pd.DataFrame:
    """Return a fitted method's figures for each task of a split."""
    trainer.limit_val_batches = 1.0
    model.evaluator.criterion = aim.criterion
    model.evaluator.capacity = aim.capacity
    evaluate = trainer.test if split == "test" else trainer.validate
    evaluate(model, data, verbose=False)
    return model.evaluator.task_figures[split]


def rivals_loader(data: EpisodicDataModule, most_draws: int | None = None) -> EvaluationLoader:
    """Serve the test tasks in batches as large as their rows allow, since a rival holds no weights for each."""
    return data.evaluation_loader("test", data.draws, len(data.task_set.of("test")), most_draws)


def score_rival(
    scorer: Scorer, data: EpisodicDataModule, aim: Aim = _DEFAULT_AIM, most_draws: int | None = None
) -> pd.DataFrame:
    """Return a rival's figures for each test task."""
    return by_task(record_rival(scorer, data, aim, most_draws))


def record_rival(
    scorer: Scorer, data: EpisodicDataModule, aim: Aim = _DEFAULT_AIM, most_draws: int | None = None
) -> list[pd.DataFrame]:
    """Return a rival's figures for each draw of the test tasks."""
    if isinstance(scorer, OfSchema):
        data = data.encoded_by(scorer.schema)
    loader = rivals_loader(data, most_draws)
    schema = data.task_set.schema
    records = []
    for number, batch in enumerate(loader):
        tasks = loader.task_names(number)
        neighbours = neighbours_of(batch.query)
        logits = scorer(batch, loader.unlabelled(number))
        if aim.capacity is not None:
            logits = at_capacity(logits, batch.query.mask, aim.capacity)
        has_group = loader.has_group(number)
        records.append(record_episodes(logits, batch.query, schema, neighbours, tasks, has_group, aim.criterion))
    return records
