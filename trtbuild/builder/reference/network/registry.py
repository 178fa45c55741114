"""The table of layers' meanings, and what several of them share."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from trtbuild.builder.reference.network.record import Layer, UnknownLayerError

Meaning = Callable[..., Any]
"""From a `Layer` and its inputs, to a tensor or a list of them. An absent input is `None`."""
MEANINGS: dict[str, Meaning] = {}
_Function = TypeVar("_Function", bound=Meaning)
_Choice = TypeVar("_Choice")


def means(*kinds: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        MEANINGS.update(dict.fromkeys(kinds, function))
        return function

    return register


def choose(layer: Layer, form: str, choices: Mapping[str, _Choice]) -> _Choice:
    if form not in choices:
        raise UnknownLayerError(f"{layer.kind} ({form})")
    return choices[form]


def axes_of(mask: int) -> list[int]:
    return [axis for axis in range(mask.bit_length()) if mask >> axis & 1]


def widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def weights(layer: Layer, name: str) -> Any:
    """A flat tensor, or `None` if the layer has no such weights."""
    array = getattr(layer, name)
    if isinstance(array, str):
        raise UnknownLayerError(f"{layer.kind} ({array} weights)")
    return None if array is None else widened(torch.from_numpy(array))


def along(axis: int, values: Tensor, x: Tensor) -> Tensor:
    """`values`, shaped to broadcast along one axis of `x`."""
    return values.reshape([-1 if each == axis % max(x.ndim, 1) else 1 for each in range(x.ndim)])
