"""Which checkpoint a folder or ``--ckpt_path last`` means. For that, Lightning looks only in the new run's folder."""

import glob
import hashlib
import pkgutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from pytorch_lightning import Callback, LightningModule, Trainer

from lightning_fairmeta._lightning import is_one_of
from lightning_fairmeta.core.codebook import as_list
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.methods import checkpoints
from lightning_fairmeta.serving.migrations import identifying_arguments

_KEY = "fairmeta_command"
_RUN_KEY = "fairmeta_wandb_run"
_DEPTH = 5


class CommandStamp(Callback):
    """Marks checkpoints with their W&B run, and hashes of a command's table and of its model's and data's settings."""

    def __init__(self, config: Any) -> None:
        method = pkgutil.resolve_name(config["model"]["class_path"])
        settings = [_settled(config["model"], method, "init_args."), _settled(config["data"], EpisodicDataModule)]
        self._stamp = {"table": _hash(config["data"]["table"]), "settings": _hash(settings)}
        trainer = config["trainer"]
        self._folders = [str(trainer["default_root_dir"] or ".")]
        for plugin in (*_listed(trainer["callbacks"]), *_listed(trainer["logger"])):
            if isinstance(plugin, Namespace):
                named = [plugin.get("init_args.dirpath"), plugin.get("init_args.save_dir")]
                self._folders += [str(folder) for folder in named if folder]

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = self._stamp
        for logger in trainer.loggers:
            if is_one_of(logger, "WandbLogger"):
                checkpoint[_RUN_KEY] = logger.version

    def wandb_run_of(self, checkpoint: dict[str, Any]) -> str | None:
        """Return the ID of the W&B run that wrote a checkpoint, if that had the same settings."""
        return checkpoint.get(_RUN_KEY) if checkpoint.get(_KEY) == self._stamp else None

    def newest(self, same: str) -> Path | None:
        """Return the newest checkpoint under the command's folders that has the same "table" or "settings"."""
        for path in _newest_first(self._folders):
            with suppress(InputError):
                content = checkpoints.read_file(path)
                if isinstance(content, dict) and content.get(_KEY, {}).get(same) == self._stamp[same]:
                    return path
        return None


def wandb_loggers(trainer: Namespace) -> list[Namespace]:
    """Return the sections of a Trainer's config that describe a WandbLogger."""
    loggers = [logger for logger in _listed(trainer["logger"]) if isinstance(logger, Namespace)]
    return [logger for logger in loggers if logger["class_path"].endswith(".WandbLogger")]


def only_checkpoint(path: str) -> Path:
    """Return a file as it is, and for a folder the checkpoint of its one run, which may have been resumed."""
    if not Path(path).is_dir():
        return Path(path)
    found = _newest_first([path])
    if not found:
        raise InputError(f"The folder {path!r} holds no checkpoint.")
    if len(found) == 1:
        return found[0]
    newest = checkpoints.read_file(found[0])
    if _KEY not in newest or any(checkpoints.read_file(other).get(_KEY) != newest[_KEY] for other in found[1:]):
        raise InputError(
            f"The folder {path!r} holds several checkpoints, the newest first: {quoted(map(str, found), 4)}. Name one."
        )
    best = _best_among(found, newest)
    kind = "best" if best else "newest"
    chosen = best or found[0]
    print(f"The folder holds {len(found)} checkpoints of one run. Taking the {kind}, {chosen}.")
    return chosen


def _best_among(paths: list[Path], newest: dict[str, Any]) -> Path | None:
    """Return the checkpoint that a run's newest one records as the best by a monitored metric, if any."""
    states = [state for state in newest.get("callbacks", {}).values() if state.get("monitor")]
    best = {Path(state.get("best_model_path", "")).resolve() for state in states}
    return next((path for path in paths if path.resolve() in best), None)


def _newest_first(folders: list[str]) -> list[Path]:
    patterns = [f"{glob.escape(folder)}/{'*/' * depth}*.ckpt" for folder in folders for depth in range(_DEPTH)]
    # Unlike pathlib's, this glob passes over hidden folders, such as an environment.
    found = {Path(path) for pattern in patterns for path in glob.glob(pattern)}  # noqa: PTH207
    return sorted(filter(Path.is_file, found), key=lambda path: path.stat().st_mtime_ns, reverse=True)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _hash(settings: object) -> str:
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]


def _settled(section: Namespace, owner: type, prefix: str = "") -> list[tuple[str, str]]:
    """Return a section's settings in one form, whether they came from flags, a config or the defaults.

    Args:
        owner: The class whose arguments they are, each under ``prefix``.
    """
    given = {name: value for name, value in section.items() if "__" not in name}
    arguments = {name.removeprefix(prefix): value for name, value in given.items() if name.startswith(prefix)}
    settings = {name: value for name, value in given.items() if not name.startswith(prefix)}
    settings |= {prefix + name: value for name, value in identifying_arguments(owner, arguments).items()}
    return sorted((name, str(as_list(value))) for name, value in settings.items())
