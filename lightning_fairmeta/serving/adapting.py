"""From new tasks' rows to their models, in the same way for every method and for `TaskCorrection`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_fairmeta.backends.batched import BatchedNetwork
from lightning_fairmeta.core.capacities import Capacities, read_capacities
from lightning_fairmeta.core.codebook import CodedColumn, as_list, code_tasks, digest, find_columns
from lightning_fairmeta.correction import refusals, remarks
from lightning_fairmeta.correction.task_rules import TaskRules
from lightning_fairmeta.correction.tasks import ScoredTasks
from lightning_fairmeta.errors import DivergedError, InputError, counted, quoted, warn
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Rows, map_rows
from lightning_fairmeta.functional.networks import Weights, tensors_of
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.serving.adapted import AdaptedTasks
from lightning_fairmeta.serving.adapted_model import AdaptedModel
from lightning_fairmeta.serving.architecture import Architecture
from lightning_fairmeta.serving.new_tasks import NewTasks
from lightning_fairmeta.serving.seen import SeenTasks
from lightning_fairmeta.serving.task import Task
from lightning_fairmeta.serving.task_tables import Given, read_task, read_tasks
from lightning_fairmeta.serving.training_rows import TrainingRows
from lightning_fairmeta.tables.dialect import Dialect

_WAY_OUT = "To adapt all the same, pass check=False."
# Enough to spread the cost of each call, and few enough for the progress bar to move.
_TASKS_AT_ONCE = 256


class Adapted(NamedTuple):
    """What a method makes of a batch of tasks. Users get it as a `Model`, and validation scores it.

    Attributes:
        scorer: That of a task without rows. It shares no tensor with its maker.
        weights: Those of its tensors that are each task's own, by name, with a leading axis of tasks.
        rules: Where there is a correction, the tasks' rules around the scorer.
    """

    scorer: nn.Module
    weights: Weights
    rules: TaskRules | None = None

    def whole(self) -> tuple[nn.Module, Weights]:
        """Return the whole classifier of a task without rows on the CPU, and each task's tensors by name."""
        if self.rules is None:
            return self.scorer.cpu().eval(), self.weights
        of_scorer = {f"network.{name}": tensor for name, tensor in self.weights.items()}
        return self.rules.around(self.scorer.cpu()).eval(), self.rules.weights | of_scorer

    def logits(self, rows: Rows, label_type: LabelType) -> Tensor:
        """Return what each task's classifier makes of its rows, which are as the scorer takes them."""
        if self.rules is None:
            return BatchedNetwork(self.scorer, label_type).score(self.weights, rows.features)
        scorer = BatchedNetwork(self.scorer, label_type, self.rules.reads_hidden_layer)
        logits, features = scorer.score_with_features(self.weights, rows.features)
        scored = ScoredTasks(map_rows(rows._replace(features=features), Tensor.cpu), logits.cpu().double(), labelled=0)
        return self.rules.logits(scored).to(logits)


