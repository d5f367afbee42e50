"""From new tasks' rows to their models, in the same way for every method and for `TaskCorrection`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_fairmeta.auditing.batches import Scale, in_batches
from lightning_fairmeta.backends.batched import BatchedNetwork
from lightning_fairmeta.core.codebook import as_list, code_tasks, digest, find_columns
from lightning_fairmeta.correction.aim import Aim
from lightning_fairmeta.correction.remarks import EXCESS_WORTH_A_WARNING, about_cost, advice
from lightning_fairmeta.correction.task_rules import TaskRules
from lightning_fairmeta.correction.tasks import ScoredTasks
from lightning_fairmeta.errors import DivergedError, InputError, counted, quoted, warn
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Rows, join_rows, map_rows
from lightning_fairmeta.functional.networks import Weights, tensors_of
from lightning_fairmeta.labels import BINARY, LabelType
from lightning_fairmeta.serving.adapted import AdaptedModel, AdaptedTasks
from lightning_fairmeta.serving.architecture import Architecture
from lightning_fairmeta.serving.new_tasks import Given, NewTasks, read_task, read_tasks
from lightning_fairmeta.serving.seen import SeenTasks
from lightning_fairmeta.serving.task import Task
from lightning_fairmeta.tables.dialect import Dialect

_SURE = 0.99
_SHARE_WORTH_A_WARNING = 0.02
# Enough to spread the cost of each call, and few enough for the progress bar to move.
_TASKS_AT_ONCE = 256


class Adapted(NamedTuple):
    """What a method makes of a batch of tasks. Users get it as a `Model`, and validation scores it.

    Attributes:
        scorer: That of a task without rows. It shares no tensor with its maker.
        weights: Those of its tensors that are each task's own, by name, with a leading axis of tasks.
        rules: Where there is a correction, the tasks' rules around the scorer.
        cautions: What the method has to say about some of the tasks, by their place.
    """

    scorer: nn.Module
    weights: Weights
    rules: TaskRules | None = None
    cautions: Mapping[int, str] = {}

    def whole(self) -> tuple[nn.Module, Weights]:
        """Return the whole classifier of a task without rows on the CPU, and each task's tensors by name."""
        if self.rules is None:
            return self.scorer.cpu().eval(), self.weights
        of_scorer = {f"network.{name}": tensor for name, tensor in self.weights.items()}
        return self.rules.around(self.scorer.cpu()).eval(), self.rules.weights | of_scorer

    def logits(self, rows: Rows, label_type: LabelType) -> Tensor:
        """Return what each task's classifier makes of its rows, which are as the scorer takes them."""
        logits = BatchedNetwork(self.scorer, label_type).score(self.weights, rows.features)
        if self.rules is None:
            return logits
        scored = ScoredTasks(map_rows(rows, Tensor.cpu), logits.cpu().double(), labelled=0)
        return self.rules.logits(scored).to(logits)


