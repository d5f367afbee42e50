"""From logits of (rows, outputs) to the file's two outputs, for each type of label."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor

from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.serving.onnx.columns import OUTPUTS
from lightning_fairmeta.serving.onnx.graph import Graph

_SCORE, _PREDICTION = OUTPUTS


class Head(ABC):
    def __init__(self, graph: Graph, labels: Any) -> None:
        self.graph, self.labels = graph, labels

    def pushes(self, logits: str, surplus: str, compared: Tensor) -> str:
        """Give what a correction takes from the logits, from its term for each compared set."""
        return surplus

    @abstractmethod
    def write(self, logits: str) -> None: ...

    def _write_classes(self, places: str) -> None:
        values = self.labels.values
        names = (
            np.array(list(map(str, values)), object) if any(isinstance(v, str) for v in values) else np.array(values)
        )
        self.graph.output(_PREDICTION, self.graph("Gather", names, places), names.dtype)

    def _keeping_nan(self, logits: str, scores: str) -> str:
        # Not every runtime passes on the NaN of a missing score.
        return self.graph("Where", self.graph("IsNaN", logits), logits, scores)


class _Binary(Head):
    def pushes(self, logits: str, surplus: str, compared: Tensor) -> str:
        graph, positive = self.graph, self.graph("Sigmoid", logits)
        relevance = graph("MatMul", graph("Concat", graph("Sub", 1.0, positive), positive, axis=1), compared)
        return graph("ReduceSum", graph("Mul", relevance, surplus), [1])

    def write(self, logits: str) -> None:
        graph, logits = self.graph, self.graph("Reshape", logits, [-1])
        graph.output(_SCORE, self._keeping_nan(logits, graph("Sigmoid", logits)), float)
        self._write_classes(graph.cast(graph("Greater", logits, 0.0), np.int64))


class _Classes(Head):
    def write(self, logits: str) -> None:
        scores = self._keeping_nan(logits, self.graph("Softmax", logits, axis=1))
        self.graph.output(_SCORE, scores, float, self.labels.shape)
        self._write_classes(self.graph("ArgMax", logits, axis=1, keepdims=0))


class _Number(Head):
    def write(self, logits: str) -> None:
        graph = self.graph
        numbers = graph("Add", graph("Mul", graph("Reshape", logits, [-1]), self.labels.scale), self.labels.mean)
        for name in OUTPUTS:
            graph.output(name, numbers, float)


_HEADS: dict[str, type[Head]] = {"binary": _Binary, "multiclass": _Classes, "continuous": _Number}


def head_of(graph: Graph, labels: LabelType) -> Head:
    return _HEADS[labels.name](graph, labels)
