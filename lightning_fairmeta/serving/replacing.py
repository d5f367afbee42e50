"""Whether a saved model is an earlier version of the one that is to take its place.

A correction is, if it has the same settings and was fitted on the same table. Adapted models are, if they come from
the same fit and the new ones cover all their tasks.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from lightning_fairmeta.core.codebook import joint_key, normalise
from lightning_fairmeta.errors import quoted
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.serving.architecture import Architecture
from lightning_fairmeta.serving.migrations import Saved
from lightning_fairmeta.serving.seen import SeenTasks
from lightning_fairmeta.serving.task import VALUES


def what_would_be_lost(earlier: Saved, new: Saved, is_old_format: bool = False) -> str | None:
    """Describe what an earlier model has that a new one of its kind does not take over, if there is anything."""
    earlier_description, earlier_tensors = earlier
    new_description, new_tensors = new
    if earlier_description["kind"] == "correction":
        return _other_correction(earlier_description, new_description, is_old_format)
    if _design(earlier_description) != _design(new_description) or not _share_weights(earlier_tensors, new_tensors):
        return "a model of another checkpoint or correction"
    new_tasks = new_description["tasks"]
    lost = [
        task["name"]
        for key, task in earlier_description["tasks"].items()
        if key not in new_tasks or not set(task["hashes"]) <= set(new_tasks[key]["hashes"])
    ]
    if lost == [None]:
        return "the model of another task"
    return f"a model of {quoted(lost)}" if lost else None


def other_subject(earlier: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """Describe the tasks, groups or decisions of earlier models, if new ones could not go on with their record."""
    columns = earlier["seen_tasks"]["columns"]
    if not SeenTasks(columns).has_columns(new["seen_tasks"]["columns"]):
        return f"tasks in {quoted(columns)}"
    old = Schema.from_plain(earlier["schema"])
    schema = Schema.from_plain(new["schema"])
    if joint_key(old.sensitive) != joint_key(schema.sensitive):
        return f"groups in {quoted(old.sensitive)}"
    if _meaning_of_decisions(old) != _meaning_of_decisions(schema):
        return f"decisions on another label, or other values of it ({old.label_type.column!r})"
    return None


def _meaning_of_decisions(schema: Schema) -> tuple[Any, ...]:
    """Return what the numbers in a record stand for. Amounts are in the user's unit, whatever their scale in a fit."""
    label = schema.label_type.to_plain()
    return normalise(label["column"]), label["target_type"], set(label.get("positive", ())), label.get("keys")


def about_lost_capacities(
    earlier: Mapping[str, float], new: Mapping[str, float], names: Mapping[str, Any]
) -> Iterator[str]:
    """Say which of some new tasks, given as names by key, had a capacity of their own and have none now."""
    lost = {names[key]: share for key, share in earlier.items() if key in names and key not in new}
    if lost:
        yield (
            f"The earlier models of {quoted(lost)} had their own capacities ({quoted(lost.values())}), and the new "
            "ones have not. To keep those, adapt again with capacity=."
        )


def _other_correction(earlier: dict[str, Any], new: dict[str, Any], is_old_format: bool) -> str | None:
    for name, value in earlier["correction"].items():
        if new["correction"].get(name) != value:
            return f"a correction whose {name} is {value!r}"

    def table_of(description: dict[str, Any]) -> tuple[Any, ...]:
        schema = Schema.from_plain(description["schema"])
        # An earlier release encoded the same rows in another way.
        encoder = None if is_old_format else schema.encoder
        return description["seen_tasks"]["hashes"], schema.sensitive, schema.label_type.column, encoder

    return None if table_of(earlier) == table_of(new) else "a correction of another table"


def _design(description: dict[str, Any]) -> tuple[Architecture, Schema]:
    return Architecture(**description["architecture"]), Schema.from_plain(description["schema"])


def _share_weights(earlier: dict[str, Tensor], new: dict[str, Tensor]) -> bool:
    """Compare the networks from which the tasks adapted.

    Before format 3, the model of one task had its own weights in the place of those, so they are passed over.
    """
    adapted = {name.removeprefix(VALUES) for name in new.keys() - earlier.keys()}
    shared = [name for name in earlier.keys() - adapted if not name.startswith("fairmeta.")]
    return all(name in new and earlier[name].equal(new[name]) for name in shared)
