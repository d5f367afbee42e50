"""Algorithm 1 and its reverse pass for one task after another, compiled by Numba.

The meta-gradient is the query gradient v, carried back through each inner step by ``v -= lr * H v``. The product
with that step's Hessian H comes from its stored activations: ReLU adds no curvature, and the loss and the
constraint add only one among each row's own logits.

The first layer's input never changes, so a step moves that layer's *output* by ``-lr * X X' delta``. The inner
loop tracks the output instead of the weights, and its time then does not grow with the number of features.
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from lightning_fairmeta.backends.fused.heads import Array, Settings, Task, bend, differentiate, inner, judge, mean_loss
from lightning_fairmeta.backends.fused.intrinsics import atomic_add, gemm, span
from lightning_fairmeta.backends.fused.layout import Layout

BEGUN, FINISHED = range(2)
"""The places of the two counts of tasks that threads share."""
_AS_IS = (False, False)
_FLIP_LEFT = (True, False)
_FLIP_RIGHT = (False, True)
# Numba lets only functions that count references return an array.
_giving = register_jitable(_nrt=True, error_model="numpy")


class Batch(NamedTuple):
    """`Rows` as arrays."""

    features: Array
    targets: Array
    groups: Array
    mask: Array


@_giving
def _block(layout: Layout, units: Array, layer: int, rows: int) -> Array:
    """Give one layer's part of a buffer that holds the units of all layers, as rows by width + 1."""
    start = len(units) // layout.unit_starts[-1] * layout.unit_starts[layer]
    return span(units, start, rows * (layout.widths[layer + 1] + 1))


@_giving
def _matrix(layout: Layout, deep: Array, layer: int) -> Array:
    """Give one layer's part of the weights after the first layer's."""
    start = layout.weight_starts[layer] - layout.weight_starts[1]
    return span(deep, start, len(deep) - start)


@inner
def _clear(target: Array) -> None:
    for i in range(len(target)):
        target[i] = 0


@inner
def _copy(source: Array, target: Array) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@inner
def _blend(source: Array, share: float, target: Array) -> None:
    step = target.dtype.type(share)
    for i in range(len(target)):
        target[i] += step * (source[i] - target[i])


@inner
def _add(source: Array, target: Array) -> None:
    for i in range(len(source)):
        target[i] += source[i]


@inner
def _gate(layout: Layout, layer: int, rows: int, activations: Array, units: Array) -> None:
    """Zero a layer's units where its ReLU is off. NaN passes, as it does in torch.

    A condition would become a masked store, which is slow on AMD's processors.
    """
    if layout.rectified[layer]:
        gates = _block(layout, activations, layer, rows)
        values = _block(layout, units, layer, rows)
        for i in range(len(values)):
            values[i] *= values.dtype.type(not gates[i] <= 0)


@inner
def _rectify(layout: Layout, layer: int, rows: int, units: Array) -> None:
    if layout.rectified[layer]:
        values = _block(layout, units, layer, rows)
        for i in range(len(values)):
            values[i] *= values.dtype.type(not values[i] <= 0)


@inner
def _onward(layout: Layout, layer: int, rows: int, inputs: Array, matrix: Array, keep: float, outputs: Array) -> None:
    """outputs = inputs @ matrix + keep * outputs"""
    narrow = layout.widths[layer] + 1
    wide = layout.widths[layer + 1]
    gemm(_AS_IS, (rows, wide, narrow), 1.0, inputs, matrix, keep, outputs, (narrow, wide, wide + 1))


@inner
def _backward(layout: Layout, layer: int, rows: int, deltas: Array, matrix: Array, keep: float, below: Array) -> None:
    """below = deltas @ matrix' + keep * below, leaving the constant unit alone"""
    narrow = layout.widths[layer]
    wide = layout.widths[layer + 1]
    # A single column is its own transpose.
    flips, stride = (_AS_IS, narrow) if wide == 1 else (_FLIP_RIGHT, wide)
    gemm(flips, (rows, narrow, wide), 1.0, deltas, matrix, keep, below, (wide + 1, stride, narrow + 1))


