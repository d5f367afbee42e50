"""The encoder in ONNX: from a table's raw columns to the network's input, in float64."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lightning_fairmeta.core.codebook import key_parts, normalise
from lightning_fairmeta.features.columns import EMPTY, SECONDS_A_DAY, CategoryColumn, NumberColumn
from lightning_fairmeta.features.encoding import Encoder
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.features.scores import ScoreColumn
from lightning_fairmeta.serving.onnx.graph import Graph

OUTPUTS = ("score", "prediction")


def _input(graph: Graph, name: str, dtype: Any) -> str:
    # ONNX allows a name only once.
    return graph.input(f"{name}_" if name in OUTPUTS else name, dtype)


def _spellings(places: Mapping[str, int], written: Iterable[str]) -> dict[str, int]:
    """Map texts to the places of their normalised keys: those ``written`` in training, and the usual variants.

    ONNX cannot normalise text.
    """
    texts = {*places, *written, *(f"{key}.0" for key in places)}
    texts |= {case(text) for text in texts for case in (str.upper, str.title, str.capitalize)}
    texts |= {spaced for text in texts for spaced in (f" {text}", f"{text} ")}
    return {text: places[normalise(text)] for text in sorted(texts) if normalise(text) in places}


def _indicators(graph: Graph, texts: str, spellings: dict[str, int], places: Any) -> str:
    return graph.cast(graph("Equal", graph.column(graph.look_up(texts, spellings)), np.array(places)), float)


def _asinh(graph: Graph, value: str) -> str:
    # onnxruntime has no Asinh in float64.
    size = graph("Abs", value)
    root = graph("Sqrt", graph("Add", graph("Mul", size, size), 1.0))
    return graph("Mul", graph("Sign", value), graph("Log", graph("Add", size, root)))


def _number(graph: Graph, column: NumberColumn) -> list[str]:
    raw = graph.column(_input(graph, column.name, float))
    value = graph("Div", raw, SECONDS_A_DAY) if column.kind == "date" else raw
    missing = graph("IsNaN", raw)
    for code in column.missing_numbers:
        missing = graph("Or", missing, graph("Equal", value, code))
    if tails := column.tails:
        value = graph("Min", graph("Max", value, tails.centre - tails.reach), tails.centre + tails.reach)
        if tails.unit is not None:
            distance = _asinh(graph, graph("Div", graph("Sub", value, tails.centre), tails.unit))
            value = graph("Add", graph("Mul", distance, tails.unit), tails.centre)
    scaled = graph("Where", missing, 0.0, graph("Mul", graph("Sub", value, column.mean), column.scale))
    return [scaled, graph.cast(missing, float)] if column.flags_missing else [scaled]


def _score(graph: Graph, column: ScoreColumn) -> list[str]:
    """Interpolate a score's logit, as a sum of clipped ramps. A missing score stays NaN."""
    raw = graph.column(_input(graph, column.name, float))
    scores = np.array(column.scores)
    passed = graph("Sub", graph("Min", graph("Max", raw, scores[:-1]), scores[1:]), scores[:-1])
    climbed = graph("MatMul", graph("Div", passed, np.diff(scores)), np.diff(column.logits)[:, None])
    return [graph("Where", graph("IsNaN", raw), raw, graph("Add", climbed, column.logits[0]))]


def _category(graph: Graph, column: CategoryColumn) -> list[str]:
    texts = _input(graph, column.name, object)
    if not column.width:
        return []
    places = {key: column.place_of_empty if place == EMPTY else place for key, place in column.places.items()}
    return [_indicators(graph, texts, _spellings(places, [*column.names, *column.spellings]), range(column.width))]


def encoded(graph: Graph, encoder: Encoder) -> list[str]:
    """Return the encoded columns, as blocks of (rows, width)."""
    writers: dict[type, Any] = {NumberColumn: _number, CategoryColumn: _category, ScoreColumn: _score}
    return [block for column in encoder.columns for block in writers[type(column)](graph, column)]


def membership(graph: Graph, schema: Schema) -> str:
    """Return the columns that a group-aware network gets. An unknown group is midway between the known ones."""
    members: Any = 1.0
    written = [part for name in map(str, schema.group_names) for part in (name, *name.split(" / "))]
    for name, parts in zip(schema.sensitive, zip(*map(key_parts, schema.group_keys), strict=True), strict=True):
        keys = sorted(set(parts))
        spellings = _spellings(CategoryColumn(name, "category", keys).places, [*written, *schema.group_spellings])
        indicators = _indicators(graph, _input(graph, name, object), spellings, list(map(keys.index, parts)))
        members = graph("Mul", members, indicators)
    unknown = graph("Div", graph("Sub", 1.0, graph("ReduceSum", members, [1])), float(schema.num_groups))
    return graph("Slice", graph("Add", members, unknown), [-schema.num_constraints], [schema.num_groups], [1])
