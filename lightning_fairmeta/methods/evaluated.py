"""Validation, test and prediction on tasks that the model never saw."""

from collections.abc import Sequence
from typing import Any, ClassVar

import pandas as pd
import torch
from torch import Tensor

from lightning_fairmeta.data.loaders import EvaluationLoader
from lightning_fairmeta.errors import DivergedError, InputError, quoted, warn
from lightning_fairmeta.functional.episodes import (
    Episodes,
    Rows,
    check_episodes,
    clear_padding,
)
from lightning_fairmeta.functional.neighbours import Neighbours
from lightning_fairmeta.functional.networks import as_scores
from lightning_fairmeta.methods import trainers
from lightning_fairmeta.methods.bound import BoundModule
from lightning_fairmeta.methods.evaluation import MOSTLY, neighbours_of, record_episodes, summarise

_ON_PROGRESS_BAR = ("val/accuracy", "val/disc")
_FLATTERED_BY_CONSTANTS = {f"val/{key}" for key in ("dbc", "disc", "true_gap", "opportunity_gap", "odds_gap", "cons")}


class EvaluatedModule(BoundModule):
    """Adapts to each held-out task, and logs the means of the tasks' figures."""

    _held_out_from: ClassVar[tuple[str, ...]] = ("train",)
    """The splits that shape the model, and on whose tasks it therefore must not be tested."""
    _uses_unlabelled: ClassVar[bool] = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._records: list[pd.DataFrame] = []
        self._task_figures: dict[str, pd.DataFrame] = {}
        self._neighbours: dict[int, list[Neighbours | None]] = {}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._neighbours = {}

    def _query_logits(self, batch: Episodes, unlabelled: Sequence[Rows] = ()) -> Tensor:
        """Adapt to each task and give the logits of its query rows, leaving the model as it was."""
        raise NotImplementedError

    def _check_evaluation(self, split: str, shaping: Sequence[str]) -> None:
        """Refuse an evaluation whose figures would mislead."""
        if not self._fitted:
            warn("The model has not been fitted, so these figures are of its initial weights.")
        loaders = trainers.current_loader(self.trainer)
        for loader in loaders if isinstance(loaders, list | tuple) else [loaders]:
            if not isinstance(loader, EvaluationLoader):
                continue
            if self._known_schema.encoder and loader.store.schema != self._schema:
                raise InputError("This loader encodes rows unlike the model. Give the Trainer the DataModule itself.")
            if not self._seen.knows_columns(loader.table.task_columns_hash):
                self._say_once(
                    f"The model's tasks were of other columns than {quoted(loader.table.roles.task)}. If it learned "
                    "from these rows, their figures flatter it. Give the same task= as in training."
                )
            if seen := self._seen.among(loader.table.hashes(loader.tasks), shaping):
                raise InputError(
                    f"The model learned from the {split} tasks {quoted(seen)}, so its figures there would flatter it. "
                    f"Use the split and seed of its training, or name unseen tasks in {split}_tasks."
                )

    def on_validation_start(self) -> None:
        self._records = []
        if self.trainer.state.fn != "fit":
            self._check_evaluation("val", ["train"])

    def on_test_start(self) -> None:
        self._records = []
        self._check_evaluation("test", self._held_out_from)

    def on_predict_start(self) -> None:
        self.on_test_start()

    def _checked_logits(self, batch: Episodes, batch_idx: int) -> Tensor:
        loader, unlabelled = trainers.current_loader(self.trainer), []
        if isinstance(loader, EvaluationLoader):
            unlabelled = loader.unlabelled(batch_idx) if self._uses_unlabelled else []
        else:
            check_episodes(batch, self._known_schema.num_groups)
            batch = Episodes(*map(clear_padding, batch))
        logits = self._query_logits(batch, unlabelled).cpu()
        if not (logits.isfinite() | ~batch.query.mask.cpu()).all():
            # NaN is never above 0, so these rows would pass for fair and constant decisions.
            raise DivergedError(
                "Adapting gave scores that are not finite. Lower inner_lr, or look for NaN in the data."
            )
        return logits

    def validation_step(self, batch: Episodes, batch_idx: int, dataloader_idx: int = 0) -> None:
        logits, query = self._checked_logits(batch, batch_idx), Rows(*(part.cpu() for part in batch.query))
        loader = trainers.current_loader(self.trainer)
        if isinstance(loader, EvaluationLoader):
            tasks: list[Any] = [loader.table.task_names[draw.task] for draw in loader.batches[batch_idx]]
            # The draws are fixed, so their neighbours are found once.
            if batch_idx not in self._neighbours:
                self._neighbours[batch_idx] = neighbours_of(query)
            neighbours = self._neighbours[batch_idx]
        else:
            tasks = [f"{self.global_rank}.{dataloader_idx}.{batch_idx}.{place}" for place in range(len(logits))]
            neighbours = neighbours_of(query)
        self._records.append(record_episodes(logits, query, self._known_schema.num_groups, neighbours, tasks))

    def test_step(self, batch: Episodes, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Episodes, batch_idx: int, dataloader_idx: int = 0) -> pd.DataFrame:
        """Give each scored row's ``index``, ``task`` and ``score``; a score above .5 is a positive decision.

        With a loader of your own, ``task`` and ``index`` are the row's place in the batch.
        """
        logits = self._checked_logits(batch, batch_idx)
        mask, loader = batch.query.mask.cpu(), trainers.current_loader(self.trainer)
        if isinstance(loader, EvaluationLoader):
            rows = loader.identify(batch_idx)
        else:
            rows = pd.DataFrame(mask.nonzero().flip(1).numpy(), columns=["index", "task"])
        return rows.assign(score=as_scores(logits[mask]).numpy())

    def _log_records(self, prefix: str) -> None:
        records = [frame for frame in trainers.gather(self.trainer, self._records) if len(frame)]
        self._records = []
        if records:
            self._task_figures[prefix] = pd.concat(records).groupby("task", sort=False).mean()
            figures = summarise(self._task_figures[prefix])
            if self.trainer.sanity_checking:
                # It covers only some tasks, before any training.
                del self._task_figures[prefix]
            elif figures["constant"] >= MOSTLY and (keys := trainers.monitored(self.trainer) & _FLATTERED_BY_CONSTANTS):
                self._say_once(
                    f"The model gives nearly all rows one decision, which {quoted(sorted(keys))} rewards. "
                    "Monitor 'val/guarded_gap' instead, which is then 1."
                )
            for name, value in figures.items():
                key = f"{prefix}/{name}"
                self.log(key, torch.tensor(value, device=self.device), prog_bar=key in _ON_PROGRESS_BAR, sync_dist=True)

    def on_validation_epoch_end(self) -> None:
        self._log_records("val")

    def on_test_epoch_end(self) -> None:
        self._log_records("test")