@dataclass(frozen=True)
class Learned:
    """What a fitted model knows of its data, and how it adapts.

    Attributes:
        adapt_to: Takes the labelled and the unlabelled rows of up to ``tasks_at_once`` tasks, on the CPU. That of a
            correction also takes a tensor of their capacities.
        refusal: The reason for which its fit was refused, if it was.
        capacity: That of its fit, if any.
        training_rows: The held-out scores of the rows that its estimator was trained on, as far as they are known.
    """

    schema: Schema
    architecture: Architecture
    seen_tasks: SeenTasks
    adapt_to: Callable[..., Adapted]
    tasks_at_once: int = _TASKS_AT_ONCE
    refusal: str | None = None
    capacity: float | None = None
    training_rows: TrainingRows = field(default_factory=TrainingRows)

    def adapt(
        self, rows: Given, unlabelled: Given, dialect: Dialect, check: bool, capacity: float | None = None
    ) -> AdaptedModel:
        """Give one task its model, and warn of all that is amiss."""
        if pd.api.types.is_list_like(capacity):
            raise InputError("adapt takes one share as capacity, such as 0.15. For a share by task, use adapt_all.")
        encoded = read_task(self.schema, rows, unlabelled, dialect)
        named: dict[str, Any] = {}
        for cells in encoded.unread:
            if columns := self.seen_tasks.columns_among(cells.columns):
                found = code_tasks(cells, columns)
                named |= zip(map(digest, found.keys), found.names, strict=True)
        if check and len(named) > 1:
            raise InputError(
                f"The rows are of {len(named):,} tasks: {quoted(named.values(), 3)}. One model would close only their "
                "combined gap, which can hide each task's own. Use adapt_all, or --each_task in the shell. If they "
                "are one task, leave out the task column, or pass check=False."
            )
        one_task = code_tasks(pd.DataFrame(index=encoded.index), [])
        capacities = self._other_capacities(capacity, one_task)
        encoded = self.training_rows.rescored(self.schema, self.seen_tasks, encoded, one_task, [named], check)
        tasks = NewTasks(self.schema, encoded, one_task, self.architecture.corrected, check)
        ((_, network, task),) = self._adapt(tasks, [named], capacities, check)
        warn(*task.cautions)
        seen = self.seen_tasks.with_columns(self.seen_tasks.columns)
        return AdaptedModel(
            network, self.architecture, self.schema, seen, {AdaptedModel.KEY: replace(task, cautions=[])}
        )

    def adapt_all(
        self,
        rows: Given,
        unlabelled: Given,
        task: Any,
        verbose: bool,
        dialect: Dialect,
        check: bool,
        capacity: Capacities = None,
    ) -> AdaptedTasks:
        """Give each task its model, with what is amiss in its row of the summary."""
        read = read_tasks(self.schema, rows, unlabelled, dialect, lambda cells: self._task_columns(cells, task))
        _, keys, names = read.tasks
        capacities = self._other_capacities(capacity, read.tasks)
        named = [{digest(key): name} for key, name in zip(keys, names, strict=True)]
        encoded = self.training_rows.rescored(self.schema, self.seen_tasks, read.rows, read.tasks, named, check)
        tasks = NewTasks(self.schema, encoded, read.tasks, self.architecture.corrected, check)
        each = self._adapt(tasks, named, capacities, check)
        adapted = {}
        for place, network, one in tqdm(each, "Adapting", len(keys), leave=False, unit="task", disable=not verbose):  # noqa: B007
            cautions = one.cautions + (one.forecaster.cautions if one.forecaster else [])
            adapted[keys[place]] = replace(one, name=names[place], cautions=list(dict.fromkeys(cautions)))
        seen = self.seen_tasks.with_columns(read.columns)
        sites = AdaptedTasks(network, self.architecture, self.schema, seen, adapted, self.capacity)
        flagged = [one.name for one in adapted.values() if one.cautions]
        if verbose:
            print(sites)
        elif flagged:
            warn(
                f"The summary has cautions for {len(flagged):,} of {counted(len(keys), 'task')}: {quoted(flagged, 5)}."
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

    def _other_capacities(self, capacity: Capacities, tasks: CodedColumn) -> dict[int, float]:
        """Return the capacities that differ from the fit's, by their task's place."""
        if capacity is None:
            return {}
        self.schema.label_type.require_favourable("capacity=")
        self.architecture.require_correction("capacity=", ", or leave it out")
        given = read_capacities(capacity, dict(zip(tasks.keys, tasks.names, strict=True)))
        return {
            place: given[key] for place, key in enumerate(tasks.keys) if key in given and given[key] != self.capacity
        }

    def _batches(self, tasks: NewTasks, capacities: Mapping[int, float]) -> Iterator[tuple[np.ndarray, Adapted]]:
        """Adapt the tasks at the fit's operating point, and then those with other capacities."""
        most = min(self.tasks_at_once, _TASKS_AT_ONCE)
        has_other = np.isin(np.arange(len(tasks.labelled)), list(capacities))
        for batch, support, unlabelled in tasks.batches(np.flatnonzero(~has_other), most):
            yield batch, self.adapt_to(support, unlabelled)
        for batch, support, unlabelled in tasks.batches(np.flatnonzero(has_other), most):
            shares = torch.tensor([capacities[place] for place in batch], dtype=torch.float64)
            yield batch, self.adapt_to(support, unlabelled, shares)

    def _adapt(
        self, tasks: NewTasks, named: Sequence[Mapping[str, Any]], capacities: Mapping[int, float], check: bool
    ) -> Iterator[tuple[int, nn.Module, Task]]:
        """Adapt in batches, and yield each task with its place and the classifier that its weights go into.

        Args:
            named: For each task, the names that its rows have in the task column, by hash.
            capacities: Those that differ from the fit's, by their task's place.
        """
        if check and self.refusal:
            raise InputError(f"This model's fit was refused. {self.refusal} {_WAY_OUT}")
        sizes = tasks.labelled + tasks.unlabelled
        too_few = {place: refusals.of_few_rows(share, int(sizes[place])) for place, share in capacities.items()}
        if check:
            _raise_refusals(list(too_few.values()), [named[place] for place in too_few])
        for batch, adapted in self._batches(tasks, capacities):
            network, weights = adapted.whole()
            differing = _differing_weights(network, weights, [named[place] for place in batch])
            rules = adapted.rules
            if check and rules:
                _raise_refusals(rules.refusals(), [named[place] for place in batch])
            for index, place in enumerate(batch.tolist()):
                # These concern the forecast too.
                doubts = list(tasks.about_groups(place))
                cautions = [*tasks.about_rows(place), *doubts]
                if shortage := too_few.get(place):
                    cautions.append(shortage)
                forecaster = None
                if rules:
                    forecaster = rules.forecasters[index]
                    forecaster = replace(
                        forecaster,
                        cautions=forecaster.cautions + doubts,
                        has_unseen_group=bool(tasks.has_unseen_group[place]),
                    )
                    cautions += remarks.about_chance(rules.chances_met[index], forecaster.aim)
                    if not shortage:
                        cautions += remarks.about_capacity(forecaster)
                    cautions += remarks.about_cost(forecaster, self.architecture.group_aware)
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


def _raise_refusals(reasons: Sequence[str | None], named: Sequence[Mapping[str, Any]]) -> None:
    refused = [(list(names.values()), reason) for names, reason in zip(named, reasons, strict=True) if reason]
    if not refused:
        return
    (names, reason), *others = refused
    sentences = [f"At {quoted(names, 3)}: {reason}" if names else reason]
    if others:
        sentences.append(f"Also refused: {quoted((name for names, _ in others for name in names), 5)}.")
    raise InputError(" ".join([*sentences, _WAY_OUT]))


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
