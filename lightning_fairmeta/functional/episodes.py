"""The batch that every method trains on."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_fairmeta.errors import InputError, check_counts, quoted
from lightning_fairmeta.labels import LabelType

_ROWS_BEYOND_CHANCE = 10
VALUES_AT_ONCE = 2**21
"""More feature values than this are gathered or scored a part at a time."""


class _Fields(NamedTuple):
    features: Tensor
    targets: Tensor
    groups: Tensor
    mask: Tensor


class Rows(_Fields):
    """Some rows of each of several tasks, padded to one length.

    The rows of one new task have no axis of tasks. Without a mask, their targets and groups may be lists or arrays,
    and the targets None where there are no labels.

    Attributes:
        features: (tasks, rows, ...), the network's input.
        targets: (tasks, rows), floats: 1 for the favourable label, else 0; or a class from 0; or a number.
        groups: (tasks, rows), integer codes from 0.
        mask: (tasks, rows), False for padding. What padding holds has no effect. Without it, every row counts.
    """

    __slots__ = ()

    def __new__(cls, features: Any, targets: Any, groups: Any, mask: Tensor | None = None) -> "Rows":
        if mask is None:
            groups = _as_numbers("groups", groups)
            if targets is None:
                targets = torch.full_like(groups, torch.nan, dtype=torch.float32)
            targets = _as_numbers("targets", targets)
            mask = torch.ones_like(targets, dtype=torch.bool)
        return tuple.__new__(cls, (features, targets, groups, mask))


def _as_numbers(name: str, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    numbers = np.array(values)
    if numbers.dtype.kind not in "biuf":
        raise InputError(
            f"The {name} of Rows must be numbers, but hold {quoted(numbers.ravel().tolist(), 3)}. Code the groups "
            "from 0, in the order of model.schema.group_names, and a favourable label as 1."
        )
    return torch.from_numpy(numbers)


class Episodes(NamedTuple):
    """A batch of tasks: each adapts on its ``support`` rows and is judged on its ``query`` rows.

    Examples:
        >>> codes = torch.tensor([[0, 1, 1]])
        >>> rows = Rows(torch.randn(1, 3, 5), targets=torch.tensor([[1.0, 0, 1]]), groups=codes, mask=codes >= 0)
        >>> Episodes(support=rows, query=rows).to("cpu").query.features.shape
        torch.Size([1, 3, 5])
    """

    support: Rows
    query: Rows

    @classmethod
    def collate(cls, tasks: Sequence[Sequence[Tensor]], shots: int) -> "Episodes":
        """Make a batch of tasks that are each (features, classes, groups), as those of learn2learn's task sets.

        The first ``shots`` rows of each class are a task's support, and the others its query.

        >>> task = torch.randn(6, 3), torch.tensor([0, 0, 0, 1, 1, 1]), torch.tensor([0, 1, 0, 1, 0, 1])
        >>> Episodes.collate([task], shots=1).query.targets
        tensor([[0., 0., 1., 1.]])
        """
        check_counts(1, shots=shots)
        halves = zip(*(_divided(task, shots) for task in tasks), strict=True)
        return cls(*(Rows(*(pad_sequence(list(part), True) for part in zip(*half, strict=True))) for half in halves))

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Episodes":
        """Move every tensor to a device."""
        if all(part.device == device for rows in self for part in rows):
            return self
        # A copy to a CUDA device is safe without waiting for the work that is queued there.
        non_blocking = non_blocking or torch.device(device).type == "cuda"
        return Episodes(*(map_rows(rows, lambda part: part.to(device, non_blocking=non_blocking)) for rows in self))


def _divided(task: Sequence[Tensor], shots: int) -> tuple[Rows, Rows]:
    if len(task) != 3 or not all(isinstance(part, Tensor) for part in task):
        raise InputError(
            "A task must be three tensors: its features, classes and groups. Have the data set give each item as "
            "(features, class, group), with the group as a code from 0."
        )
    rows = Rows(task[0], task[1].float(), task[2])
    first = (rows.targets[:, None] == rows.targets).tril().sum(1) <= shots
    if first.all():
        raise InputError(f"No class has more than shots={shots} rows in a task, so none is left for the query.")
    return map_rows(rows, lambda part: part[first]), map_rows(rows, lambda part: part[~first])


def map_rows(rows: Rows, function: Callable[[Tensor], Tensor]) -> Rows:
    """Apply a function to each of the four tensors."""
    return Rows(*map(function, rows))


def join_rows(parts: Iterable[Rows], dim: int = 0) -> Rows:
    """Concatenate each of the four tensors."""
    return Rows(*(torch.cat(tensors, dim) for tensors in zip(*parts, strict=True)))


def unpadded(rows: Rows) -> list[Rows]:
    """Give each task's unmasked rows, without the axis of tasks."""
    return [Rows(*(part[task[-1]] for part in task)) for task in zip(*rows, strict=True)]


