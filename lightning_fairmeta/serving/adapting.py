"""From new tasks' rows to their models, in the same way for every method and for `TaskCorrection`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_fairmeta.auditing.batches import Scale, in_batches
from lightning_fairmeta.core.bounds import Bounds
from lightning_fairmeta.core.codebook import as_list, digest, find_columns, joint_key
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.prior import TaskRules
from lightning_fairmeta.correction.remarks import EXCESS_WORTH_A_WARNING, about_cost, advice
from lightning_fairmeta.errors import DivergedError, InputError, counted, quoted, warn
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Rows, join_rows
from lightning_fairmeta.functional.networks import Weights, sharing_weights, tensors_of
from lightning_fairmeta.labels import BINARY
from lightning_fairmeta.serving.adapted_tasks import AdaptedTasks, Member
from lightning_fairmeta.serving.classifier import Architecture, Classifier
from lightning_fairmeta.serving.independence import repeat_evenly
from lightning_fairmeta.serving.model import AdaptedModel
from lightning_fairmeta.serving.new_tasks import Given, NewTasks, read_task, read_tasks
from lightning_fairmeta.serving.record import TaskRecord
from lightning_fairmeta.serving.task_identity import SeenTasks, several_tasks, task_columns, tasks_in
from lightning_fairmeta.tables.dialect import Dialect

_COPIES = "Many rows look like copies of others, so the model trusts them too much. Give each person once."
_SURE = 0.99
_SHARE_WORTH_A_WARNING = 0.02
# Enough to spread the cost of each call, and few enough for the progress bar to move.
_TASKS_AT_ONCE = 256


class Adapted(NamedTuple):
    """What a method makes of a batch of tasks.

    Attributes:
        network: The whole classifier of a task without rows. It shares no tensor with its maker.
        weights: Those of its tensors that are each task's own, by name, with a leading axis of tasks.
        rules: Where there is a correction, what it knows of these tasks.
        doubts: What the method has to say about some of them, by their place.
    """

    network: nn.Module
    weights: Weights
    rules: TaskRules | None = None
    doubts: Mapping[int, str] = {}


class _Task(NamedTuple):
    """A task's place among the `NewTasks`, the shared network with its own tensors, and what to tell the user."""

    place: int
    network: nn.Module
    weights: Weights
    record: TaskRecord
    remarks: list[str]


@dataclass(frozen=True)
class Learned:
    """What a fitted model knows of its data, and how it adapts.

    Attributes:
        splits: Those that it learned from.
        adapt_to: Takes the labelled and the unlabelled rows of up to ``tasks_at_once`` tasks, on the CPU.
    """

    schema: Schema
    architecture: Architecture
    seen_tasks: SeenTasks
    splits: Sequence[str]
    adapt_to: Callable[[Rows, Rows], Adapted]
    tasks_at_once: int = _TASKS_AT_ONCE

    def adapt(self, rows: Given, unlabelled: Given, dialect: Dialect) -> AdaptedModel:
        """Give one task its model, and warn of all that is amiss."""
        encoded = read_task(self.schema, rows, unlabelled, dialect)
        tasks = NewTasks(self.schema, encoded, np.zeros(len(encoded.index), dtype=int), 1, self.architecture.corrected)
        (task,) = self._adapt(tasks, [tasks_in(encoded.unread, self.seen_tasks.columns)])
        warn(*task.remarks)
        network = sharing_weights(task.network, task.weights)
        return AdaptedModel(Classifier(network, self.architecture, self.schema), task.record)

    def adapt_all(self, rows: Given, unlabelled: Given, task: Any, verbose: bool, dialect: Dialect) -> AdaptedTasks:
        """Give each task its model, with what is amiss in its row of the summary."""
        encoded, (codes, keys, names), columns, far = read_tasks(
            self.schema, rows, unlabelled, dialect, lambda table: self._task_columns(table, task)
        )
        tasks, members = NewTasks(self.schema, encoded, codes, len(keys), self.architecture.corrected), {}
        hashes = [digest(joint_key(columns))]
        adapted = self._adapt(tasks, [{digest(key): name} for key, name in zip(keys, names, strict=True)])
        for one in tqdm(adapted, "Adapting", len(keys), leave=False, unit="task", disable=not verbose):
            place, record = one.place, replace(one.record, task=replace(one.record.task, columns=hashes))
            remarks = [*_about_reading(tasks.left_out[place], far.get(place, [])), *one.remarks]
            remarks += record.forecaster.cautions if record.forecaster else []
            sizes = int(tasks.labelled[place]), int(tasks.unlabelled[place])
            members[keys[place]] = Member(names[place], *sizes, list(dict.fromkeys(remarks)), one.weights, record)
        unknown = TaskRecord(self.seen_tasks.adapted_to({}, self.splits))
        shared = AdaptedModel(Classifier(one.network, self.architecture, self.schema), unknown)
        sites = AdaptedTasks(shared, list(map(str, columns)), members)
        if verbose:
            print(sites)
        elif doubted := [member.name for member in members.values() if member.cautions]:
            warn(
                f"The summary has cautions for {len(doubted):,} of {counted(len(keys), 'task')}: {quoted(doubted, 5)}."
            )
        return sites

    def _task_columns(self, table: pd.DataFrame, task: Any) -> list[Any]:
        if named := as_list(task):
            return find_columns(table, named, "task=")
        if found := task_columns(self.schema.other_columns(table), self.seen_tasks.columns):
            return found
        raise InputError(
            "The rows have no task column of the name that training had. Name theirs with task=. "
            f"Their columns are {quoted(table.columns, 30)}."
        )

    def _adapt(self, tasks: NewTasks, named: Sequence[Mapping[str, Any]]) -> Iterator[_Task]:
        """Adapt in batches. ``named`` maps the hashes of the tasks that each one's rows name to those names."""
        for batch, support, unlabelled in tasks.batches(min(self.tasks_at_once, _TASKS_AT_ONCE)):
            network, weights, rules, more = self.adapt_to(support, unlabelled)
            own = _own_weights(network.cpu().eval(), weights, [named[place] for place in batch])
            missed = self._missed_aims(rules, join_rows([support, unlabelled], dim=1)) if rules else ()
            for index, place in enumerate(batch.tolist()):
                doubts = [_COPIES] * bool(repeat_evenly(tasks.used_rows[place])) + several_tasks(named[place])
                doubts += [said[index] for said in (more, *missed) if index in said]
                remarks = [
                    *tasks.shortcomings(place),
                    *doubts,
                    *self.seen_tasks.already_learned(named[place], self.splits),
                ]
                if forecaster := rules and rules.forecasters[index]:
                    remarks += about_cost(forecaster, self.architecture.group_aware)
                    forecaster.cautions.extend(doubts)
                task = self.seen_tasks.adapted_to(named[place], self.splits)
                record = TaskRecord(task, forecaster, tasks.used_rows[place], tasks.profiles[place])
                yield _Task(place, network, own[index], record, remarks)

    def _missed_aims(self, rules: TaskRules, rows: Rows) -> tuple[dict[int, str], ...]:
        """Say where tasks' own rows show that the correction missed its bound or its capacity."""
        aim = rules.forecasters[0].aim
        return (
            _missed_bounds(rules.decisions, rows, self.schema, aim, self.architecture.group_aware),
            _missed_capacity(rules.decisions, rows.mask, aim),
        )


