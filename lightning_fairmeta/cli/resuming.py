"""Which checkpoint a folder or ``--ckpt_path last`` means. For that, Lightning looks only in the new run's folder."""

import glob
import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from lightning_fairmeta.core.codebook import as_list
from lightning_fairmeta.errors import InputError, quoted
from lightning_fairmeta.methods import checkpoints

_KEY = "fairmeta_command"
_DEPTH = 5
# Settings that 0.1.0 lacked. At their defaults they stay out of the hash, so that its checkpoints are still found.
_ADDED = [
    *((f"init_args.{name}", None) for name in ("adapt_only", "loss", "outer_term", "optimizer", "scheduler")),
    ("init_args.adverse", False),
    ("init_args.min_ratio", None),
    ("init_args.capacity", None),
    ("init_args.miss_cost", 1.0),
    ("init_args.target_type", None),
    ("init_args.num_classes", None),
    ("episode_seed", None),
    ("target_type", "binary"),
]


class CommandStamp(Callback):
    """Marks checkpoints with hashes of a command's table, and of all its settings for the model and the data."""

    def __init__(self, config: Any) -> None:
        parts = {"table": config["data"]["table"], "settings": [_settled(config[part]) for part in ("model", "data")]}
        self._stamp = {name: hashlib.sha256(repr(part).encode()).hexdigest()[:16] for name, part in parts.items()}
        trainer = config["trainer"]
        plugins = [
            item for item in (*_listed(trainer["callbacks"]), *_listed(trainer["logger"])) if hasattr(item, "get")
        ]
        named = [item.get(f"init_args.{name}") for item in plugins for name in ("dirpath", "save_dir")]
        self._folders = [str(trainer["default_root_dir"] or "."), *(str(folder) for folder in named if folder)]

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = self._stamp

    def newest(self, same: str) -> Path | None:
        """Give the newest checkpoint under the command's folders that has the same "table" or "settings"."""
        for path in _newest_first(self._folders):
            with suppress(InputError):
                content = checkpoints.read_file(path)
                if isinstance(content, dict) and content.get(_KEY, {}).get(same) == self._stamp[same]:
                    return path
        return None


def only_checkpoint(path: str) -> Path:
    """Give a file as it is, and for a folder the checkpoint of its one run, which may have been resumed."""
    if not Path(path).is_dir():
        return Path(path)
    found = _newest_first([path])
    if len(found) > 1 and (chosen := _end_of_run(found)):
        print(f"The folder holds {len(found)} checkpoints of one run. Taking the {chosen[0]}, {chosen[1]}.")
        return chosen[1]
    if len(found) != 1:
        several = f"several checkpoints, the newest first: {quoted(map(str, found), 4)}. Name one"
        raise InputError(f"The folder {path!r} holds {several if found else 'no checkpoint'}.")
    return found[0]


def _end_of_run(found: list[Path]) -> tuple[str, Path] | None:
    """Give the newest of some checkpoints, or the best where a metric chose one, if all are of one command."""
    newest = checkpoints.read_file(found[0])
    if _KEY not in newest or any(checkpoints.read_file(path).get(_KEY) != newest[_KEY] for path in found[1:]):
        return None
    states = [state for state in newest.get("callbacks", {}).values() if state.get("monitor")]
    best = {Path(state.get("best_model_path", "")).resolve() for state in states}
    return next((("best", path) for path in found if path.resolve() in best), ("newest", found[0]))


def _newest_first(folders: list[str]) -> list[Path]:
    patterns = [f"{glob.escape(folder)}/{'*/' * depth}*.ckpt" for folder in folders for depth in range(_DEPTH)]
    # Unlike pathlib's, this glob passes over hidden folders, such as an environment.
    found = {Path(path) for pattern in patterns for path in glob.glob(pattern)}  # noqa: PTH207
    return sorted(filter(Path.is_file, found), key=lambda path: path.stat().st_mtime_ns, reverse=True)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _settled(section: Any) -> list[tuple[str, str]]:
    """Give a section's settings in one form, whether they came from flags, a config or the defaults."""
    given = [(name, value) for name, value in section.items() if "__" not in name and (name, value) not in _ADDED]
    return sorted((name, str(as_list(value))) for name, value in given)