def as_batch(task: Rows) -> Rows:
    """Give one task's rows an axis of tasks. Where it has none, it gets one of padding."""
    return map_rows(task, lambda part: part[None] if len(part) else part.new_zeros(1, 1, *part.shape[1:]))


def unpadded_tasks(batches: Iterable[Episodes]) -> list[Episodes]:
    """Give each task of some batches its own `Episodes` of `unpadded` rows."""
    return [task for batch in batches for task in map(Episodes, *map(unpadded, batch))]


def membership(groups: Tensor, num_groups: int) -> Tensor:
    """Say for each row whether it is in each constrained group, along a new last axis.

    Two groups mirror each other and need one column. More need one each, against the rest.

    >>> membership(torch.tensor([0, 1]), 2).tolist()
    [[False], [True]]
    """
    first = 1 if num_groups == 2 else 0
    return groups.unsqueeze(-1) == torch.arange(first, num_groups, device=groups.device)


def count_constraints(num_groups: int) -> int:
    """Give the number of columns of `membership`."""
    return 1 if num_groups == 2 else num_groups


def append_groups(features: Tensor, groups: Tensor, num_groups: int) -> Tensor:
    """Give the input of a network that may see the group: the features, then `membership`."""
    if features.ndim != groups.ndim + 1:
        shape = tuple(features.shape[groups.ndim :])
        raise InputError(
            f"group_aware=True appends the group to a flat row of features, but a row has shape {shape}. "
            "Put the group into your data set's items, or use group_aware=False."
        )
    return torch.cat([features, membership(groups, num_groups).to(features.dtype)], dim=-1)


def clear_padding(rows: Rows) -> Rows:
    """Set padding to zero, since a NaN there would survive multiplication by the mask."""
    wide = rows.mask.reshape(rows.mask.shape + (1,) * (rows.features.ndim - 2))
    return Rows(
        rows.features.masked_fill(~wide, 0),
        rows.targets.masked_fill(~rows.mask, 0),
        rows.groups.masked_fill(~rows.mask, 0),
        rows.mask,
    )


def groups_are_labels(rows: Rows) -> bool:
    """Say whether groups equal the targets, in more rows outside the commonest group than chance explains."""
    groups = rows.groups[rows.mask].long()
    is_same = bool((groups == rows.targets[rows.mask]).all())
    return is_same and len(groups) - int(groups.bincount(minlength=1).max()) >= _ROWS_BEYOND_CHANCE


def check_rows(rows: Rows, num_groups: int, label_type: LabelType, name: str) -> None:
    """Refuse rows that the formulas would misread."""
    _check_shapes(rows, name)
    check_values(rows, num_groups, label_type, name)


def _check_shapes(rows: Rows, name: str) -> None:
    shape = rows.features.shape[:2]
    for field in ("targets", "groups", "mask"):
        found = getattr(rows, field).shape
        if len(found) != 2 or found != shape:
            raise InputError(
                f"{name}.{field} has shape {tuple(found)}, but {name}.features has {tuple(rows.features.shape)}. "
                "Give (tasks, rows) and (tasks, rows, ...)."
            )
    if rows.mask.dtype != torch.bool:
        raise InputError(f"{name}.mask is {rows.mask.dtype}. Give a boolean tensor, False for padding.")


def check_values(rows: Rows, num_groups: int, label_type: LabelType, name: str) -> None:
    """Refuse targets and groups that are none. On an accelerator this waits for the device."""
    label_type.check_targets(rows.targets[rows.mask], f"{name}.targets")
    groups = rows.groups[rows.mask]
    if len(wrong := groups[(groups < 0) | (groups >= num_groups) | (groups != groups.long())]):
        raise InputError(
            f"{name}.groups holds {quoted(wrong.unique())}, but num_groups={num_groups} allows the codes 0 to "
            f"{num_groups - 1}. Recode the groups or raise num_groups."
        )


def check_episodes(batch: Any, num_groups: int, label_type: LabelType) -> None:
    """Refuse a batch from a user's own loader that is not well-formed `Episodes`."""
    check_form(batch)
    for name, rows in zip(Episodes._fields, batch, strict=True):
        check_values(rows, num_groups, label_type, name)


def check_form(batch: Any) -> None:
    """Refuse a batch by its types and shapes alone."""
    if not isinstance(batch, Episodes) or not all(isinstance(rows, Rows) for rows in batch):
        raise InputError(
            f"The loader gave a {type(batch).__name__}. Yield Episodes(support=Rows(...), query=Rows(...)), "
            "or use an EpisodicDataModule."
        )
    _check_shapes(batch.support, "support")
    _check_shapes(batch.query, "query")
    support = batch.support.features.shape
    query = batch.query.features.shape
    if support[0] != query[0] or support[2:] != query[2:]:
        raise InputError(
            f"support.features has shape {tuple(support)} and query.features {tuple(query)}. "
            "They may differ only in the number of rows."
        )