def _own_weights(network: nn.Module, weights: Weights, named: Sequence[Mapping[str, Any]]) -> list[Weights]:
    """Give each task those of its tensors that differ from the network's."""
    own, shared = [Weights() for _ in named], tensors_of(network)
    for name, stacked in weights.items():
        stacked = stacked.detach().to(shared[name])
        if not (finite := stacked.isfinite().reshape(len(own), -1).all(1)).all():
            at = "".join(f" at {task!r}" for task in named[int(finite.int().argmin())].values())
            raise DivergedError(f"Adapting gave weights that are not finite{at}. Look for extreme values in the rows.")
        differs = (stacked != shared[name]).reshape(len(own), -1).any(1).tolist()
        for task, tensor, kept in zip(own, stacked.unbind(), differs, strict=True):
            if kept:
                task[name] = tensor
    return own


def _about_reading(left_out: int, far: list[str]) -> Iterator[str]:
    if left_out:
        yield f"Left out: {counted(left_out, 'row')} whose group is missing, or was not seen in training."
    if far:
        yield f"The values of {quoted(far)} are far from those of training. Check their unit, and decimal=."


def _missed_bounds(decisions: Tensor, rows: Rows, schema: Schema, aim: Aim, group_aware: bool) -> dict[int, str]:
    """Judge the tasks' own rows, by a bound that allows a little more than the aim."""
    max_gap = min(aim.max_gap + EXCESS_WORTH_A_WARNING, 0.999) if aim.min_ratio is None else None
    bounds = Bounds(max_gap, aim.min_ratio, _SURE, aim.adverse, aim.criterion)
    columns = {"decision": decisions.double(), "label": rows.targets.double(), "group": rows.groups.long()}
    cells = pd.DataFrame({name: values[rows.mask].numpy() for name, values in columns.items()})
    cells = cells.assign(task=rows.mask.nonzero()[:, 0].numpy(), rows=1, person=-1)
    missed = {}
    for batch in in_batches(cells, len(rows.mask), Scale(schema.label_type, 0.0 if aim.min_ratio else None)):
        comparison = batch.comparison(bounds)
        for place in np.flatnonzero(comparison.is_beyond()):
            if aim.min_ratio is None:
                figure = f"gap is still at least {comparison.gap.low[place]:.2f}"
            else:
                figure = f"impact ratio is still at most {min(ratio.high[place] for ratio in comparison.ratios):.2f}"
            said = f"On the rows that it adapted on, the {figure}, against {aim.bound}. {advice(group_aware)}"
            missed[int(batch.tasks[place])] = said
    return missed


def _missed_capacity(decisions: Tensor, mask: Tensor, aim: Aim) -> dict[int, str]:
    if aim.capacity is None:
        return {}
    shares = BINARY.variety_of(decisions, mask)
    noise = np.sqrt(aim.capacity * (1 - aim.capacity) / mask.sum(1).numpy().clip(1))
    return {
        int(task): f"The model selects {shares[task]:.1%} of the rows that it adapted on, against "
        f"capacity={aim.capacity}. Rows with equal scores all get one decision, so give a finer score, or more "
        "unlabelled rows."
        for task in np.flatnonzero(abs(shares - aim.capacity) > _SHARE_WORTH_A_WARNING + 2 * noise)
    }
