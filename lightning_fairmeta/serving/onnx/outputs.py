"""From logits of (rows, outputs) to the file's two outputs, for each type of label."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor

from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.serving.onnx.columns import OUTPUTS
from lightning_fairmeta.serving.onnx.graph import Graph

_SCORE, _PREDICTION = OUTPUTS


class Outputs(ABC):
    """Writes the outputs.

    Attributes:
        missing: Where the inputs hold scores, the mark of each row that lacks one. It gets no decision.
    """

    def __init__(self, graph: Graph, labels: Any, missing: str | None) -> None:
        self.graph = graph
        self.labels = labels
        self.missing = missing

    def correction(self, logits: str, surplus: str, compared: Tensor) -> str:
        """Return what a correction takes from the logits, from its term for each compared set."""
        return surplus

    @abstractmethod
    def write(self, logits: str) -> None: ...

    def _write_classes(self, places: str) -> None:
        values = self.labels.values
        is_text = any(isinstance(value, str) for value in values)
        if self.missing:
            places = self.graph("Where", self.missing, len(values), places)
            values = [*values, "" if is_text else np.nan]
        names = np.array(list(map(str, values)), object) if is_text else np.array(values)
        self.graph.output(_PREDICTION, self.graph("Gather", names, places), names.dtype)

    def _keeping_nan(self, scores: str) -> str:
        """Make scores of (rows, outputs) NaN where one is missing. Not every runtime passes a NaN on."""
        return self.graph("Where", self.graph.column(self.missing), np.nan, scores) if self.missing else scores


class _Binary(Outputs):
    def correction(self, logits: str, surplus: str, compared: Tensor) -> str:
        graph = self.graph
        positive = graph("Sigmoid", logits)
        relevance = graph("MatMul", graph("Concat", graph("Sub", 1.0, positive), positive, axis=1), compared)
        return graph("ReduceSum", graph("Mul", relevance, surplus), [1])

    def write(self, logits: str) -> None:
        graph = self.graph
        graph.output(_SCORE, graph("Reshape", self._keeping_nan(graph("Sigmoid", logits)), [-1]), float)
        self._write_classes(graph.cast(graph("Greater", graph("Reshape", logits, [-1]), 0.0), np.int64))


class _Classes(Outputs):
    def write(self, logits: str) -> None:
        scores = self._keeping_nan(self.graph("Softmax", logits, axis=1))
        self.graph.output(_SCORE, scores, float, self.labels.shape)
        self._write_classes(self.graph("ArgMax", logits, axis=1, keepdims=0))


class _Number(Outputs):
    def write(self, logits: str) -> None:
        graph = self.graph
        numbers = graph("Add", graph("Mul", logits, self.labels.scale), self.labels.mean)
        if self.labels.floor is not None:
            numbers = graph("Max", numbers, self.labels.floor)
        numbers = graph("Reshape", self._keeping_nan(numbers), [-1])
        for name in OUTPUTS:
            graph.output(name, numbers, float)


_BY_LABEL_TYPE: dict[str, type[Outputs]] = {"binary": _Binary, "multiclass": _Classes, "continuous": _Number}


def outputs_for(graph: Graph, labels: LabelType, missing: str | None) -> Outputs:
    return _BY_LABEL_TYPE[labels.name](graph, labels, missing)
