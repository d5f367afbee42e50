"""The encoder in ONNX: from a table's raw columns to the network's input, in float64."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lightning_fairmeta.core.codebook import key_parts, matching, missing_beside, normalise
from lightning_fairmeta.errors import warn
from lightning_fairmeta.features.encoding import CategoryColumn, Encoder, NumberColumn
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.features.scores import ScoreColumn
from lightning_fairmeta.serving.onnx.graph import Graph

OUTPUTS = ("score", "prediction")
_SECONDS_A_DAY = 86_400.0
_FLAGS = ("true", "false", "yes", "no", "1", "0")


def _input(graph: Graph, name: str, dtype: Any) -> str:
    if name in OUTPUTS:
        warn(f"An output is named {name!r}, and ONNX allows a name only once. The column's input is '{name}_'.")
    return graph.input(name + "_" * (name in OUTPUTS), dtype)


def _spellings(keys: Sequence[str], names: Iterable[str]) -> dict[str, int]:
    """Map the usual spellings of some keys to their places. ONNX cannot normalise text."""
    meant = {key: key for key in keys}
    if len(set(keys) - {""}) <= 2:
        meant |= {flag: found[0] for flag in _FLAGS if (found := matching(flag, keys))}
    if "" in keys:
        meant |= dict.fromkeys(sorted(missing_beside(keys)), "")
    places = {key: place for place, key in enumerate(keys)}
    cases = (str.upper, str.title, str.capitalize, str)
    spelled = {case(text): places[key] for case in cases for text, key in meant.items()}
    return spelled | {name: places[normalise(name)] for name in names if normalise(name) in places}


def _indicators(graph: Graph, texts: str, spellings: dict[str, int], places: Any) -> str:
    return graph.cast(graph("Equal", graph.column(graph.look_up(texts, spellings)), np.array(places)), float)


def _asinh(graph: Graph, value: str) -> str:
    # onnxruntime has no Asinh in float64.
    size = graph("Abs", value)
    root = graph("Sqrt", graph("Add", graph("Mul", size, size), 1.0))
    return graph("Mul", graph("Sign", value), graph("Log", graph("Add", size, root)))


def _number(graph: Graph, column: NumberColumn) -> list[str]:
    raw = graph.column(_input(graph, column.name, float))
    value, missing = graph("Div", raw, _SECONDS_A_DAY) if column.kind == "date" else raw, graph("IsNaN", raw)
    if tails := column.tails:
        value = graph("Min", graph("Max", value, tails.centre - tails.reach), tails.centre + tails.reach)
        if tails.unit is not None:
            distance = _asinh(graph, graph("Div", graph("Sub", value, tails.centre), tails.unit))
            value = graph("Add", graph("Mul", distance, tails.unit), tails.centre)
    scaled = graph("Where", missing, 0.0, graph("Mul", graph("Sub", value, column.mean), column.scale))
    return [scaled, graph.cast(missing, float)] if column.flags_missing else [scaled]


def _score(graph: Graph, column: ScoreColumn) -> list[str]:
    """Add up what each straight piece has climbed by a score. A missing score stays NaN."""
    raw, scores = graph.column(_input(graph, column.name, float)), np.array(column.scores)
    passed = graph("Sub", graph("Min", graph("Max", raw, scores[:-1]), scores[1:]), scores[:-1])
    climbed = graph("MatMul", graph("Div", passed, np.diff(scores)), np.diff(column.logits)[:, None])
    return [graph("Where", graph("IsNaN", raw), raw, graph("Add", climbed, column.logits[0]))]


def _category(graph: Graph, column: CategoryColumn) -> list[str]:
    texts = _input(graph, column.name, object)
    return (
        [_indicators(graph, texts, _spellings(column.keys, column.names), range(column.width))] if column.width else []
    )


def encoded(graph: Graph, encoder: Encoder) -> list[str]:
    """Give the encoded columns, as blocks of (rows, width)."""
    writers: dict[type, Any] = {NumberColumn: _number, CategoryColumn: _category, ScoreColumn: _score}
    return [block for column in encoder.columns for block in writers[type(column)](graph, column)]


def membership(graph: Graph, schema: Schema) -> str:
    """Give the columns that a group-aware network gets. An unknown group is midway between the known ones."""
    members: Any = 1.0
    spelled = [part for name in map(str, schema.group_names) for part in (name, *name.split(" / "))]
    for name, parts in zip(schema.sensitive, zip(*map(key_parts, schema.group_keys), strict=True), strict=True):
        keys, texts = sorted(set(parts)), _input(graph, name, object)
        members = graph(
            "Mul", members, _indicators(graph, texts, _spellings(keys, spelled), list(map(keys.index, parts)))
        )
    unknown = graph("Div", graph("Sub", 1.0, graph("ReduceSum", members, [1])), float(schema.num_groups))
    return graph("Slice", graph("Add", members, unknown), [-schema.num_constraints], [schema.num_groups], [1])
