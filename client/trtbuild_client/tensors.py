"""Arrays in the Open Inference Protocol's binary form."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

HEADER_LENGTH = "Inference-Header-Content-Length"
_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
_DATATYPES = {dtype.name: datatype for datatype, dtype in _DTYPES.items()}


def encode(inputs: Mapping[str, ArrayLike], outputs: Iterable[str]) -> tuple[bytes, dict[str, str]]:
    """A request's body and headers."""
    if not isinstance(inputs, Mapping):
        raise TypeError('Give the inputs by name, as {"x": array}. The engine\'s manifest lists them.')
    entries, blocks = [], []
    for name, values in inputs.items():
        array = np.asarray(values)
        if (datatype := _DATATYPES.get(array.dtype.name)) is None:
            raise ValueError(f"{name} is {array.dtype}, and a tensor is one of {', '.join(_DATATYPES)}.")
        blocks.append(array.astype(_DTYPES[datatype], copy=False).tobytes())
        size = {"binary_data_size": array.nbytes}
        entries.append({"name": name, "datatype": datatype, "shape": array.shape, "parameters": size})
    request: dict[str, Any] = {"inputs": entries, "parameters": {"binary_data_output": True}}
    if wanted := [{"name": name} for name in outputs]:
        request["outputs"] = wanted
    head = json.dumps(request).encode()
    headers = {HEADER_LENGTH: str(len(head)), "Content-Type": "application/octet-stream"}
    return b"".join([head, *blocks]), headers


def decode(body: bytes, headers: Mapping[str, str]) -> dict[str, NDArray[Any]]:
    offset, outputs = int(headers[HEADER_LENGTH]), {}
    for entry in json.loads(body[:offset])["outputs"]:
        end = offset + entry["parameters"]["binary_data_size"]
        flat = np.frombuffer(memoryview(body)[offset:end], _DTYPES[entry["datatype"]])
        outputs[entry["name"]], offset = flat.reshape(entry["shape"]).copy(), end  # aligned, and writable
    return outputs
