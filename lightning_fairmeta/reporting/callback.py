"""Each task's figures and the plots, beside a run's logged means."""

from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from lightning_fairmeta._lightning import Callback
from lightning_fairmeta.atomic import atomic_write
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.methods.base import MetaLearner
from lightning_fairmeta.methods.figures import WORKING_COLUMNS
from lightning_fairmeta.reporting import plots, tracking
from lightning_fairmeta.tables.spreadsheet import as_csv


class FairnessReport(Callback):
    """After a fit, a validation or a test, reports the table of tasks and plots of their accuracy and gaps.

    They go to W&B where the Trainer has a WandbLogger, and otherwise to the logger's folder as
    ``test-tasks.csv``, ``test-trade_off.png`` and ``test-task_gaps.png``. They hold tasks' names and no row.

    Args:
        checkpoint: After a fit, also log the best checkpoint to W&B as an artifact.
    """

    def __init__(self, checkpoint: bool = True) -> None:
        self._checkpoint = checkpoint

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(pl_module, MetaLearner):
            raise InputError(f"FairnessReport reports on this package's methods, not on a {type(pl_module).__name__}.")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._report(trainer, pl_module, "val")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer, pl_module, "test")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer, pl_module, "val")
        path = getattr(trainer.checkpoint_callback, "best_model_path", "")
        if self._checkpoint and trainer.is_global_zero and Path(path).is_file():
            for logger in filter(tracking.is_wandb, trainer.loggers):
                tracking.log_checkpoint(logger.experiment, Path(path))  # type: ignore[attr-defined]

    def _report(self, trainer: Trainer, model: Any, split: str) -> None:
        # Every process must ask for the folder, since Lightning broadcasts it.
        folder = Path(trainer.log_dir or trainer.default_root_dir)
        if not trainer.is_global_zero or split not in model.evaluator.task_figures:
            return
        tasks, name = model.evaluator.task_figures[split], type(model).__name__
        tasks = tasks.drop(columns=WORKING_COLUMNS).sort_values("disc", ascending=False)
        figures = {
            "trade_off": plots.trade_off(tasks),
            "task_gaps": plots.task_gaps(tasks["disc"].to_frame(name), [name]),
        }
        pictures = {key: plots.as_png(figure) for key, figure in figures.items()}
        loggers: list[Any] = [logger for logger in trainer.loggers if tracking.is_wandb(logger)]
        for logger in loggers:
            tracking.log_tasks(logger.experiment, split, tasks, pictures)
        if not loggers:
            contents = {"tasks.csv": as_csv(tasks.reset_index())} | {f"{key}.png": png for key, png in pictures.items()}
            for ending, content in contents.items():
                with atomic_write(folder / f"{split}-{ending}") as file:
                    file.write(content)
