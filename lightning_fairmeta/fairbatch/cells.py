"""The (label, group) cells of a data set, and each row's place among them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.fairbatch.columns import Columns, plain


@dataclass(frozen=True)
class CellLayout:
    """The cells, without their rows.

    Attributes:
        labels: In the order of the columns of the logits.
        groups: In the order of their first rows, so that no result depends on their names.
        sizes: (labels, groups), the rows of each cell. For episodes, they are of a large number of draws.
        positive: The favourable label's place, or None where there are more than two and none was named.
        weighted: How much of each cell the user's own sampler would draw, where that is not ``sizes``.
    """

    labels: list[Any]
    groups: list[Any]
    sizes: np.ndarray
    positive: int | None
    weighted: np.ndarray | None = None

    @cached_property
    def natural(self) -> np.ndarray:
        """Each cell's share of the batches that nobody steers."""
        amounts = self.sizes if self.weighted is None else self.weighted
        return amounts / amounts.sum()

    def named(self, values: np.ndarray) -> dict[tuple[Any, Any], float]:
        """Give the value of each cell that has rows, by (label, group)."""
        return {(self.labels[y], self.groups[z]): float(values[y, z]) for y, z in np.argwhere(self.sizes > 0)}

    def where(self, chosen: np.ndarray) -> str:
        """Name some cells for a message."""
        return quoted((self.labels[y], self.groups[z]) for y, z in np.argwhere(chosen))

    def check(self, criterion: str) -> None:
        """Refuse cells on which the criterion has no meaning, and name those that are empty."""
        present = self.sizes > 0
        if present.any(0).sum() < 2:
            raise InputError(
                f"groups holds only {quoted(self.groups) or 'missing values'}. A gap needs at least two groups."
            )
        if self.positive is None and criterion in ("equal_opportunity", "demographic_parity"):
            raise InputError(
                f"criterion={criterion!r} is about one favourable label, but targets holds {len(self.labels)} "
                f"classes: {quoted(self.labels)}. Name it with positive=, or use 'equalized_odds' or 'loss_parity'."
            )
        shared = present.sum(1) >= 2
        if criterion != "loss_parity" and not (shared[self.positive] if "opportunity" in criterion else shared.any()):
            raise InputError(
                f"The (label, group) cells {self.where(~present)} are empty, which leaves criterion={criterion!r} "
                "no two groups to trade rows between. Add such rows, or merge groups."
            )
        if not present.all():
            warn(
                f"The (label, group) cells {self.where(~present)} are empty. They cannot be drawn, and a gap "
                "within a label compares only the groups that have it."
            )


def code_cells(
    columns: Columns,
    positive: Any,
    classes: Sequence[Any] | None = None,
    known: Sequence[tuple[list[Any], list[Any]]] | None = None,
) -> tuple[CellLayout, np.ndarray]:
    """Give the layout, and each row's place in it once flattened. After it come the labels' rows without a group.

    Args:
        known: `Columns.distinct` of every process, where they hold different rows.
    """
    known = known or [columns.distinct()]
    labels = ordered_labels({label for names, _ in known for label in names}, classes or columns.order)
    groups = list(dict.fromkeys(group for _, names in known for group in names))
    of_label, of_group, size = codes(columns.targets, labels), codes(columns.groups, groups), len(labels) * len(groups)
    cells = np.where(of_group < 0, size + of_label, of_label * len(groups) + of_group)
    sizes = np.bincount(cells, minlength=size)[:size].reshape(len(labels), len(groups))
    return CellLayout(labels, groups, sizes, find_positive(positive, labels)), cells


def ordered_labels(distinct: set[Any], classes: Sequence[Any] | None) -> list[Any]:
    """Give the labels in the order of the model's outputs: that of ``classes``, or else sorted."""
    if classes is not None and (unnamed := distinct - set(classes)):
        raise InputError(f"targets holds {quoted(unnamed)}, but classes= names only {quoted(classes)}.")
    try:
        labels = sorted(distinct) if classes is None else list(classes)
    except TypeError:
        raise InputError(f"targets mixes types that have no order: {quoted(distinct)}. Give one type.") from None
    if len(distinct) < 2:
        raise InputError(
            f"targets holds only {quoted(distinct) or 'no value'}. A classifier needs two classes, not one class."
        )
    if len(labels) > 2 and any(isinstance(label, float) and not label.is_integer() for label in labels):
        raise InputError(f"targets holds {quoted(labels)}, which are no classes. FairBatch serves classifiers only.")
    return [int(label) if isinstance(label, float) and label.is_integer() else label for label in labels]


def codes(values: list[Any], names: Sequence[Any]) -> np.ndarray:
    """Give each value's place among some names, or -1."""
    places = defaultdict(lambda: -1, {name: place for place, name in enumerate(names)})
    return np.fromiter(map(places.__getitem__, values), dtype=np.int64, count=len(values))


def find_positive(positive: Any, labels: list[Any]) -> int | None:
    if positive is None and len(labels) > 2:
        return None
    if positive is None and 1 not in labels:
        raise InputError(f"targets holds {quoted(labels)}. Say which is the favourable label with positive=.")
    wanted = 1 if positive is None else plain(positive)
    if wanted not in labels:
        raise InputError(f"positive={positive!r} never occurs in targets. Choose among {quoted(labels)}.")
    return labels.index(wanted)
