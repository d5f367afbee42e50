"""Brings the stored dictionaries of earlier releases to the newest format. No function changes its argument."""

from collections.abc import Mapping, Sequence
from inspect import signature
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_fairmeta.features.schema import Schema

CHECKPOINT_KEY = "fairmeta"
"""The key of this package's entry in a Lightning checkpoint, and in the metadata of a method's state dict."""
CHECKPOINT_VERSION = 3

_REMOVED_ARGUMENTS = {
    "FairMAML": ("tolerance",),
    "Pretrain": ("tolerance", "first_order"),
    "MaskedMAML": ("tolerance", "score", "constraint"),
    "MAML": ("tolerance", "score", "constraint"),
}
_DEFAULTS_OF_REMOVED = {"tolerance": 0.05, "first_order": False, "score": "logit", "constraint": None}
_ARGUMENTS_OF_FORMAT_1 = {
    *("network", "num_groups", "hidden", "group_aware", "criterion", "max_gap", "tolerance", "score", "constraint"),
    *("group", "initial_multiplier", "adversary_weight", "reconstruction_weight", "inner_steps", "primal_steps"),
    *("inner_lr", "inner_dual_lr", "meta_lr", "meta_dual_lr", "weight_decay", "first_order", "max_grad_norm"),
    *("backend", "table", "task", "target", "positive", "sensitive", "drop", "kinds", "shots", "tasks_per_batch"),
    *("steps_per_epoch", "val_tasks", "test_tasks", "seed", "balance_classes", "min_rows", "unlabelled", "draws"),
    *("max_scored_rows", "encoding", "separator", "header_row", "sheet", "decimal", "day_first"),
}


def migrate_checkpoint(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a method's checkpoint in the newest format. It needs only our entry and the ``state_dict``.

    The optimiser's state is left to `migrate_optimizer_state`, which needs shapes that no checkpoint holds.
    """
    migrated = dict(checkpoint)
    for version, step in ((1, _checkpoint_1_to_2), (2, _checkpoint_2_to_3)):
        if migrated[CHECKPOINT_KEY]["format_version"] == version:
            migrated = step(migrated)
    return migrated


def _checkpoint_1_to_2(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 2 gave the encoder's numbers ``tails``, and replaced the correction. Their readers take either form."""
    return checkpoint | {CHECKPOINT_KEY: checkpoint[CHECKPOINT_KEY] | {"format_version": 2}}


def _checkpoint_2_to_3(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 3 has every key of the entry, and no argument of a preset that cannot affect it."""
    # None says that the names were not recorded, so those of the receiving network hold.
    defaults = {"fitted": True, "frozen": None, "optimized": None}
    entry = defaults | checkpoint[CHECKPOINT_KEY] | {"format_version": 3}
    if "max_gap" in entry["structure"]:
        entry = {"averaged": [], "outdated": False} | entry
    migrated = checkpoint | {CHECKPOINT_KEY: entry}
    if "hyper_parameters" in checkpoint:
        migrated["hyper_parameters"] = _without_removed_arguments(entry["method"], checkpoint["hyper_parameters"])
    if entry["method"] in ("MAML", "MaskedMAML") and entry["structure"]["constraint"] != "built in":
        return _without_users_constraint(migrated)
    return migrated


def _without_users_constraint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Put the built-in constraint in place of a user's whose multipliers were held at 0."""
    entry = checkpoint[CHECKPOINT_KEY]
    structure = entry["structure"] | {"constraint": "built in", "list of constraints": None}
    schema = Schema.from_plain(entry["schema"])
    state = dict(checkpoint["state_dict"])
    state["multipliers"] = state["multipliers"].new_zeros(schema.num_constraints * schema.label_type.num_outputs)
    return checkpoint | {CHECKPOINT_KEY: entry | {"structure": structure}, "state_dict": state}


def migrate_optimizer_state(stored: dict[str, Any], shapes: Sequence[Sequence[torch.Size]]) -> dict[str, Any]:
    """Return the state dict of a method's default optimiser as AdamW takes it.

    Formats 1 and 2 keep each moment of a parameter group in one vector, under the group's first parameter.

    Args:
        shapes: Those of the parameters in each group.
    """
    groups = stored["param_groups"]
    if "amsgrad" in groups[0] or len(groups) != len(shapes):
        return stored
    state = {}
    for group, group_shapes in zip(groups, shapes, strict=True):
        flat = stored["state"].get(group["params"][0])
        if flat is None:
            continue
        means = _split(flat["mean"], group_shapes)
        squares = _split(flat["square"], group_shapes)
        # load_state_dict refuses a group of another size, in its own words.
        for index, mean, square in zip(group["params"], means, squares, strict=False):
            state[index] = {"step": torch.tensor(float(flat["step"])), "exp_avg": mean, "exp_avg_sq": square}
    return {"state": state, "param_groups": [groups[0] | {"own": True}, *groups[1:]]}


def _split(vector: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Cut a vector into tensors of these shapes. It ends before any parameter that has yet to take a step."""
    sizes = [prod(shape) for shape in shapes]
    parts = pad(vector, (0, sum(sizes) - len(vector))).split(sizes)
    return [part.reshape(shape).clone() for part, shape in zip(parts, shapes, strict=True)]


def migrate_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a ``config.yaml`` without the arguments that its preset no longer takes."""
    model = config.get("model")
    if not isinstance(model, Mapping) or not isinstance(model.get("init_args"), Mapping):
        return dict(config)
    package, _, method = str(model.get("class_path")).rpartition(".")
    if package.partition(".")[0] not in ("", "lightning_fairmeta"):
        return dict(config)
    arguments = _without_removed_arguments(method, model["init_args"])
    return {**config, "model": {**model, "init_args": arguments}}


def identifying_arguments(owner: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return those arguments of a method or a DataModule whose hash marks a command's checkpoints, in every format.

    An argument that format 1 lacked counts only away from its default, so adding one changes no hash.
    """
    ours = [cls for cls in owner.__mro__ if cls.__module__.startswith("lightning_fairmeta.")]
    defaults = {name: own.default for cls in reversed(ours) for name, own in signature(cls).parameters.items()}
    kept = {
        name: value
        for name, value in arguments.items()
        if name in _ARGUMENTS_OF_FORMAT_1 or name not in defaults or value != defaults[name]
    }
    if kept.get("unlabelled", 0.0) is None:
        kept["unlabelled"] = 0.0
    removed = _REMOVED_ARGUMENTS.get(owner.__name__, ()) if owner in ours else ()
    return {name: _DEFAULTS_OF_REMOVED[name] for name in removed} | kept


def _without_removed_arguments(method: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    removed = _REMOVED_ARGUMENTS.get(method, ())
    return {name: value for name, value in arguments.items() if name not in removed}
