"""What TensorRT and the inference protocol allow a tensor."""

Shape = tuple[int, ...]
MAX_TOP_K = 3840
DATATYPES = {
    "float32": "FP32",
    "float16": "FP16",
    "int32": "INT32",
    "int64": "INT64",
    "uint8": "UINT8",
    "bool": "BOOL",
}
"""NumPy's names, and Triton's."""
