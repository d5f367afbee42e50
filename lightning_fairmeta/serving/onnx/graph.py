"""Writing an ONNX graph as expressions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from lightning_fairmeta import __version__

OPSET = 18
_ML = "ai.onnx.ml"
_ML_OPSET = 3
_IR_VERSION = 8


def _element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """Collects nodes. A value is the name of a node's output; any operand that is no name becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def _value(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Tensor):
            operand = (operand.double() if operand.is_floating_point() else operand.long()).numpy(force=True)
        self.constants.append(numpy_helper.from_array(np.asarray(operand), f"fairmeta/constant/{len(self.constants)}"))
        return self.constants[-1].name

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Add a node, and return its output."""
        name = f"fairmeta/{operator}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, list(map(self._value, operands)), [name], **attributes))
        return name

    def cast(self, value: str, dtype: Any) -> str:
        return self("Cast", value, to=_element_type(dtype))

    def column(self, value: str) -> str:
        """Return (rows,) as (rows, 1)."""
        return self("Unsqueeze", value, [1])

    def look_up(self, texts: str, codes: Mapping[str, int]) -> str:
        """Return each text's code, or -1."""
        table = {"keys_strings": list(codes), "values_int64s": list(codes.values())}
        return self("LabelEncoder", texts, domain=_ML, default_int64=-1, **table)

    def input(self, name: str, dtype: Any) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, _element_type(dtype), ["rows"]))
        return name

    def output(self, name: str, value: str, dtype: Any, shape: tuple[int, ...] = ()) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, _element_type(dtype), ["rows", *shape]))

    def to_bytes(self, metadata: dict[str, str]) -> bytes:
        model = helper.make_model(
            helper.make_graph(self.nodes, "lightning-fairmeta", self._inputs, self._outputs, self.constants),
            opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(_ML, _ML_OPSET)],
            ir_version=_IR_VERSION,
            producer_name="lightning-fairmeta",
            producer_version=__version__,
        )
        helper.set_model_props(model, metadata)
        onnx.checker.check_model(model, full_check=True)
        return model.SerializeToString()
