"""The part of a method that validates, tests and predicts on tasks that it never saw."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_fairmeta import _lightning
from lightning_fairmeta.core.sums import GAP_NAMES, PARITY
from lightning_fairmeta.data.loaders import EvaluationLoader
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import DivergedError, InputError, quoted
from lightning_fairmeta.functional.episodes import Episodes, Rows, check_episodes, clear_padding, join_rows, map_rows
from lightning_fairmeta.functional.neighbours import Neighbours
from lightning_fairmeta.methods.figures import (
    at_capacity,
    by_task,
    logged_key,
    neighbours_of,
    never_compared,
    predicts_nothing,
    record_episodes,
    summarise,
)
from lightning_fairmeta.methods.method import Method
from lightning_fairmeta.processes import Processes
from lightning_fairmeta.serving.seen import SeenTasks

_FLATTERED_BY_CONSTANTS = {
    f"val/{key}" for key in (*GAP_NAMES.values(), "dbc", "true_gap", "true_gap_high", "distribution_gap", "cons")
}


class Evaluator:
    """Has a model adapt to each held-out task, and logs the means of the tasks' figures.

    Attributes:
        task_figures: For "val" and "test", a row for each task of the latest evaluation.
        criterion: Where set, as by a comparison, the model is judged by this in place of its own.
        capacity: Where set, the model selects exactly this share of each task's scored rows.
    """

    def __init__(self) -> None:
        self.task_figures: dict[str, pd.DataFrame] = {}
        self.criterion: str | None = None
        self.capacity: float | None = None
        self._records: list[tuple[int, pd.DataFrame]] = []
        self._neighbours = WeakKeyDictionary[EvaluationLoader, dict[int, Neighbours]]()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_neighbours"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _neighbours=WeakKeyDictionary())

    def criterion_for(self, model: Method) -> str:
        """Return the criterion of the true gap and the guarded gap: the model's own, unless ``criterion`` is set."""
        return self.criterion or model.architecture.criterion

    def start(self, model: Method, split: str) -> None:
        self._records = []
        _check_monitors(model.trainer)
        _check_unlabelled_rows(model)
        # A fit checks the tasks of a DataModule before it begins.
        if model.trainer.state.fn != "fit" or not isinstance(
            _lightning.data_given_to(model.trainer), EpisodicDataModule
        ):
            _check_held_out(model, split, ["train"] if split == "val" else model.learns_from)

    def add(self, model: Method, batch: Episodes, batch_idx: int, dataloader_idx: int) -> None:
        loaders = _lightning.evaluation_loaders(model.trainer)
        loader = loaders[dataloader_idx]
        logits = _logits(model, loader, batch, batch_idx)
        query = map_rows(batch.query, Tensor.cpu)
        if self.capacity is not None:
            logits = at_capacity(logits, query.mask, self.capacity)
        if isinstance(loader, EvaluationLoader):
            tasks = loader.task_names(batch_idx)
            if len(loaders) > 1:
                tasks = [f"{dataloader_idx}.{task}" for task in tasks]
            # The draws are fixed, so their neighbours are found once.
            found = self._neighbours.setdefault(loader, {})
            if batch_idx not in found:
                found[batch_idx] = neighbours_of(query)
            neighbours = found[batch_idx]
            has_group = loader.has_group(batch_idx)
        else:
            tasks = [f"{model.global_rank}.{dataloader_idx}.{batch_idx}.{place}" for place in range(len(logits))]
            query = _without_repeats(query, loader, batch_idx)
            rows = map_rows(join_rows(batch, dim=1), Tensor.cpu)
            neighbours = neighbours_of(query)
            in_group = rows.groups[..., None] == torch.arange(model.schema.num_groups)
            has_group = (in_group & rows.mask[..., None]).any(1)
        records = record_episodes(logits, query, model.schema, neighbours, tasks, has_group, self.criterion_for(model))
        self._records.append((dataloader_idx, records))

    def predict(self, model: Method, batch: Episodes, batch_idx: int, dataloader_idx: int) -> pd.DataFrame:
        loader = _lightning.evaluation_loaders(model.trainer)[dataloader_idx]
        logits = _logits(model, loader, batch, batch_idx)
        mask = batch.query.mask.cpu()
        if isinstance(loader, EvaluationLoader):
            rows = loader.identify(batch_idx)
        else:
            rows = pd.DataFrame(mask.nonzero().flip(1).numpy(), columns=["index", "task"])
        return rows.assign(**model.schema.label_type.table(logits[mask]))

    def finish(self, model: Method, split: str) -> None:
        trainer: Any = model.trainer
        gathered = chain.from_iterable(Processes.of(trainer).gather(self._records))
        self._records = []
        by_loader = defaultdict(list)
        for place, episodes in gathered:
            if len(episodes):
                by_loader[place].append(episodes)
        if not by_loader:
            return
        records = list(chain.from_iterable(by_loader.values()))
        label_type = model.schema.label_type
        criterion = self.criterion_for(model)
        tasks = by_task(records)
        uncompared = never_compared(records, model.schema)
        figures = summarise(tasks, label_type) | {"groups_never_compared": float(len(uncompared))}
        if len(_lightning.evaluation_loaders(trainer)) > 1:
            for place in sorted(by_loader):
                of_loader = summarise(by_task(by_loader[place]), label_type)
                figures |= {f"{name}/dataloader_idx_{place}": value for name, value in of_loader.items()}
        # A sanity check covers only some tasks, before any training.
        if not trainer.sanity_checking:
            self.task_figures[split] = tasks
            if predicts_nothing(tasks, label_type):
                _object_to_idle_model(model, split)
            if uncompared:
                _warn_of_uncompared_groups(model, split, uncompared, criterion)
        in_bar = (label_type.measures[0], GAP_NAMES[criterion]) if split == "val" else ()
        for name, value in figures.items():
            figure = torch.tensor(value, dtype=torch.get_default_dtype(), device=model.device)
            key = logged_key(split, name)
            model.log(key, figure, prog_bar=name in in_bar, sync_dist=True, add_dataloader_idx=False)
        _lightning.keep_logged_in_place(model, f"{split}/")
        _lightning.keep_logged_in_place(model, f"counts/{split}/")


