"""Giving a model's tasks their next rules, in batches, from a period's rows and the record."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_fairmeta.core.codebook import CodedColumn, places_by_code
from lightning_fairmeta.correction import remarks
from lightning_fairmeta.correction.decisions import RowsInUse
from lightning_fairmeta.correction.forecast import SelectedShare
from lightning_fairmeta.correction.prior import correcting
from lightning_fairmeta.correction.regression import regression_for
from lightning_fairmeta.correction.rule import FairRule
from lightning_fairmeta.correction.steering import STEERING_DRAWS, TaskState, steer
from lightning_fairmeta.correction.thresholds import Threshold
from lightning_fairmeta.serving.model import Model
from lightning_fairmeta.serving.record import Record
from lightning_fairmeta.serving.recording import past_of, sums_of
from lightning_fairmeta.serving.routing import Routed
from lightning_fairmeta.serving.task import Task

# More of a task's rows would hardly improve its slopes.
_MOST_ROWS = 2000
# Tasks are steered in batches of about so many values, which bounds the memory.
_VALUES_AT_ONCE = 2**20


class Traced(NamedTuple):
    """What `FairRule.trace` gives for each of a period's rows."""

    final: Tensor
    logits: Tensor
    influences: Tensor

    @classmethod
    def of(cls, model: Model, routed: Routed) -> "Traced":
        label_type = model.schema.label_type
        widths = [label_type.num_outputs, label_type.num_outputs, len(_rule_of(model).multipliers)]
        final, logits, influences = model.run(routed, FairRule.trace, (sum(widths),)).split(widths, dim=1)
        return cls(final.reshape(-1, *label_type.shape), logits.reshape(-1, *label_type.shape), influences)


class Period(NamedTuple):
    """A period's rows as steering takes them.

    Attributes:
        decisions: The present rules' decisions or, where the rows lack the model's inputs, those that were made.
            NaN where they say nothing new of the present rules.
        traced: None without the model's inputs.
    """

    name: str
    tasks: CodedColumn
    groups: np.ndarray
    decisions: np.ndarray
    traced: Traced | None


def _rule_of(model: Model) -> FairRule:
    assert isinstance(model.network, FairRule)
    return model.network


def steered_tasks(
    model: Model, period: Period, record: Record, window: int | None, capacities: Mapping[str, float]
) -> Iterator[tuple[str, Task, list[str]]]:
    """Yield each task that has rows in a period or a new capacity, by key, with its next rule and new cautions."""
    schema = model.schema
    label_type = schema.label_type
    rule = _rule_of(model)
    keys = [key for key in dict.fromkeys([*period.tasks.keys, *capacities]) if key in model.tasks]
    codes = period.tasks.recode(keys)
    made = sums_of(schema, period.decisions, codes, period.groups, len(keys), None)
    past = past_of(schema, record, keys, window)
    places = list(map(_thinned, places_by_code(codes, len(keys))[1:]))

    values_of_a_task = max(map(len, places), default=0) + len(rule.multipliers) + STEERING_DRAWS
    at_once = max(1, _VALUES_AT_ONCE // (values_of_a_task * schema.num_groups * label_type.num_outputs))
    for start in range(0, len(keys), at_once):
        batch = slice(start, start + at_once)
        tasks = [model.tasks[key] for key in keys[batch]]
        states = [_state_of(task, rule, capacities.get(key)) for key, task in zip(keys[batch], tasks, strict=True)]
        with correcting():
            rows = None
            if period.traced:
                shares = torch.tensor([state.forecaster.aim.capacity or torch.nan for state in states])
                padded = _padded(period.traced, period.groups, places[batch], schema.num_groups)
                rows = regression_for(label_type).correction.in_use(padded, label_type, shares.double())
            states = steer(states, made[batch], rows, past.of_tasks(batch), rule.shares.double())
        for key, task, state in zip(keys[batch], tasks, states, strict=True):
            cautions = list(remarks.about_steering(state, rule.group_aware))
            yield key, _with_state(task, state, rule, period.name), cautions


def _thinned(places: np.ndarray) -> np.ndarray:
    """Return at most `_MOST_ROWS` of a task's rows, evenly spaced."""
    step = max(1, math.ceil(len(places) / _MOST_ROWS))
    return places[::step]


def _padded(traced: Traced, groups: np.ndarray, places: list[np.ndarray], num_groups: int) -> RowsInUse:
    """Lay out the rows at each task's places as (tasks, rows)."""
    sizes = np.array(list(map(len, places)))
    mask = np.arange(max(1, sizes.max())) < sizes[:, None]
    index = np.zeros(mask.shape, dtype=int)
    index[mask] = np.concatenate(places)
    members = (groups[index][..., None] == np.arange(num_groups)) & mask[..., None]
    logits = traced.logits[index].double()
    return RowsInUse(logits, traced.influences[index].double(), torch.tensor(members).double(), torch.tensor(mask))


def _state_of(task: Task, rule: FairRule, capacity: float | None) -> TaskState:
    forecaster = task.forecaster
    assert forecaster is not None
    if capacity is not None:
        forecaster = replace(forecaster, aim=forecaster.aim.with_capacity(capacity))
    multipliers = task.weights.get("multipliers", rule.multipliers).double()
    adapted = multipliers.new_tensor(task.steering["adapted"]) if task.steering else multipliers
    if not rule.label_type.has_favourable:
        return TaskState(multipliers, adapted, None, forecaster)
    # A file of format 2 has no forecast of the selected share, but its posterior has the same figure.
    selected = forecaster.selected or SelectedShare(float(forecaster.posterior.levels[0]), forecaster.rows + 1)
    value = float(task.weights.get("threshold", rule.threshold))
    threshold = Threshold(value, forecaster.aim.capacity, selected, task.steering.get("unconfirmed", 0.0))
    return TaskState(multipliers, adapted, threshold, forecaster)


def _with_state(task: Task, state: TaskState, rule: FairRule, period: str) -> Task:
    weights = task.weights | {"multipliers": state.multipliers.to(rule.multipliers.dtype)}
    steering = task.steering | {"adapted": state.adapted.tolist()}
    if state.forecaster.aim.capacity != task.capacity:
        steering |= {"earlier_capacity": task.capacity, "until": period}
    if state.threshold and state.threshold.capacity:
        weights["threshold"] = rule.threshold.new_tensor(state.threshold.value)
        steering["unconfirmed"] = state.threshold.unconfirmed
    return replace(task, weights=weights, forecaster=state.forecaster, steering=steering)
