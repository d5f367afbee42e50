"""Each task's figures and the plots, beside a run's logged means."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pytorch_lightning import LightningModule, Trainer

from lightning_fairmeta._lightning import Callback, data_given_to
from lightning_fairmeta.atomic import write_together
from lightning_fairmeta.auditing.request import MIN_CELL
from lightning_fairmeta.auditing.result import Audit, check_audit_folder
from lightning_fairmeta.core.codebook import as_list, find_columns
from lightning_fairmeta.core.sums import GAP_NAMES
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import InputError, check_counts, check_flags
from lightning_fairmeta.methods.base import MetaLearner
from lightning_fairmeta.methods.figures import WORKING_COLUMNS
from lightning_fairmeta.outputs import FileKind
from lightning_fairmeta.reporting import plots, tracking
from lightning_fairmeta.reporting.small_groups import hide_small_tasks
from lightning_fairmeta.tables.spreadsheet import as_csv

_FILES = {
    "tasks.csv": FileKind.of_table("a report's table", "task", "loss"),
    "trade_off.png": plots.PICTURE,
    "task_gaps.png": plots.PICTURE,
}


class FairnessReport(Callback):
    """After a fit, a validation or a test, reports the table of tasks and plots of their accuracy and gaps.

    They go to W&B where the Trainer has a WandbLogger, and otherwise to the logger's folder as
    ``test-tasks.csv``, ``test-trade_off.png`` and ``test-task_gaps.png``. They hold tasks' names and no row.

    Args:
        checkpoint: After a fit, also log the best checkpoint to W&B as an artifact. It holds what the model
            knows of the table, such as its categories and means.
        audit: After a test, also audit the test tasks by these protected columns, or with True by those of training.
            Its tables and page go to W&B under ``test/audit/``, and otherwise to the folder ``test-audit``.
        min_cell: A task's figures are left empty where they would tell of a group with fewer people.
        overwrite: Also replace files of those names that are not a report's.
    """

    def __init__(
        self,
        checkpoint: bool = False,
        *,
        audit: bool | str | list[str] = False,
        min_cell: int = MIN_CELL,
        overwrite: bool = False,
    ) -> None:
        check_flags(checkpoint=checkpoint, overwrite=overwrite)
        check_counts(0, min_cell=min_cell)
        self._checkpoint = checkpoint
        self._audit = audit
        self._min_cell = min_cell
        self._overwrite = overwrite

    @staticmethod
    def log_audit(audit: Audit, logger: Any, prefix: str = "audit") -> None:
        """Log the tables and the page of any audit to a WandbLogger, or to a run of ``wandb.init``."""
        tracking.require_wandb()
        run = logger.experiment if tracking.is_wandb(logger) else logger
        if not hasattr(run, "log_artifact"):
            raise InputError(f"log_audit takes a WandbLogger, not a {type(logger).__name__}. audit.save writes files.")
        tracking.log_audit(run, prefix, audit)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(pl_module, MetaLearner):
            raise InputError(f"FairnessReport reports on this package's methods, not on a {type(pl_module).__name__}.")
        # Before a long fit, and not only after the test.
        if self._audit and (stage == "test" or isinstance(data_given_to(trainer), EpisodicDataModule)):
            self._protected_columns(data_given_to(trainer))
        if stage != "predict" and not any(map(tracking.is_wandb, trainer.loggers)):
            folder = _folder_of(trainer)
            split = "test" if stage == "test" else "val"
            for ending, kind in _FILES.items():
                kind.check(folder / f"{split}-{ending}", self._overwrite)
            if self._audit and split == "test":
                check_audit_folder(folder / "test-audit", ["drift"], self._overwrite)

    def _protected_columns(self, data: Any) -> list[Any]:
        if not isinstance(data, EpisodicDataModule) or data.dataset is not None:
            raise InputError(
                "FairnessReport(audit=) reads a table's columns, so it needs an EpisodicDataModule of one."
            )
        table = data.task_table
        names = table.roles.sensitive if self._audit is True else as_list(self._audit)
        return find_columns(table.frame, names, "audit=")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._report(trainer, pl_module, "val")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer, pl_module, "test")
        folder = _folder_of(trainer)
        data = data_given_to(trainer)
        if self._audit and trainer.is_global_zero:
            audit = _audit_test_tasks(pl_module, data, self._protected_columns(data), self._min_cell)
            runs = _wandb_runs(trainer)
            for run in runs:
                tracking.log_audit(run, "test/audit", audit)
            if not runs:
                audit.save(folder / "test-audit", overwrite=self._overwrite)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer, pl_module, "val")
        path = getattr(trainer.checkpoint_callback, "best_model_path", "")
        if self._checkpoint and trainer.is_global_zero and Path(path).is_file():
            for run in _wandb_runs(trainer):
                tracking.log_checkpoint(run, Path(path))

    def _report(self, trainer: Trainer, model: Any, split: str) -> None:
        folder = _folder_of(trainer)
        if not trainer.is_global_zero or split not in model.evaluator.task_figures:
            return
        name = type(model).__name__
        criterion = model.evaluator.criterion_for(model)
        gap = GAP_NAMES[criterion]
        tasks = model.evaluator.task_figures[split].drop(columns=WORKING_COLUMNS)
        tasks = hide_small_tasks(tasks, data_given_to(trainer), criterion, self._min_cell)
        tasks = tasks.sort_values(gap, ascending=False)
        figures = {
            "trade_off": plots.trade_off(tasks, model.schema.label_type.measures[0], gap),
            "task_gaps": plots.task_gaps(tasks[gap].to_frame(name), [name], gap),
        }
        pictures = {key: plots.as_png(figure) for key, figure in figures.items()}
        runs = _wandb_runs(trainer)
        for run in runs:
            tracking.log_tasks(run, split, tasks, pictures)
        if not runs:
            contents = {"tasks.csv": as_csv(tasks.reset_index())} | {f"{key}.png": png for key, png in pictures.items()}
            write_together({folder / f"{split}-{ending}": content for ending, content in contents.items()})


def _folder_of(trainer: Trainer) -> Path:
    """Return the logger's folder. Every process must ask for it, since Lightning broadcasts it."""
    return Path(trainer.log_dir or trainer.default_root_dir)


def _wandb_runs(trainer: Any) -> list[Any]:
    return [logger.experiment for logger in trainer.loggers if tracking.is_wandb(logger)]


def _audit_test_tasks(model: Any, data: EpisodicDataModule, sensitive: list[Any], min_cell: int) -> Audit:
    """Audit the first draw of each test task, in which no row is scored twice."""
    table = data.task_table
    share = data.unlabelled_share(model.architecture.corrected)
    loader = data.with_settings(unlabelled=share).encoded_by(model.schema).predict_dataloader()
    draws = [draw for batch in loader.batches for draw in batch]
    rows = table.rows_of(loader.tasks)
    places = np.flatnonzero(np.isin(table.tasks, loader.tasks))

    def rows_at(positions: Iterable[np.ndarray]) -> pd.DataFrame:
        return rows.iloc[places.searchsorted(np.concatenate(list(positions)))]

    support = rows_at(draw.support for draw in draws)
    unlabelled = rows_at(draw.unlabelled for draw in draws) if model.architecture.corrected else None
    sites = model.adapt_all(support, unlabelled, task=table.roles.task, verbose=False)
    return sites.audit(rows_at(draw.scored for draw in draws), sensitive, min_cell=min_cell)
