"""The kernel's last step: from a task's logits to its loss and violations, and their first two derivatives.

There are functions for one output and for a softmax, and the four without an underscore choose by the `Link`.
``logits`` is the last layer's block, in which the constant unit follows each row's outputs.
"""

import math
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from lightning_fairmeta.labels import Link

Array = np.ndarray
# These neither allocate nor keep an array, and counting references to each slice would cost more than its loop.
inner = register_jitable(_nrt=False, error_model="numpy")
_SOFTMAX = int(Link.SOFTMAX)
_IDENTITY = int(Link.IDENTITY)


class Settings(NamedTuple):
    """The inner loop and the constraint. ``order`` is that of the meta-gradient; 0 asks for the adapted weights."""

    steps: int
    primal_steps: int
    lr: float
    dual_lr: float
    tolerance: float
    centred: bool
    on_probability: bool
    link: int
    outputs: int
    order: int


class Task(NamedTuple):
    """One task's unmasked rows, moved to the front. ``inputs`` is flat, and each row ends in the constant unit.

    A violation is a function of the sum of an output's scores times ``weights``, which is (rows, constraints).
    """

    rows: int
    inputs: Array
    targets: Array
    weights: Array
    active: Array


# One output


@inner
def _sigmoid(logit: float) -> float:
    return 1.0 / (1.0 + math.exp(-logit))


@inner
def _add_scores(settings: Settings, task: Task, logits: Array, totals: Array) -> None:
    for row in range(task.rows):
        score = _sigmoid(logits[2 * row]) if settings.on_probability else logits[2 * row]
        for k in range(len(totals)):
            totals[k] += task.weights[row, k] * score


@inner
def _pull(task: Task, row: int, output: int, multipliers: Array, slopes: Array) -> float:
    """Give the derivative of the penalty in one score."""
    pull = 0.0
    count = len(task.active)
    for k in range(count):
        pull += multipliers[output * count + k] * slopes[output * count + k] * task.weights[row, k]
    return pull


@inner
def _differentiate_sigmoid(
    settings: Settings, task: Task, logits: Array, multipliers: Array, slopes: Array, deltas: Array, bends: Array
) -> None:
    for row in range(task.rows):
        chance = _sigmoid(logits[2 * row])
        pull = _pull(task, row, 0, multipliers, slopes)
        spread = chance * (1.0 - chance)
        deltas[2 * row] = (chance - task.targets[row]) / task.rows + (
            pull * spread if settings.on_probability else pull
        )
        bends[row] = spread / task.rows + (pull * spread * (1.0 - 2.0 * chance) if settings.on_probability else 0.0)


@inner
def _differentiate_square(
    task: Task, logits: Array, multipliers: Array, slopes: Array, deltas: Array, bends: Array
) -> None:
    for row in range(task.rows):
        error = logits[2 * row] - task.targets[row]
        deltas[2 * row] = 2.0 * error / task.rows + _pull(task, row, 0, multipliers, slopes)
        bends[row] = 2.0 / task.rows


# A softmax


@inner
def _log_total(logits: Array, start: int, classes: int) -> float:
    largest = logits[start]
    total = 0.0
    for c in range(1, classes):
        largest = max(largest, logits[start + c])
    for c in range(classes):
        total += math.exp(logits[start + c] - largest)
    return largest + math.log(total)


@inner
def _add_class_scores(settings: Settings, task: Task, logits: Array, totals: Array) -> None:
    classes = settings.outputs
    count = len(task.active)
    for row in range(task.rows):
        start = row * (classes + 1)
        level = 0.0
        if settings.on_probability:
            level = _log_total(logits, start, classes)
        else:
            for c in range(classes):
                level += logits[start + c] / classes
        for c in range(classes):
            score = math.exp(logits[start + c] - level) if settings.on_probability else logits[start + c] - level
            for k in range(count):
                totals[c * count + k] += task.weights[row, k] * score