def _without_repeats(query: Rows, loader: Any, batch_idx: int) -> Rows:
    """Mask the item with which a DistributedSampler fills up this process's share. It comes last."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or sampler.drop_last:
        return query
    items = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    size = loader.batch_size or 1
    real = items - batch_idx * size
    given = min(size, len(sampler) - batch_idx * size)
    is_real = torch.arange(len(query.mask)) < len(query.mask) * real / given
    return query._replace(mask=query.mask & is_real[:, None])


def _object_to_idle_model(model: Method, split: str) -> None:
    """Keep a model that predicts nothing from winning by its small gaps. Early in a fit, such a model is normal."""
    trainer: Any = model.trainer
    problem = "The model gives nearly all rows one decision, or is no better than a coin"
    if trainer.state.fn != "fit":
        model.warn_once(f"{problem}, which makes its gaps small. Judge it by '{split}/guarded_gap', which is then 1.")
    elif keys := _FLATTERED_BY_CONSTANTS & {getattr(callback, "monitor", None) for callback in trainer.callbacks}:
        raise InputError(
            f"{problem}, which {quoted(sorted(keys))} rewards, so it could pass for the best of this fit. Monitor "
            "'val/guarded_gap' instead."
        )


def _warn_of_uncompared_groups(model: Method, split: str, uncompared: list[str], criterion: str) -> None:
    rows = "scored rows" if criterion == PARITY else "scored rows of a compared label"
    model.warn_once(
        f"No '{split}/' gap says anything of {quoted(uncompared)}: no {split} task has {rows} of theirs "
        f"beside another group's. Name tasks that do in {split}_tasks."
    )


def _check_monitors(trainer: Any) -> None:
    """Refuse a callback that reads Disc under that name. Lightning would write 0 for it in a checkpoint's name."""
    for callback in trainer.callbacks:
        for setting in ("monitor", "filename"):
            if re.search(r"\b(train|val)/disc\b", str(getattr(callback, setting, ""))):
                raise InputError(
                    f"{type(callback).__name__}'s {setting} is {getattr(callback, setting)!r}, but that figure is "
                    "logged as parity_gap. Replace disc by parity_gap there; a checkpoint resumes all the same."
                )


def _check_unlabelled_rows(model: Method) -> None:
    """Refuse a loader that would withhold the unlabelled rows on which the model corrects its decisions."""
    for loader in _lightning.evaluation_loaders(model.trainer):
        if model.architecture.corrected and isinstance(loader, EvaluationLoader) and not loader.suits_correction:
            raise InputError(
                f"This loader was made without the unlabelled rows that {type(model).__name__} uses. Give the Trainer "
                "the DataModule itself, or give the DataModule unlabelled=0.5."
            )


def _logits(model: Method, loader: Any, batch: Episodes, batch_idx: int) -> Tensor:
    unlabelled = None
    if not isinstance(loader, EvaluationLoader):
        check_episodes(batch, model.schema.num_groups, model.schema.label_type)
        batch = Episodes(*map(clear_padding, batch))
    elif model.architecture.corrected:
        unlabelled = loader.unlabelled(batch_idx)
    logits = model.query_logits(batch, unlabelled).cpu()
    if not logits[batch.query.mask.cpu()].isfinite().all():
        # NaN is never above 0, so these rows would pass for fair and constant decisions.
        raise DivergedError("Adapting gave scores that are not finite. Lower inner_lr, or look for NaN in the data.")
    return logits


def _check_held_out(model: Method, split: str, learned_from: Sequence[str]) -> None:
    """Refuse an evaluation whose figures would mislead."""
    if not model.fitted:
        raise InputError("The model has not been fitted. Call Trainer.fit, or give ckpt_path=.")
    for loader in _lightning.evaluation_loaders(model.trainer):
        if not isinstance(loader, EvaluationLoader):
            continue
        if (model.schema.encoder or model.schema.embedder) and loader.store.schema != model.schema:
            raise InputError("This loader encodes rows unlike the model. Give the Trainer the DataModule itself.")
        _check_unseen(model.seen_tasks, loader, split, learned_from)


def _check_unseen(seen: SeenTasks, loader: EvaluationLoader, split: str, learned_from: Sequence[str]) -> None:
    """Refuse tasks that the model learned from, under the same name or under another."""
    table = loader.table
    has_other_columns = bool(seen.columns) and not seen.has_columns(table.roles.task)
    names = seen.among(table.hashes(loader.tasks), learned_from)
    if not names and loader.store.schema.encoder:
        rows = np.isin(table.tasks, loader.tasks)
        found = seen.has_rows(loader.store.hashes[rows], table.tasks[rows], len(table.task_names), learned_from)
        names = [table.task_names[task] for task in loader.tasks if found[task]]
    if names:
        raise InputError(
            f"The model learned from the {split} tasks {quoted(names)}, so its figures there would flatter it. "
            f"Use the task=, split and seed of its training, or name unseen tasks in {split}_tasks."
        )
    if has_other_columns and not seen.can_tell_rows:
        raise InputError(
            f"The model's tasks were not those of {quoted(table.roles.task)}, and it cannot tell whether it learned "
            "from these rows. Give the task column the name that it had in training."
        )
