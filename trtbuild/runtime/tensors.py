"""The tensors that callers pass in: on the host or on a GPU, checked against what the engine takes."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.bundle.manifest import TensorInfo
from trtbuild.core.errors import InputError, listed

TensorLike: TypeAlias = Any
"""A numpy array, a torch tensor, or anything with `__cuda_array_interface__`. They have no type in common."""
Outputs = dict[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """An output that stays on the GPU. Its memory lasts as long as it does, even after the model is closed."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    _address: int = field(repr=False)
    _owner: object = field(repr=False)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """It names no stream, because the values are already there."""
        data = self._address if all(self.shape) else 0, False
        return {"shape": self.shape, "typestr": self.dtype.str, "data": data, "strides": None, "version": 3}


class Pinned(np.ndarray[Any, Any]):
    """An array in pinned memory, which a GPU reads as it is. Its copies have this type too, and are only slower."""


class Joined:
    """Several requests' tensors as one batch. They are not copied until something needs them in one piece."""

    def __init__(self, parts: Sequence[NDArray[Any]]) -> None:
        self.parts, self.dtype = parts, parts[0].dtype
        self.shape = (sum(map(len, parts)), *parts[0].shape[1:])

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        return np.concatenate(self.parts, dtype=dtype)


def is_torch(tensor: TensorLike) -> bool:
    return hasattr(tensor, "detach") and hasattr(tensor, "is_cuda")


def cuda_interface(tensor: TensorLike) -> dict[str, Any] | None:
    return getattr(tensor, "__cuda_array_interface__", None)


def to_host(tensor: TensorLike) -> NDArray[Any]:
    if is_torch(tensor):
        return np.asarray(tensor.detach().cpu())
    if cuda_interface(tensor):
        raise InputError(
            "This model runs on the CPU, and the tensor is on a GPU. Load the model with device=cuda."
        )
    return np.asarray(tensor)


@functools.lru_cache(64)
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # numpy works this out in Python each time


def shape_and_dtype(tensor: TensorLike) -> tuple[tuple[int, ...], str]:
    if isinstance(tensor, (np.ndarray, Joined)):
        return tensor.shape, _dtype_name(tensor.dtype)
    if is_torch(tensor):
        return tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
    if interface := cuda_interface(tensor):
        return tuple(interface["shape"]), np.dtype(interface["typestr"]).name
    return np.shape(tensor), np.asarray(tensor).dtype.name


def check_inputs(inputs: Mapping[str, TensorLike], expected: Sequence[TensorInfo]) -> None:
    names = [info.name for info in expected]
    if not isinstance(inputs, Mapping):
        raise InputError(f"Pass tensors by name, as in {{{names[0]!r}: array}}.")
    problems = [
        f"{name!r} is not an input; the inputs are {', '.join(names)}" for name in inputs if name not in names
    ]
    for info in expected:
        if info.name not in inputs:
            problems.append(f"{info.name} is missing")
            continue
        shape, dtype = shape_and_dtype(inputs[info.name])
        low, high = info.min_shape, info.max_shape
        if dtype != info.dtype:
            problems.append(f"{info.name} is {dtype}, and the engine takes {info.dtype}")
        if len(shape) != len(low) or not all(a <= n <= b for a, n, b in zip(low, shape, high, strict=True)):
            allowed = list(low) if low == high else f"{list(low)} to {list(high)}"
            problems.append(f"{info.name} has shape {list(shape)}, and the engine takes {allowed}")
        tensor = inputs[info.name]
        if (
            info.minimum is not None
            and not cuda_interface(tensor)
            and not (to_host(tensor) >= info.minimum).all()
        ):
            problems.append(f"{info.name} must be at least {info.minimum:g}")
    if problems:
        raise InputError(listed("These tensors do not fit the engine", problems))


def noise_for(info: TensorInfo, shape: Sequence[int]) -> NDArray[Any]:
    """An input to time an engine on. Whole numbers but pixels are 0, since they may be indices."""
    return np.asarray(
        np.random.default_rng(0).random(shape) * (255 if info.dtype == "uint8" else 1), info.dtype
    )