@inner
def _differentiate_softmax(
    settings: Settings, task: Task, logits: Array, multipliers: Array, slopes: Array, deltas: Array, bends: Array
) -> None:
    """A row's ``bends`` are its chances p, and then the factors f for which its deltas are p f plus a constant."""
    classes = settings.outputs
    for row in range(task.rows):
        start = row * (classes + 1)
        chances = 2 * classes * row
        factors = 2 * classes * row + classes
        largest = logits[start]
        total = 0.0
        mean_pull = 0.0
        for c in range(1, classes):
            largest = max(largest, logits[start + c])
        for c in range(classes):
            bends[chances + c] = math.exp(logits[start + c] - largest)
            total += bends[chances + c]
        for c in range(classes):
            bends[chances + c] /= total
            bends[factors + c] = _pull(task, row, c, multipliers, slopes)
            mean_pull += bends[factors + c] * (bends[chances + c] if settings.on_probability else 1.0 / classes)
        for c in range(classes):
            chance = bends[chances + c]
            pull = bends[factors + c] - mean_pull
            deltas[start + c] = (chance - (task.targets[row] == c)) / task.rows + (
                chance * pull if settings.on_probability else pull
            )
            bends[factors + c] = 1.0 / task.rows + (pull if settings.on_probability else 0.0)


@inner
def _bend_softmax(classes: int, rows: int, bends: Array, changes: Array, bent: Array) -> None:
    for row in range(rows):
        start = row * (classes + 1)
        chances = 2 * classes * row
        factors = 2 * classes * row + classes
        mean = 0.0
        total = 0.0
        for c in range(classes):
            mean += bends[chances + c] * changes[start + c]
        for c in range(classes):
            bent[start + c] = bends[chances + c] * (changes[start + c] - mean) * bends[factors + c]
            total += bent[start + c]
        for c in range(classes):
            bent[start + c] -= bends[chances + c] * total


# Any link


@inner
def judge(settings: Settings, task: Task, logits: Array, violations: Array, slopes: Array) -> None:
    """Give each violation, and its slope in the weighted sum of scores. Both are 0 where inactive."""
    for k in range(len(violations)):
        violations[k] = 0
    if settings.link == _SOFTMAX:
        _add_class_scores(settings, task, logits, violations)
    else:
        _add_scores(settings, task, logits, violations)
    for k in range(len(violations)):
        total = violations[k]
        active = task.active[k % len(task.active)]
        slopes[k] = (np.sign(total) if settings.centred else 1.0) if active else 0.0
        violations[k] = (abs(total) if settings.centred else 1.0 + total) - settings.tolerance if active else 0.0


@inner
def differentiate(
    settings: Settings, task: Task, logits: Array, multipliers: Array, slopes: Array, deltas: Array, bends: Array
) -> None:
    """Give the Lagrangian's derivative in each logit, and in ``bends`` what `bend` needs."""
    if settings.link == _SOFTMAX:
        _differentiate_softmax(settings, task, logits, multipliers, slopes, deltas, bends)
    elif settings.link == _IDENTITY:
        _differentiate_square(task, logits, multipliers, slopes, deltas, bends)
    else:
        _differentiate_sigmoid(settings, task, logits, multipliers, slopes, deltas, bends)


@inner
def bend(settings: Settings, rows: int, bends: Array, changes: Array, bent: Array) -> None:
    """Give how those derivatives change along some changes of the logits."""
    if settings.link == _SOFTMAX:
        _bend_softmax(settings.outputs, rows, bends, changes, bent)
    else:
        for row in range(rows):
            bent[2 * row] = bends[row] * changes[2 * row]


@inner
def mean_loss(settings: Settings, task: Task, logits: Array) -> float:
    """Give the task's loss."""
    loss = 0.0
    for row in range(task.rows):
        start = row * (settings.outputs + 1)
        target = task.targets[row]
        logit = logits[start]
        if settings.link == _SOFTMAX:
            loss += _log_total(logits, start, settings.outputs)
            for c in range(settings.outputs):
                loss -= logits[start + c] * (target == c)
        elif settings.link == _IDENTITY:
            loss += (logit - target) ** 2
        else:
            loss += 0.5 * (logit + abs(logit)) + math.log1p(math.exp(-abs(logit))) - logit * target
    return loss / max(task.rows, 1)
