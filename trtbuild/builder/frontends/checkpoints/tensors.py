"""Turn the inert records of torch tensors and numpy arrays into arrays, checking sizes first."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from trtbuild.builder.architectures.module import Array as Array
from trtbuild.builder.frontends.checkpoints.inert_pickle import PERSISTENT, Record
from trtbuild.core.errors import InputError, LimitError
from trtbuild.core.files import MIB

BFLOAT16 = "bfloat16"
_STORAGE_DTYPES = {
    "Float": "<f4", "Half": "<f2", "Double": "<f8", "BFloat16": BFLOAT16,
    "Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1", "Byte": "u1", "Bool": "?",
}  # fmt: skip
_WRAPPERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_TORCH_TENSORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
_NUMPY_ARRAY = re.compile(r"numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)")


def from_bytes(content: bytes, dtype: str) -> Array:
    if dtype == BFLOAT16:  # the top half of a float32
        return np.frombuffer(np.frombuffer(content, "<u2").astype("<u4") << 16, "<f4")
    return np.frombuffer(content, dtype)


def storage_dtype(kind: Record) -> str:
    name = kind.name.rpartition(".")[2].removesuffix("Storage")
    if name not in _STORAGE_DTYPES:
        raise InputError(
            f"A tensor is stored as {kind.name}. Save the weights as float32, float16 or bfloat16."
        )
    return _STORAGE_DTYPES[name]


def is_tensor(value: Any) -> bool:
    if isinstance(value, Record):
        return value.name in _WRAPPERS + _TORCH_TENSORS or bool(_NUMPY_ARRAY.fullmatch(value.name))
    return isinstance(value, np.ndarray)


def _sizes(values: Any) -> tuple[int, ...]:
    if not isinstance(values, tuple) or len(values) > 8 or any(type(n) is not int or n < 0 for n in values):
        raise ValueError("a tensor's shape, strides or offset are not small lists of whole numbers")
    return values


def _numpy_array(record: Record) -> Array:
    if record.name.endswith("_frombuffer"):
        content, dtype, shape, order = record.args[:4]
    else:
        _, shape, dtype, fortran, content = record.state
        order = "F" if fortran else "C"
    if isinstance(content, Record) and content.name == "_codecs.encode":  # bytes, in protocols up to 2
        content = content.args[0]
    if isinstance(content, str):
        content = content.encode("latin1")
    if not re.fullmatch(r"[fiub][1248]", dtype.args[0]):
        raise InputError(f"An array has the dtype {dtype.args[0]}, which is not a plain number.")
    byte_order = ">" if dtype.state[1] == ">" else "<"
    return np.frombuffer(content, byte_order + dtype.args[0]).reshape(_sizes(shape), order=order)


class TensorReader:
    """Reads only the tensors that are asked for, so an optimiser's state costs nothing."""

    def __init__(self, limit_bytes: int, read_storage: Callable[[str], bytes] = lambda name: b"") -> None:
        self._read_storage = read_storage
        self._storages: dict[tuple[str, str], Array] = {}
        self._limit_bytes = limit_bytes
        self._used_bytes = 0

    def read(self, value: Any, key: str) -> Array:
        if isinstance(value, np.ndarray):
            return value
        if value.name in _WRAPPERS:
            value = value.args[0]
        array = self._torch_view(value, key) if value.name in _TORCH_TENSORS else _numpy_array(value)
        # Many tensors may share one storage, and each becomes a float32 copy later.
        self._used_bytes += 4 * array.size
        if self._used_bytes > self._limit_bytes:
            raise LimitError(
                f"The tensors would take over {self._limit_bytes // MIB} MiB, more than the file holds."
            )
        return array

    def _torch_view(self, record: Record, key: str) -> Array:
        reference, offset, shape, strides = record.args[:4]
        _sizes((offset,)), _sizes(shape), _sizes(strides)
        storage = self._storage(reference)
        if 0 in shape:
            return storage[:0].reshape(0)
        last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if last >= storage.size or math.prod(shape) > storage.size:
            raise InputError(
                f"{key} claims shape {list(shape)}, but its storage holds only {storage.size} values."
            )
        byte_strides = [
            stride * storage.itemsize if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)
        ]
        return np.lib.stride_tricks.as_strided(storage[offset:], shape, byte_strides, writeable=False)

    def _storage(self, reference: Record) -> Array:
        if reference.name != PERSISTENT:
            raise InputError(
                "The file holds torch tensors but was not written by torch.save. Save it with that."
            )
        _, kind, name = reference.args[0][:3]
        if not isinstance(name, str):
            raise ValueError("a storage has no name")
        identity = name, storage_dtype(kind)
        if identity not in self._storages:
            self._storages[identity] = from_bytes(self._read_storage(name), identity[1])
        return self._storages[identity]
