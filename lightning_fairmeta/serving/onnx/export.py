"""The network and its correction in ONNX. They compute in float64, from features that are rounded as the encoder's."""

from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from lightning_fairmeta.correction.rule import FairRule, LinearHead
from lightning_fairmeta.correction.scores import ScoreColumns
from lightning_fairmeta.correction.trees import LEAVES, Trees
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.networks import copied
from lightning_fairmeta.serving.architecture import Architecture
from lightning_fairmeta.serving.onnx import columns
from lightning_fairmeta.serving.onnx.graph import OPSET, Graph
from lightning_fairmeta.serving.onnx.outputs import Outputs, outputs_for


def as_onnx(classifier: nn.Module, architecture: Architecture, schema: Schema, version: str) -> bytes:
    """Return the whole classifier, from a table's columns to scores and decisions."""
    graph = Graph()
    if schema.encoder is None:
        raise InputError(
            "This model was not fitted on a table, so it has no columns. Give export() to torch.onnx.export."
        )
    blocks = columns.encoded(graph, schema.encoder)
    if architecture.group_aware:
        blocks.append(columns.membership(graph, schema))
    features = graph.cast(graph.cast(graph("Concat", *blocks, axis=1), np.float32), float)

    rule: Any = classifier
    network = rule.network if architecture.corrected else rule
    missing = None
    if isinstance(network, ScoreColumns):
        logits = graph("Slice", features, [network.columns.start], [network.columns.stop], [1])
        missing = graph("IsNaN", graph("ReduceSum", logits, [1], keepdims=0))
    elif architecture.users_network:
        logits = _traced(graph, network, features, architecture.count_inputs(schema), schema.label_type.num_outputs)
    else:
        logits = features
        for layer in network:
            logits = _linear(graph, layer, logits) if isinstance(layer, nn.Linear) else graph("Relu", logits)
    outputs = outputs_for(graph, schema.label_type, missing)
    if architecture.corrected:
        logits = _corrected(graph, rule, features, logits, outputs)
    outputs.write(logits)
    return graph.to_bytes({"version": version})


def _linear(graph: Graph, layer: nn.Linear | LinearHead, features: str) -> str:
    return graph("Add", graph("MatMul", features, layer.weight.T), layer.bias)


def _traced(graph: Graph, network: nn.Module, features: str, width: int, outputs: int) -> str:
    """Have torch translate a user's own network, and return its logits as (rows, outputs)."""
    shapes = ({0: torch.export.Dim("rows")},)
    try:
        program = torch.onnx.export(
            copied(network).float(),
            (torch.zeros(3, width),),
            dynamo=True,
            dynamic_shapes=shapes,
            opset_version=OPSET,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(f"torch.onnx.export cannot translate your network: {error.__cause__ or error}") from error
    assert program is not None
    traced = onnx.compose.add_prefix_graph(program.model_proto.graph, "fairmeta/network/")
    graph.nodes += [
        onnx.helper.make_node("Identity", [graph.cast(features, np.float32)], [traced.input[0].name]),
        *traced.node,
    ]
    graph.constants += traced.initializer
    return graph.cast(graph("Reshape", traced.output[0].name, [-1, outputs]), float)


def _trees(graph: Graph, trees: Trees, features: str) -> str:
    """Walk all trees at once, as `Trees` does."""
    count = len(trees.leaves)
    reached: Any = np.zeros(count, dtype=np.int32)
    features = graph.cast(features, np.float32)
    for columns_, thresholds, firsts, skips in zip(
        trees.columns, trees.thresholds, trees.firsts, trees.skips, strict=True
    ):
        above = graph("Greater", graph("Gather", features, columns_[:, 0], axis=1), thresholds[:, 0].float().numpy())
        moves = graph("And", above, graph("Equal", reached, firsts[:, 0].int().numpy()))
        reached = graph("Add", reached, graph("Mul", graph.cast(moves, np.int32), skips[:, 0].int().numpy()))
    places = graph("Add", reached, LEAVES * np.arange(count, dtype=np.int32))
    return graph("ReduceSum", graph("Gather", trees.leaves.flatten(0, 1), places), [1], keepdims=0)


def _corrected(graph: Graph, rule: FairRule, features: str, network_logits: str, outputs: Outputs) -> str:
    """Do what `FairRule` does, on logits of (rows, outputs)."""
    logits = graph("Add", graph("Mul", network_logits, rule.blend), _linear(graph, rule.linear, features))
    if rule.head.weight.any():
        inputs = graph("Concat", logits, graph("Gather", features, rule.head.columns.numpy(), axis=1), axis=1)
        logits = graph("Add", logits, _linear(graph, rule.head, inputs))
    logits = graph("Add", logits, rule.shift)
    probabilities = features
    if not rule.group_aware:
        group_logits = _linear(graph, rule.groups, features)
        if len(rule.trees.leaves):
            group_logits = graph("Add", group_logits, _trees(graph, rule.trees, features))
        probabilities = graph("Softmax", group_logits, axis=1)
    probabilities = graph("Gather", probabilities, np.arange(-rule.columns, 0), axis=1)
    multipliers = rule.multipliers.view_as(rule.shares).double()
    surplus = graph("Sub", graph("MatMul", probabilities, multipliers.T), (rule.shares * multipliers).sum(1))
    correction = outputs.correction(logits, surplus, rule.compared)
    return graph("Sub", graph("Sub", logits, correction), rule.threshold)
