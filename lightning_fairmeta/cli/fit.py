"""``fairmeta fit | validate | test``, on LightningCLI."""

import itertools
import json
import os
import traceback
import warnings
from argparse import SUPPRESS
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from lightning_fairmeta._lightning import IgnoresCheckpointSettings
from lightning_fairmeta.cli import spelling
from lightning_fairmeta.cli.config_parser import DEFAULT_MODEL
from lightning_fairmeta.cli.page import add_page_argument, check_page, write_page
from lightning_fairmeta.cli.parser import Parser
from lightning_fairmeta.cli.printing import as_argument
from lightning_fairmeta.cli.resuming import CommandStamp, only_checkpoint, wandb_loggers
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.methods import checkpoints
from lightning_fairmeta.methods.base import MetaLearner
from lightning_fairmeta.methods.catalogue import METHODS
from lightning_fairmeta.methods.decision import DecisionPDFM

# Where torchrun, SLURM, MPI and LSF say how many processes they have started.
_LAUNCHED_PROCESSES = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "JSM_NAMESPACE_SIZE")


class _TrainingParser(Parser, LightningArgumentParser):
    """The parser with the methods that LightningCLI calls."""


class _SaveConfig(SaveConfigCallback):
    """Saves a fit's settings beside its logs, and never over another file."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = Path(trainer.log_dir or trainer.default_root_dir)
        if stage == "fit" and trainer.is_global_zero:
            folder.mkdir(parents=True, exist_ok=True)
            names = itertools.chain(["config.yaml"], (f"config-{number}.yaml" for number in itertools.count(1)))
            self.path = next(folder / name for name in names if not (folder / name).exists())
            self.parser.save(self.config, self.path, multifile=False)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved = getattr(trainer.checkpoint_callback, "best_model_path", None)
        # With a progress bar, the model says this itself.
        if trainer.is_global_zero and isinstance(pl_module, DecisionPDFM) and not trainer.progress_bar_callback:
            pl_module.print_outlook()
        if trainer.is_global_zero and saved:
            config = as_argument(self.path)
            saved = as_argument(saved)
            print(f"Score it on unseen tasks with:\n  fairmeta test --config {config} --ckpt_path {saved}")
            print(f"Give a new task its model with:\n  fairmeta adapt {saved} ROWS --unlabelled ROWS --out DIR")


class _TrainingCLI(IgnoresCheckpointSettings, LightningCLI):
    def __init__(self, arguments: list[str]) -> None:
        self._arguments = arguments
        super().__init__(
            MetaLearner,
            EpisodicDataModule,
            subclass_mode_model=True,
            save_config_callback=_SaveConfig,
            seed_everything_default=0,
            trainer_defaults={"enable_model_summary": False},
            parser_class=_TrainingParser,
            parser_kwargs={"prog": "fairmeta"},
            # As a default of the parser, its settings would carry over to whichever class the user chooses.
            args=[arguments[0], f"--model={DEFAULT_MODEL}", *arguments[1:]],
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: skipped for name, skipped in LightningCLI.subcommands().items() if name != "predict"}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self._arguments[0] == "fit":
            add_page_argument(parser)
            parser.add_argument("--overwrite", type=bool, default=SUPPRESS, help="Let --page replace any other file.")

    def parse_arguments(self, parser: Any, args: Any) -> None:
        """Take the model's class and settings from the checkpoint, except those that the user gave."""
        super().parse_arguments(parser, args)
        command = self._arguments[0]
        self._checkpoint = None
        self._take_page_options(command)
        path = self.config[command].get("ckpt_path")
        if path is None and command != "fit":
            raise InputError(f"Give --ckpt_path: without it, {command} would score a model that was never trained.")
        self._stamp = CommandStamp(_completed(self.config[command]))
        if path == "last" or (path and Path(path).is_dir()):
            path = self._last_checkpoint(command) if path == "last" else str(only_checkpoint(path))
            self.config[command]["ckpt_path"] = path
            self._arguments = [*self._arguments, f"--ckpt_path={path}"]
        if path is None:
            return
        self._checkpoint = checkpoints.read_file(path)
        method = checkpoints.read_entry(self._checkpoint)["method"]
        if method in METHODS:
            model = {"class_path": f"lightning_fairmeta.{method}", "init_args": self._checkpoint["hyper_parameters"]}
            self.config = self.parser.parse_args([command, f"--model={json.dumps(model)}", *self._arguments[1:]])
            self._take_page_options(command)

    def _take_page_options(self, command: str) -> None:
        """Remove --page and --overwrite from the config, so that neither its file nor the stamp holds them."""
        self._page = self.config[command].pop("page", None)
        self._overwrite = self.config[command].pop("overwrite", False)

    def _last_checkpoint(self, command: str) -> str | None:
        """Return the newest checkpoint with these settings. Scoring falls back on any model of the table."""
        newest = self._stamp.newest("settings")
        if newest is None and command != "fit":
            newest = self._stamp.newest("table")
            if newest is None:
                raise InputError("No checkpoint of this table was found. Give its path to --ckpt_path.")
        if newest is None:
            print("No checkpoint has these settings, so the run starts anew.")
            return None
        print(f"The last checkpoint is {newest}.")
        return str(newest)

    def instantiate_classes(self) -> None:
        # The saved config keeps what the user gave, so that it also serves another folder, machine or run.
        command = self._arguments[0]
        config = self.config.clone()
        config[command] = _completed(config[command])
        if command == "fit" and self._checkpoint is not None:
            _continue_run(config[command]["trainer"], self._stamp.wandb_run_of(self._checkpoint))
        try:
            self.config_init = self.parser.instantiate_classes(config)
            self.datamodule = self.config_init[command]["data"]
            self.model = self.config_init[command]["model"]
            self.trainer = self.instantiate_trainer()
        except Exception as error:
            # Only constructors run here, so whatever they refuse is a setting.
            cause: Any = error
            while cause.__cause__ is not None and not isinstance(cause, InputError):
                cause = cause.__cause__
            raise InputError(str(cause)) from error
        self.trainer.callbacks.append(self._stamp)  # type: ignore[attr-defined]
        # A fit loads it by itself, and only then lets DecisionPDFM take another bound.
        if self._checkpoint is not None and self.subcommand != "fit":
            self.model.on_load_checkpoint(self._checkpoint)

    def before_fit(self) -> None:
        if self._page is not None and not isinstance(self.model, DecisionPDFM):
            raise InputError(f"--page shows the bounds of a correction, which {type(self.model).__name__} has not.")
        check_page(self._page, self._overwrite)

    def after_fit(self) -> None:
        if isinstance(self.model, DecisionPDFM) and self.trainer.is_global_zero:
            write_page(self._page, self.model, self.datamodule)


