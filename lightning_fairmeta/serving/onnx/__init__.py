"""An adapted model as one ONNX graph. Only `AdaptedModel.export_onnx` imports this, since onnx is an extra."""