@inner
def _move(layout: Layout, layer: int, rows: int, inputs: Array, deltas: Array, rate: float, matrix: Array) -> None:
    """matrix += rate * inputs' @ deltas"""
    narrow = layout.widths[layer] + 1
    wide = layout.widths[layer + 1]
    if wide == 1:
        # A single column is its own transpose, and as a row it fills the vectors.
        gemm(_FLIP_LEFT, (1, narrow, rows), rate, deltas, inputs, 1.0, matrix, (2, narrow, narrow))
    else:
        gemm(_FLIP_LEFT, (narrow, wide, rows), rate, inputs, deltas, 1.0, matrix, (narrow, wide + 1, wide))


@inner
def _move_first(
    layout: Layout, task: Task, gram: Array, deltas: Array, rate: float, spare: Array, first: Array
) -> None:
    """Move the first layer's output as a step on its weights would. Many rows are cheaper without ``gram``."""
    rows = task.rows
    wide = layout.widths[1]
    if len(gram):
        gemm(_AS_IS, (rows, wide, rows), rate, gram, deltas, 1.0, first, (max(rows, 1), wide + 1, wide + 1))
    else:
        _clear(spare)
        _move(layout, 0, rows, task.inputs, deltas, rate, spare)
        _onward(layout, 0, rows, task.inputs, spare, 1.0, first)


@inner
def _forward(layout: Layout, rows: int, first: Array, deep: Array, activations: Array) -> None:
    """Fill in the activations from the first layer's output."""
    below = _block(layout, activations, 0, rows)
    _copy(first, below)
    _rectify(layout, 0, rows, activations)
    for layer in range(1, len(layout.rectified)):
        above = _block(layout, activations, layer, rows)
        _onward(layout, layer, rows, below, _matrix(layout, deep, layer), 0.0, above)
        _rectify(layout, layer, rows, activations)
        below = above


@inner
def _backpropagate(
    layout: Layout, rows: int, activations: Array, deltas: Array, deep: Array, rate: float, target: Array
) -> None:
    """Carry the logits' deltas down to the first layer, and add ``rate`` times the gradient to ``target``."""
    for layer in range(len(layout.rectified) - 1, 0, -1):
        _gate(layout, layer, rows, activations, deltas)
        layer_deltas = _block(layout, deltas, layer, rows)
        _backward(
            layout,
            layer,
            rows,
            layer_deltas,
            _matrix(layout, deep, layer),
            0.0,
            _block(layout, deltas, layer - 1, rows),
        )
        inputs = _block(layout, activations, layer - 1, rows)
        _move(layout, layer, rows, inputs, layer_deltas, rate, _matrix(layout, target, layer))
    _gate(layout, 0, rows, activations, deltas)


@inner
def _step_back(
    layout: Layout,
    rows: int,
    stored: tuple[Array, Array, Array, Array],
    settings: Settings,
    first: Array,
    vector: Array,
    changes: Array,
    delta_changes: Array,
) -> None:
    """Subtract ``lr * H v`` from ``vector``, which is v after the first layer; ``first`` is X v of that layer.

    ``changes`` and ``delta_changes`` receive how the stored activations and deltas change along v.
    """
    activations, deltas, deep, bends = stored
    last = len(layout.rectified) - 1
    lr = settings.lr
    _copy(first, _block(layout, changes, 0, rows))
    _gate(layout, 0, rows, activations, changes)
    for layer in range(1, last + 1):
        layer_changes = _block(layout, changes, layer, rows)
        _onward(
            layout,
            layer,
            rows,
            _block(layout, changes, layer - 1, rows),
            _matrix(layout, deep, layer),
            0.0,
            layer_changes,
        )
        inputs = _block(layout, activations, layer - 1, rows)
        _onward(layout, layer, rows, inputs, _matrix(layout, vector, layer), 1.0, layer_changes)
        _gate(layout, layer, rows, activations, changes)
    bend(settings, rows, bends, _block(layout, changes, last, rows), _block(layout, delta_changes, last, rows))
    for layer in range(last, 0, -1):
        layer_deltas = _block(layout, deltas, layer, rows)
        bent = _block(layout, delta_changes, layer, rows)
        below = _block(layout, delta_changes, layer - 1, rows)
        part = _matrix(layout, vector, layer)
        _backward(layout, layer, rows, bent, _matrix(layout, deep, layer), 0.0, below)
        _backward(layout, layer, rows, layer_deltas, part, 1.0, below)
        _gate(layout, layer - 1, rows, activations, delta_changes)
        _move(layout, layer, rows, _block(layout, activations, layer - 1, rows), bent, -lr, part)
        _move(layout, layer, rows, _block(layout, changes, layer - 1, rows), layer_deltas, -lr, part)