@dataclass(frozen=True)
class Learned:
    """What a fitted model knows of its data, and how it adapts.

    Attributes:
        adapt_to: Takes the labelled and the unlabelled rows of up to ``tasks_at_once`` tasks, on the CPU.
    """

    schema: Schema
    architecture: Architecture
    seen_tasks: SeenTasks
    adapt_to: Callable[[Rows, Rows], Adapted]
    tasks_at_once: int = _TASKS_AT_ONCE

    def adapt(self, rows: Given, unlabelled: Given, dialect: Dialect, check: bool) -> AdaptedModel:
        """Give one task its model, and warn of all that is amiss."""
        encoded = read_task(self.schema, rows, unlabelled, dialect)
        named: dict[str, Any] = {}
        for cells in encoded.unread:
            if columns := self.seen_tasks.columns_among(cells.columns):
                found = code_tasks(cells, columns)
                named |= zip(map(digest, found.keys), found.names, strict=True)
        one_task = code_tasks(pd.DataFrame(index=encoded.index), [])
        tasks = NewTasks(self.schema, encoded, one_task, self.architecture.corrected, check)
        ((_, network, task),) = self._adapt(tasks, [named], rows is not None)
        warn(*task.cautions)
        seen = self.seen_tasks.with_columns(self.seen_tasks.columns)
        return AdaptedModel(
            network, self.architecture, self.schema, seen, {AdaptedModel.KEY: replace(task, cautions=[])}
        )

    def adapt_all(
        self, rows: Given, unlabelled: Given, task: Any, verbose: bool, dialect: Dialect, check: bool
    ) -> AdaptedTasks:
        """Give each task its model, with what is amiss in its row of the summary."""
        read = read_tasks(self.schema, rows, unlabelled, dialect, lambda cells: self._task_columns(cells, task))
        _, keys, names = read.tasks
        tasks = NewTasks(self.schema, read.rows, read.tasks, self.architecture.corrected, check)
        named = [{digest(key): name} for key, name in zip(keys, names, strict=True)]
        each = self._adapt(tasks, named, rows is not None)
        adapted = {}
        for place, network, one in tqdm(each, "Adapting", len(keys), leave=False, unit="task", disable=not verbose):  # noqa: B007
            cautions = [*_about_reading(tasks.left_out[place]), *one.cautions]
            cautions += one.forecaster.cautions if one.forecaster else []
            adapted[keys[place]] = replace(one, name=names[place], cautions=list(dict.fromkeys(cautions)))
        sites = AdaptedTasks(
            network, self.architecture, self.schema, self.seen_tasks.with_columns(read.columns), adapted
        )
        doubted = [one.name for one in adapted.values() if one.cautions]
        if verbose:
            print(sites)
        elif doubted:
            warn(
                f"The summary has cautions for {len(doubted):,} of {counted(len(keys), 'task')}: {quoted(doubted, 5)}."
            )
        return sites

    def _task_columns(self, cells: pd.DataFrame, task: Any) -> list[Any]:
        if named := as_list(task):
            return find_columns(cells, named, "task=")
        if found := self.seen_tasks.columns_among(self.schema.other_columns(cells)):
            return found
        raise InputError(
            "The rows have no task column of the name that training had. Name theirs with task=. "
            f"Their columns are {quoted(cells.columns, 30)}."
        )

    def _adapt(
        self, tasks: NewTasks, named: Sequence[Mapping[str, Any]], expects_labels: bool
    ) -> Iterator[tuple[int, nn.Module, Task]]:
        """Adapt in batches, and yield each task with its place and the classifier that its weights go into.

        Args:
            named: For each task, the names that its rows have in the task column, by hash.
        """
        for batch, support, unlabelled in tasks.batches(min(self.tasks_at_once, _TASKS_AT_ONCE)):
            adapted = self.adapt_to(support, unlabelled)
            network, weights = adapted.whole()
            differing = _differing_weights(network, weights, [named[place] for place in batch])
            said = [adapted.cautions]
            if adapted.rules:
                said += self._missed_aims(adapted.rules, join_rows([support, unlabelled], dim=1))
            for index, place in enumerate(batch.tolist()):
                # These concern the forecast too.
                doubts = [*_about_names(named[place]), *(found[index] for found in said if index in found)]
                cautions = [*tasks.shortcomings(place, expects_labels), *doubts]
                if seen := self.seen_tasks.among(named[place]):
                    cautions.append(
                        f"The model learned from {quoted(seen, 3)}. Judge it on rows collected since, or try it on one "
                        "of the test tasks."
                    )
                forecaster = adapted.rules.forecasters[index] if adapted.rules else None
                if forecaster:
                    cautions += about_cost(forecaster, self.architecture.group_aware)
                    forecaster.cautions.extend(doubts)
                task = Task(
                    hashes=sorted(named[place]),
                    labelled=int(tasks.labelled[place]),
                    unlabelled=int(tasks.unlabelled[place]),
                    cautions=cautions,
                    weights=differing[index],
                    forecaster=forecaster,
                    used_rows=tasks.used_rows[place],
                    profile=tasks.profiles[place],
                )
                yield place, network, task

    def _missed_aims(self, rules: TaskRules, rows: Rows) -> list[dict[int, str]]:
        """Say where tasks' own rows show that the correction missed its bound or its capacity."""
        aim = rules.forecasters[0].aim
        return [
            _missed_bounds(rules.decisions, rows, aim, self.architecture.group_aware),
            _missed_capacity(rules.decisions, rows.mask, aim),
        ]


def _differing_weights(network: nn.Module, weights: Weights, named: Sequence[Mapping[str, Any]]) -> list[Weights]:
    """Return, for each task, those of its tensors that differ from the network's."""
    each = [Weights() for _ in named]
    shared = tensors_of(network)
    for name, stacked in weights.items():
        stacked = stacked.detach().to(shared[name])
        finite = stacked.isfinite().reshape(len(each), -1).all(1)
        if not finite.all():
            at = "".join(f" at {task!r}" for task in named[int(finite.int().argmin())].values())
            raise DivergedError(f"Adapting gave weights that are not finite{at}. Look for extreme values in the rows.")
        differs = (stacked != shared[name]).reshape(len(each), -1).any(1).tolist()
        for task, tensor, kept in zip(each, stacked.unbind(), differs, strict=True):
            if kept:
                task[name] = tensor
    return each


def _about_names(named: Mapping[str, Any]) -> Iterator[str]:
    if len(named) > 1:
        yield (
            f"The rows are of {len(named):,} tasks: {quoted(named.values(), 3)}. They get one model, and a small gap "
            "over them all can hide each task's own. Give one task's rows."
        )


def _about_reading(left_out: int) -> Iterator[str]:
    if left_out:
        yield f"Left out: {counted(left_out, 'row')} whose group is missing, or was not seen in training."


def _missed_bounds(decisions: Tensor, rows: Rows, aim: Aim, group_aware: bool) -> dict[int, str]:
    """Judge the tasks' own rows, by a bound that allows a little more than the aim."""
    bounds = aim.bounds(_SURE, EXCESS_WORTH_A_WARNING)
    columns = {"decision": decisions.double(), "label": rows.targets.double(), "group": rows.groups.long()}
    cells = pd.DataFrame({name: values[rows.mask].numpy() for name, values in columns.items()})
    cells = cells.assign(task=rows.mask.nonzero()[:, 0].numpy(), rows=1, person=-1)
    missed = {}
    for batch in in_batches(cells, len(rows.mask), Scale(aim.label_type, 0.0 if aim.min_ratio else None)):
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
