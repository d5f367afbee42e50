"""Brings the stored dictionaries of earlier releases to the newest format. No function changes its argument."""

from collections.abc import Mapping, Sequence
from inspect import signature
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.binary import BinaryCorrection
from lightning_fairmeta.correction.heads import HeadPrior
from lightning_fairmeta.correction.prior import correcting
from lightning_fairmeta.correction.rule import LinearHead
from lightning_fairmeta.correction.trees import Trees
from lightning_fairmeta.correction.variation import SPREADS
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.labels import BINARY
from lightning_fairmeta.serving.old_tasks import convert_tasks

CHECKPOINT_KEY = "fairmeta"
"""The key of this package's entry in a Lightning checkpoint, and in the metadata of a method's state dict."""
CHECKPOINT_VERSION = 3
MODEL_VERSION = 3

_INNER_STEPS_OF_FORMAT_2 = 5
_TAKEN_DURING_A_FIT = "Its state_dict was taken during a fit, so its correction belongs to earlier weights. Fit again."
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
    """Format 2 replaced the correction."""
    entry = checkpoint[CHECKPOINT_KEY]
    migrated = checkpoint | {CHECKPOINT_KEY: entry | {"format_version": 2}}
    stored = _under("prior.", checkpoint["state_dict"])
    if not stored:
        return migrated
    state = {name: tensor for name, tensor in checkpoint["state_dict"].items() if not name.startswith("prior.")}
    with correcting():
        converted = _converted_correction(stored, entry["structure"]).state_dict(prefix="prior.")
    return migrated | {"state_dict": state | converted}


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _rule_1_to_2(rule: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Format 2 gave a rule trees, a threshold, and a shift that had been part of the linear bias."""
    no_trees = Trees(len(rule["groups.bias"])).state_dict(prefix="trees.")
    return {**rule, **no_trees, "threshold": torch.zeros(()), "shift": torch.zeros(())}


def _with_empty_head(tensors: Mapping[str, Tensor], rule: str, prior: str | None = None) -> dict[str, Tensor]:
    """Format 3 gave a rule a head, and a correction its prior. Both are 0 here, so labels only shift a task's logits.

    Args:
        rule: The prefix of the rule's tensors, and ``prior`` that of the correction's, where there is one.
    """
    linear = tensors.get(f"{rule}linear.weight")
    if linear is None:
        return dict(tensors)
    outputs, inputs = linear.shape
    head = LinearHead(inputs, outputs).to(linear.dtype)
    added = head.state_dict(prefix=f"{rule}head.")
    if prior is not None:
        added |= HeadPrior(head).double().state_dict(prefix=f"{prior}heads.")
    return {**tensors, **added}


def _converted_correction(stored: Mapping[str, Tensor], structure: Mapping[str, Any]) -> BinaryCorrection:
    """Keep the stored rule with its linear group model, and the spreads between tasks that format 1 had.

    What it did not store keeps its default, such as a rate of positive decisions of one half, at which a contrast is
    twice a difference of rates.
    """
    groups, inputs = stored["rule.groups.weight"].shape
    aim = Aim(structure["criterion"], structure["max_gap"])
    correction = BinaryCorrection(inputs, groups, aim, structure["group_aware"])
    rule = correction.rule
    gaps = correction.gaps
    rule.load_state_dict(_with_empty_head(_rule_1_to_2(_under("rule.", stored)), ""))

    def of_each_group(columns: Tensor, total: float) -> Tensor:
        return torch.cat([total - columns, columns], dim=1) if groups == 2 else columns

    correction.mixes.usual = of_each_group(rule.shares, 1).clamp(min=1e-6).log().softmax(1)
    gaps.limit_multipliers(correction.mixes.usual, rule.compared.mean(0))
    # Its spreads were those of one group's rate less the others'. Two groups each get half of that variance.
    spreads = stored["spreads"].to(rule.shares).view_as(rule.shares)
    halved = 0.5 if groups == 2 else 1
    gaps.spread.set_typical(2 * halved**0.5 * spreads.mean(1))
    correction.label_shift.set_typical((stored["offset_variance"].to(spreads) / 2).sqrt().clamp(min=1e-3))
    # Wherever a multiplier was needed, it held the mean gap one spread inside the limit.
    limit = aim.max_gap * (1 if groups == 2 else 0.5)
    left = rule.multipliers.view_as(spreads).sign() * (limit - spreads).clamp(min=0)
    gaps.multipliers = rule.multipliers.clone()
    gaps.contrasts = of_each_group(2 * halved * left, 0)
    if aim.needs_labels:
        logit, surprise, bias = stored["label_model"].to(spreads).split([1, rule.columns, 1])
        correction.stand_in_shift.set_typical(SPREADS[0].expand(groups))
        correction.label_model[-1] = torch.cat([logit, surprise, -surprise, bias])
    return correction


def _checkpoint_2_to_3(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 3 has every key of the entry, and no argument of a preset that cannot affect it."""
    # None says that the names were not recorded, so those of the receiving network hold.
    defaults = {"fitted": True, "frozen": None, "optimized": None}
    entry = defaults | checkpoint[CHECKPOINT_KEY] | {"format_version": 3}
    entry["schema"] = _schema_2_to_3(entry["schema"])
    entry["seen_tasks"] = _seen_tasks_2_to_3(entry["seen_tasks"])
    migrated = dict(checkpoint)
    if "max_gap" in entry["structure"]:
        refusal = _TAKEN_DURING_A_FIT if entry.pop("outdated", False) else None
        inner_steps = checkpoint.get("hyper_parameters", {}).get("inner_steps", _INNER_STEPS_OF_FORMAT_2)
        entry = {"averaged": [], "refusal": refusal, "inner_steps": inner_steps} | entry
        migrated["state_dict"] = _with_empty_head(checkpoint["state_dict"], "prior.rule.", "prior.")
    migrated[CHECKPOINT_KEY] = entry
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


def _schema_2_to_3(schema: dict[str, Any]) -> dict[str, Any]:
    """Format 3 always stores the label, names its type, and has more of what training saw."""
    labels = {"target_type": "binary"} | (schema["labels"] or BINARY.to_plain())
    return schema | {"labels": labels, "usual": [], "group_spellings": [], "missing": {}}


def _seen_tasks_2_to_3(hashes: dict[str, list[str]]) -> dict[str, Any]:
    """Format 3 stores the task columns' names, for which their hash must stand in, and sketches of the rows."""
    splits = {split: stored for split, stored in hashes.items() if split != "task columns"}
    return {"columns": hashes.get("task columns", [])[:1], "hashes": splits, "sketches": {}}


Saved = tuple[dict[str, Any], dict[str, Tensor]]


def migrate_model(description: dict[str, Any], tensors: dict[str, Tensor]) -> Saved:
    """Return the description and the tensors of a saved model or correction in the newest format."""
    for version, step in ((1, _model_1_to_2), (2, _model_2_to_3)):
        if description["format_version"] == version:
            description, tensors = step(description, tensors)
    return description, tensors


def kind_of(description: Mapping[str, Any]) -> Any:
    """Say what a description of any format is of. Before format 3, only its keys tell."""
    if "kind" in description:
        return description["kind"]
    return next((kind for kind in ("correction", "tasks") if kind in description), "model")


def _model_1_to_2(description: dict[str, Any], tensors: dict[str, Tensor]) -> Saved:
    task = {"columns": [], "tasks": [], "learned_from": []} | description.get("task", {})
    tensors = _rule_1_to_2(tensors) if description["blueprint"]["corrected"] else tensors
    return description | {"format_version": 2, "task": task}, tensors


def _model_2_to_3(description: dict[str, Any], tensors: dict[str, Tensor]) -> Saved:
    """Format 3 stores the model of one task as it does those of many, and no network that only picks out a score."""
    kind = kind_of(description)
    common = {"format_version": 3, "kind": kind, "schema": _schema_2_to_3(description["schema"])}
    if kind == "correction":
        common["seen_tasks"] = _seen_tasks_2_to_3(description["seen_tasks"])
        return description | common, _with_empty_head(tensors, "rule.", "")

    if description["blueprint"]["corrected"]:
        tensors = _with_empty_head(tensors, "")
    architecture = description["blueprint"] | {"reads_scores": description["blueprint"]["method"] == "TaskCorrection"}
    of_one_task = ("fairmeta.used_rows", "fairmeta.profile")
    dropped = (*of_one_task, "network.") if architecture["reads_scores"] else of_one_task
    migrated = {name: tensor for name, tensor in tensors.items() if not name.startswith(dropped)}
    tasks = description.get("tasks")
    if tasks is None:
        tasks = {"": description}
        for name in tensors.keys() & of_one_task:
            migrated[f"fairmeta.tasks.{name}"] = tensors[name].flatten()
            migrated[f"fairmeta.sizes.{name}"] = torch.tensor([tensors[name].numel()])
    empty: dict[str, Any] = {"name": None, "labelled": 0, "unlabelled": 0, "cautions": [], "forecast": None}
    tasks = {
        key: {name: task.get(name, default) for name, default in empty.items()} | {"hashes": task["task"]["tasks"]}
        for key, task in tasks.items()
    }
    for task in tasks.values():
        task["steering"] = {}
        if task["forecast"]:
            task["forecast"] = {"selected": None, "has_unseen_group": False} | task["forecast"]
    migrated = convert_tasks(tasks, migrated, Schema.from_plain(common["schema"]))
    columns = description.get("task_columns", description["task"]["columns"][:1])
    seen = {"columns": columns, "hashes": {"train": description["task"]["learned_from"]}, "sketches": {}}
    if kind == "tasks":
        forecast = next(iter(tasks.values()))["forecast"]
        common["fit_capacity"] = forecast["aim"]["capacity"] if forecast else None
    return common | {"architecture": architecture, "seen_tasks": seen, "tasks": tasks}, migrated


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
    defaults: dict[str, Any] = {}
    for cls in reversed(ours):
        defaults |= {parameter.name: parameter.default for parameter in signature(cls).parameters.values()}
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