@_giving
def _empty_task(layout: Layout, batch: Batch, constraints: int) -> Task:
    rows = batch.mask.shape[1]
    dtype = batch.features.dtype
    inputs = np.empty(rows * (layout.widths[0] + 1), dtype)
    return Task(0, inputs, np.empty(rows, dtype), np.empty((rows, constraints)), np.empty(constraints, np.bool_))


@_giving
def _load(layout: Layout, cells: Array, centred: bool, batch: Batch, number: int, task: Task) -> Task:
    """Copy one task of a batch into the arrays of ``task``, and weigh its rows as `CellConstraint` does."""
    rows = 0
    width = layout.widths[0]
    for row in range(batch.mask.shape[1]):
        if batch.mask[number, row]:
            group = batch.groups[number, row]
            target = batch.targets[number, row]
            _copy(batch.features[number, row], span(task.inputs, rows * (width + 1), width))
            task.inputs[rows * (width + 1) + width] = layout.constants[0]
            task.targets[rows] = target
            for k in range(cells.shape[2]):
                task.weights[rows, k] = cells[int(target > 0), group, k]
            rows += 1
    for k in range(cells.shape[2]):
        inside = 0.0
        for row in range(rows):
            inside += task.weights[row, k]
        task.active[k] = inside > 0 and not (centred and inside == rows)
        for row in range(rows):
            member = task.weights[row, k]
            task.weights[row, k] = (member - inside / rows) / rows if centred else -member / max(inside, 1.0)
    return Task(rows, task.inputs, task.targets, task.weights, task.active)


@_giving
def _units(layout: Layout, batch: Batch, count: int, constant: bool) -> Array:
    """Allocate buffers for the units of all layers. The constant unit is 0 in a buffer of derivatives."""
    rows = batch.mask.shape[1]
    buffers = np.zeros((count, rows * layout.unit_starts[-1]), batch.features.dtype)
    for number in range(count if constant else 0):
        for layer in range(len(layout.rectified)):
            block = _block(layout, buffers[number], layer, rows)
            wide = layout.widths[layer + 1]
            for row in range(rows):
                block[row * (wide + 1) + wide] = layout.constants[layer + 1]
    return buffers


