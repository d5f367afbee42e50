"""From a new task's rows to its model, in the same way for every method and for `TaskCorrection`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from lightning_fairmeta.auditing.independence import repeat_evenly
from lightning_fairmeta.auditing.intervals import gap_interval, ratio_interval
from lightning_fairmeta.auditing.task_identity import SeenTasks, several_tasks, tasks_in
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.forecast import Forecaster
from lightning_fairmeta.correction.remarks import EXCESS_WORTH_A_WARNING, about_cost, advice
from lightning_fairmeta.deploy.classifier import Architecture, Classifier
from lightning_fairmeta.deploy.model import AdaptedModel
from lightning_fairmeta.deploy.rows import NewTask
from lightning_fairmeta.errors import DivergedError, warn
from lightning_fairmeta.tables.schema import Schema

Adapted = tuple[nn.Module, Forecaster | None]
"""A whole classifier that shares no trained weight with its maker and, where it has a correction, its forecaster."""
_COPIES = "Many rows look like copies of others, so the model trusts them too much. Give each person once."
_SURE = 0.99
_SHARE_WORTH_A_WARNING = 0.02


@dataclass(frozen=True)
class Learned:
    """What a fitted model knows of its data.

    Attributes:
        splits: Those that it learned from.
    """

    schema: Schema
    architecture: Architecture
    seen_tasks: SeenTasks
    splits: Sequence[str]

    def adapt(self, task: NewTask, adapt_to: Callable[[NewTask], Adapted]) -> AdaptedModel:
        """Check a task's rows, have ``adapt_to`` make its classifier, and check that."""
        with_unlabelled = self.architecture.corrected
        warn(*task.shortcomings(with_unlabelled))
        used_rows = task.fingerprints(with_unlabelled)
        named = tasks_in(task.labelled.unread, self.seen_tasks.columns)
        doubts = [_COPIES] * bool(repeat_evenly(used_rows)) + several_tasks(named)
        warn(*doubts, *self.seen_tasks.already_learned(named, self.splits))
        network, forecaster = adapt_to(task)
        if not all(tensor.isfinite().all() for tensor in network.parameters()):
            raise DivergedError("Adapting gave weights that are not finite. Look for extreme values in the rows.")
        classifier = Classifier(network.cpu().eval(), self.architecture, self.schema)
        if forecaster:
            missed = list(_missed_aims(classifier, task, forecaster.aim))
            warn(*missed, *about_cost(forecaster, self.architecture.group_aware))
            forecaster.cautions.extend(doubts + missed)
        return AdaptedModel(classifier, used_rows, self.seen_tasks.adapted_to(named, self.splits), forecaster)


def _missed_aims(classifier: Classifier, task: NewTask, aim: Aim) -> Iterator[str]:
    """Say where the task's own rows show that the correction missed its bound or its capacity."""
    labelled = classifier.count_cells(task.labelled)
    # Selection rates ignore the labels, so a missing one may count as either.
    counts = labelled + classifier.count_cells(task.unlabelled._replace(targets=task.unlabelled.targets.nan_to_num()))
    decided, then = counts.sum(1), f"against {aim.bound}. {advice(classifier.architecture.group_aware)}"
    if aim.min_ratio is None:
        least = gap_interval(counts if aim.criterion == "demographic_parity" else labelled, aim.criterion, _SURE)[0]
        if least > aim.max_gap + EXCESS_WORTH_A_WARNING:
            yield f"On the rows that it adapted on, the gap is still at least {least:.2f}, {then}"
    elif (most := ratio_interval(decided[:, :: -1 if aim.adverse else 1], _SURE)[1]) < aim.min_ratio:
        yield f"On the rows that it adapted on, the impact ratio is still at most {most:.2f}, {then}"
    if aim.capacity is not None and (rows := decided.sum()):
        share, noise = decided[:, 1].sum() / rows, math.sqrt(aim.capacity * (1 - aim.capacity) / rows)
        if abs(share - aim.capacity) > _SHARE_WORTH_A_WARNING + 2 * noise:
            yield (
                f"The model selects {share:.1%} of the rows that it adapted on, against capacity={aim.capacity}. Rows "
                "with equal scores all get one decision, so give a finer score, or more unlabelled rows."
            )
