"""What a fitted correction does at the earlier tasks: what it takes for the group, and who gains and loses."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from lightning_fairmeta.correction.proxies import proxy_shares
from lightning_fairmeta.data.store import PADDING
from lightning_fairmeta.errors import as_amount
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import VALUES_AT_ONCE, map_rows
from lightning_fairmeta.functional.networks import sharing_weights
from lightning_fairmeta.serving.adapting import Learned
from lightning_fairmeta.serving.changes import Outcomes, changes_by, figure_names, largest_changes
from lightning_fairmeta.serving.rows import require_table
from lightning_fairmeta.tables.dialect import Table
from lightning_fairmeta.tables.terminal import as_table, printable

if TYPE_CHECKING:
    from lightning_fairmeta.data.store import RowStore
    from lightning_fairmeta.data.table import TaskTable

# A sample keeps the end of a fit quick. In one of this size, a value that 1% of the people have still has 200 rows.
_MOST_TASKS = 40
_MOST_ROWS = 20_000
_MOST_VALUES = 4 * VALUES_AT_ONCE
# Every column costs a pass of the trees over these.
_ROWS_FOR_PROXIES = 1000
_NAMED_PROXIES = 5
_PRINTED_CHANGES = 3


@dataclass(frozen=True)
class Review:
    """A correction's proxies, and its changes at the earlier tasks. It holds no row.

    Attributes:
        proxies: Each column's share in the estimate of the group, from the largest. None for a rule that sees it.
        changes: The table of `Model.changes`, with each task adapted on its rows without their labels.
    """

    schema: Schema
    proxies: pd.Series | None
    changes: pd.DataFrame

    @classmethod
    def of(cls, learned: Learned, table: "TaskTable", store: "RowStore", tasks: np.ndarray) -> "Review":
        """Adapt to a sample of some tasks, whose rows ``store`` holds as the correction learned from them."""
        schema = learned.schema
        architecture = learned.architecture
        positions = _sample(table, tasks, store.row_size)
        rows = store.gather(positions)
        no_rows = map_rows(rows._replace(mask=torch.zeros_like(rows.mask)), lambda part: part[:, :1])
        unlabelled = rows._replace(targets=torch.full_like(rows.targets, torch.nan))
        rule: Any
        rule, weights = learned.adapt_to(no_rows, unlabelled).whole()
        inputs = architecture.inputs(rows.features, rows.groups, schema.num_groups, rule)
        terms = []
        with torch.no_grad():
            for task, mask in enumerate(rows.mask):
                task_weights = {name: stacked[task].to(rule.blend) for name, stacked in weights.items()}
                of_task: Any = sharing_weights(rule, task_weights)
                terms.append(of_task.explain(inputs[task, mask]))
        sizes = rows.mask.sum(1).numpy()
        of_tasks = np.split(np.arange(sizes.sum()), sizes.cumsum()[:-1])
        outcomes = Outcomes.of(torch.cat(terms), schema.label_type, of_tasks if learned.capacity else [])
        cells = Table(table.frame.iloc[positions[positions != PADDING]], table.notation)
        changes = changes_by(cells, outcomes, schema, table.roles.task)
        if architecture.group_aware:
            return cls(schema, None, changes)
        # Each task's rows are shuffled, so a row's neighbour is a random other row of it.
        features = inputs[rows.mask]
        step = max(1, len(features) // _ROWS_FOR_PROXIES)
        shares = proxy_shares(rule, require_table(schema), features[::step], features.roll(1, 0)[::step])
        return cls(schema, shares, changes)

    @property
    def group_aware(self) -> bool:
        return self.proxies is None

    def about_proxies(self) -> str:
        """Name the columns from which the group is estimated, or nothing where it is known."""
        if self.proxies is None:
            return ""
        if self.proxies.empty:
            return "No column tells of the group, so the correction cannot move the gap."
        named = self.proxies.head(_NAMED_PROXIES)
        parts = [f"{printable(name)} ({share:.2f})" for name, share in named.items() if share >= 0.01]
        if rest := len(self.proxies) - len(parts):
            parts.append(f"{rest:,} more")
        listed = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
        return f"The group is estimated from {listed}, by share. proxies= limits those columns."

    def __str__(self) -> str:
        label_type = self.schema.label_type
        largest = largest_changes(self.changes, label_type, _PRINTED_CHANGES)
        if label_type.is_amount:
            largest = largest.assign(**{name: largest[name].map(as_amount) for name in figure_names(label_type)})
        lines = [self.about_proxies()]
        if len(largest):
            records: Any = largest.to_dict("records")
            lines += ["The largest falls and rises that the correction makes at the earlier tasks:", as_table(records)]
        return "\n".join(filter(None, lines)) or "The correction changes no decision at the earlier tasks."


def _sample(table: "TaskTable", tasks: np.ndarray, row_size: int) -> np.ndarray:
    """Return the positions of some rows of some tasks, in a random order and padded to (tasks, rows)."""
    generator = np.random.default_rng(0)
    tasks = generator.permutation(tasks)[:_MOST_TASKS]
    most = max(1, min(_MOST_ROWS, _MOST_VALUES // row_size) // len(tasks))
    chosen = [generator.permutation(np.flatnonzero(table.tasks == task))[:most] for task in tasks]
    width = max(map(len, chosen))
    return np.stack([np.pad(rows, (0, width - len(rows)), constant_values=PADDING) for rows in chosen])
