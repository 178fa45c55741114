"""ONNX models. These modules import only with the `onnx` extra."""
