"""Evaluate a TensorRT network with torch. It shares no code with the lowerings or with the graph's reference."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trtbuild.builder.reference.network import arithmetic, shaping, windows  # noqa: F401 (they fill MEANINGS)
from trtbuild.builder.reference.network.record import Layer, NetworkRecord, UnknownLayerError
from trtbuild.builder.reference.network.registry import MEANINGS, Meaning, choose, widened
from trtbuild.core.errors import VerificationError

_DTYPES = {
    "FLOAT": torch.float32, "HALF": torch.float16, "BF16": torch.bfloat16, "FP8": torch.float8_e4m3fn,
    "INT64": torch.int64, "INT32": torch.int32, "INT8": torch.int8, "UINT8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip
_UNROUNDED = _DTYPES | {"HALF": torch.float32}


class EvaluationError(VerificationError):
    """A layer cannot run on what it is given."""


class ReadBack:
    """Each layer computes in FP32, and its results are rounded to the dtypes that TensorRT inferred for them.

    `extra_layers` gives further kinds a meaning, as `function(layer, *tensors)`. `taps` adds outputs: each is a
    name to return, and the name of a tensor inside the network.
    """

    def __init__(
        self,
        record: NetworkRecord,
        extra_layers: Mapping[str, Meaning] | None = None,
        taps: Mapping[str, str] | None = None,
    ) -> None:
        self._meanings = {**MEANINGS, **(extra_layers or {})}
        self._outputs = {**{y.name: y.name for y in record.outputs}, **(taps or {})}
        sources = _sources(record.layers, self._outputs.values())
        if unknown := {record.layers[index].kind for index in sources} - set(self._meanings):
            raise UnknownLayerError(", ".join(sorted(unknown)))
        self.layers = [record.layers[index] for index in _in_order(sources)]
        last_reader = {name: index for index, layer in enumerate(self.layers) for name in layer.inputs}
        self._last_use = {
            name: index for name, index in last_reader.items() if name not in self._outputs.values()
        }

    @torch.inference_mode()
    def infer(self, inputs: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        live = _as_tensors(inputs)
        for _ in self._steps(live, _DTYPES):
            pass
        return {name: live[tensor].numpy().copy() for name, tensor in self._outputs.items()}

    def differentiate(
        self, inputs: Mapping[str, Any], see: Callable[[str, torch.Tensor], torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """The outputs in FP32, with gradients. `see` takes each tensor's name and value, and gives what is used."""
        live = _as_tensors(inputs)
        for layer, _ in self._steps(live, _UNROUNDED):
            live |= {y.name: see(y.name, live[y.name]) for y in layer.outputs}
        return {name: live[tensor] for name, tensor in self._outputs.items()}

    @torch.inference_mode()
    def trace(
        self, inputs: Mapping[str, Any], *, rounds: bool = True
    ) -> Iterator[tuple[Layer, list[torch.Tensor]]]:
        """Each layer with its results. Unless it `rounds`, FP16 tensors keep FP32's digits and range."""
        yield from self._steps(_as_tensors(inputs), _DTYPES if rounds else _UNROUNDED)

    def _steps(
        self, live: dict[str, torch.Tensor], dtypes: Mapping[str, torch.dtype]
    ) -> Iterator[tuple[Layer, list[torch.Tensor]]]:
        for index, layer in enumerate(self.layers):
            operands = [widened(live[name]) if name else None for name in layer.inputs]
            try:
                made = self._meanings[layer.kind](layer, *operands)
            except (RuntimeError, IndexError, ValueError) as error:
                raise EvaluationError(f"TensorRT's network fails at {layer.name}: {error}") from error
            for y, value in zip(layer.outputs, made if isinstance(made, list) else [made], strict=True):
                live[y.name] = value.to(choose(layer, y.dtype, dtypes))
            yield layer, [live[y.name] for y in layer.outputs]
            for name in set(layer.inputs):
                if name and self._last_use.get(name) == index:
                    del live[name]


def evaluable_part(record: NetworkRecord) -> NetworkRecord:
    """The network up to its layers of unknown kinds, such as plugins: their inputs become its outputs."""
    made = {y.name: y for layer in record.layers for y in layer.outputs}
    lost: set[str | None] = set()
    ends = list(record.outputs)
    for index in _in_order(_sources(record.layers, (y.name for y in record.outputs))):
        if (layer := record.layers[index]).kind not in MEANINGS or not lost.isdisjoint(layer.inputs):
            lost.update(y.name for y in layer.outputs)
            ends += [made[name] for name in layer.inputs if name and name in made]
    return NetworkRecord(record.inputs, tuple(y for y in ends if y.name not in lost), record.layers)


def _as_tensors(inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(np.array(array, order="C")) for name, array in inputs.items()}


def _in_order(sources: Mapping[int, list[int]]) -> Iterator[int]:
    """The network's own order, which keeps few tensors alive, except where a layer reads one that was added later."""
    sorter, ready = TopologicalSorter(sources), list[int]()
    sorter.prepare()
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        sorter.done(first := heapq.heappop(ready))
        yield first


def _sources(layers: tuple[Layer, ...], wanted: Iterable[str]) -> dict[int, list[int]]:
    """Each layer that the `wanted` tensors depend on, and the layers that it reads, by index."""
    maker = {y.name: index for index, layer in enumerate(layers) for y in layer.outputs}
    sources: dict[int, list[int]] = {}
    pending = [maker[name] for name in wanted if name in maker]
    while pending:
        if (index := pending.pop()) not in sources:
            sources[index] = [maker[name] for name in layers[index].inputs if name in maker]
            pending += sources[index]
    return sources