@_giving
def run_tasks(
    progress: Array,
    layout: Layout,
    cells: Array,
    settings: Settings,
    shared: Array,
    shared_multipliers: Array,
    supports: Batch,
    queries: Batch,
    results: Array,
    query_logits: Array,
) -> None:
    """Fill in the rows of ``results`` and ``query_logits``.

    Threads share ``progress``, the counts of begun and finished tasks. So one that starts late takes fewer. The owner
    waits for every task that was begun, so nothing may raise from then on.

    A row of ``results`` is the task's meta-gradient, its query violations and its query loss. At order 0 it is the
    adapted weights and multipliers.
    """
    dtype = shared.dtype
    lr = settings.lr
    split = layout.weight_starts[1]
    last = len(layout.rectified) - 1
    size = len(shared)
    count = len(shared_multipliers)
    width = layout.widths[0] + 1
    most = supports.mask.shape[1]
    total_steps = settings.steps * settings.primal_steps
    kept = max(total_steps, 1) if settings.order == 2 else 1

    outputs = settings.outputs
    columns = cells.shape[2]
    support_space = _empty_task(layout, supports, columns)
    query_space = _empty_task(layout, queries, columns)
    activations = _units(layout, supports, kept + 3, True)
    deltas = _units(layout, supports, kept + 4, False)
    first = activations[kept]
    first_mean = activations[kept + 1]
    trial = activations[kept + 2]
    delta_sum = deltas[kept]
    first_change = deltas[kept + 1]
    changes = deltas[kept + 2]
    delta_changes = deltas[kept + 3]
    query_units = _units(layout, queries, 2, True)
    query_deltas = _units(layout, queries, 1, False)[0]
    history = np.empty((kept, size - split), dtype)
    bends = np.empty((kept + 1, 2 * outputs * max(most, queries.mask.shape[1])), dtype)
    weights = np.empty(size, dtype)
    deep_mean = np.empty(size - split, dtype)
    spare = np.empty(split, dtype)
    gram = np.empty(most * most if most <= 2 * width else 0, dtype)
    multipliers = np.empty(count)
    violations = np.empty(count)
    slopes = np.empty(count)
    deep = weights[split:]

    for _ in range(len(results)):
        number = atomic_add(progress, BEGUN, 1)
        if number >= len(results):
            break
        task = _load(layout, cells, settings.centred, supports, number, support_space)
        result = results[number]
        rows = task.rows
        _clear(result)
        _clear(query_logits[number])
        _copy(shared, weights)
        _copy(shared_multipliers, multipliers)
        _onward(layout, 0, rows, task.inputs, weights, 0.0, first)
        if len(gram):
            gemm(
                _FLIP_RIGHT, (rows, rows, width), 1.0, task.inputs, task.inputs, 0.0, gram, (width, width, max(rows, 1))
            )
        mean_output = _block(layout, first_mean, 0, rows)
        summed_deltas = _block(layout, delta_sum, 0, rows)
        _clear(summed_deltas)

        for step in range(total_steps):
            slot = step % kept
            _forward(layout, rows, first, deep, activations[slot])
            logits = _block(layout, activations[slot], last, rows)
            judge(settings, task, logits, violations, slopes)
            top = _block(layout, deltas[slot], last, rows)
            differentiate(settings, task, logits, multipliers, slopes, top, bends[slot])
            _copy(deep, history[slot])
            _backpropagate(layout, rows, activations[slot], deltas[slot], history[slot], -lr, deep)
            _move_first(layout, task, gram, deltas[slot], -lr, spare, first)
            _add(_block(layout, deltas[slot], 0, rows), summed_deltas)

            done, partial = divmod(step + 1, settings.primal_steps)
            # The meta-gradient does not depend on the last dual step.
            if settings.dual_lr and not partial and (done < settings.steps or not settings.order):
                if done == 1:
                    _copy(first, mean_output)
                    _copy(deep, deep_mean)
                else:
                    _blend(first, 1.0 / done, mean_output)
                    _blend(deep, 1.0 / done, deep_mean)
                _forward(layout, rows, mean_output, deep_mean, trial)
                judge(settings, task, _block(layout, trial, last, rows), violations, slopes)
                for k in range(count):
                    raised = multipliers[k] + settings.dual_lr * violations[k]
                    multipliers[k] = 0.0 if raised < 0 else raised
        _move(layout, 0, rows, task.inputs, summed_deltas, -lr, weights)
        if not settings.order:
            _copy(weights, result[:size])
            _copy(multipliers, result[size : size + count])
            atomic_add(progress, FINISHED, 1)
            continue

        query = _load(layout, cells, settings.centred, queries, number, query_space)
        _onward(layout, 0, query.rows, query.inputs, weights, 0.0, query_units[0])
        _forward(layout, query.rows, query_units[0], deep, query_units[1])
        logits = _block(layout, query_units[1], last, query.rows)
        judge(settings, query, logits, violations, slopes)
        _copy(violations, result[size : size + count])
        _copy(shared_multipliers, multipliers)
        top = _block(layout, query_deltas, last, query.rows)
        differentiate(settings, query, logits, multipliers, slopes, top, bends[kept])
        vector = result[split:size]
        _backpropagate(layout, query.rows, query_units[1], query_deltas, deep, 1.0, vector)
        _move(layout, 0, query.rows, query.inputs, query_deltas, 1.0, result)
        result[-1] = mean_loss(settings, query, logits)
        row = 0
        for place in range(queries.mask.shape[1]):
            if queries.mask[number, place]:
                _copy(span(logits, row * (outputs + 1), outputs), span(query_logits[number], place * outputs, outputs))
                row += 1

        if settings.order == 2:
            _onward(layout, 0, rows, task.inputs, result, 0.0, first_change)
            _clear(summed_deltas)
            for step in range(total_steps - 1, -1, -1):
                stored = (activations[step], deltas[step], history[step], bends[step])
                _step_back(layout, rows, stored, settings, first_change, vector, changes, delta_changes)
                _move_first(layout, task, gram, delta_changes, -lr, spare, first_change)
                _add(_block(layout, delta_changes, 0, rows), summed_deltas)
            _move(layout, 0, rows, task.inputs, summed_deltas, -lr, result)
        atomic_add(progress, FINISHED, 1)