def _completed(settings: Namespace) -> Namespace:
    """Return a copy of a command's settings, in which two of Lightning's defaults are replaced."""
    settings = settings.clone()
    trainer = settings["trainer"]
    for logger in wandb_loggers(trainer):
        # Checkpoints follow the logger's folder.
        if logger.get("init_args.save_dir", ".") == "." and trainer["default_root_dir"]:
            logger["init_args.save_dir"] = str(trainer["default_root_dir"])

    is_small = not any(settings["model"].get(f"init_args.{name}") for name in ("network", "encoder"))
    is_left_open = (trainer["devices"], trainer["strategy"], trainer["num_nodes"]) == ("auto", "auto", 1)
    is_launched = any(os.environ.get(name, "1") != "1" for name in _LAUNCHED_PROCESSES)
    if is_small and is_left_open and not is_launched:
        trainer["devices"] = 1
    return settings


def _continue_run(trainer: Namespace, run_id: str | None) -> None:
    """Have the WandbLogger go on with a run, unless the user has named one."""
    if run_id is None or os.environ.get("WANDB_RUN_ID"):
        return
    for logger in wandb_loggers(trainer):
        if not logger.get("init_args.id") and not logger.get("init_args.version"):
            logger["init_args.id"] = run_id
            # The folder is named for the run, and holds its earlier checkpoint.
            warnings.filterwarnings("ignore", message="Checkpoint directory .* exists and is not empty")


def run(arguments: list[str]) -> None:
    """Run the subcommand with which ``arguments`` begins."""
    warnings.filterwarnings("ignore", message="LightningCLI's args parameter")
    try:
        _TrainingCLI(spelling.normalised(arguments))
    except (MisconfigurationException, ValueError, RuntimeError) as error:
        # What Lightning itself refuses is one of the Trainer's settings.
        raiser = list(traceback.walk_tb(error.__traceback__))[-1][0].f_globals["__name__"]
        if raiser.partition(".")[0] in ("pytorch_lightning", "lightning_fabric", "lightning"):
            raise InputError(str(error)) from error
        raise
