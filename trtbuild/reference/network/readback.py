"""Evaluate a TensorRT network with torch. It shares no code with the lowerings or with the graph's reference."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trtbuild.errors import VerificationError
from trtbuild.reference.network import arithmetic, shaping, windows  # noqa: F401 (they fill MEANINGS)
from trtbuild.reference.network.record import Layer, NetworkRecord, UnknownLayerError, read_network
from trtbuild.reference.network.registry import MEANINGS, Meaning, choose, widened

__all__ = ["EvaluationError", "Layer", "NetworkRecord", "ReadBack", "UnknownLayerError", "read_network"]

_DTYPES = {
    "FLOAT": torch.float32, "HALF": torch.float16, "BF16": torch.bfloat16, "FP8": torch.float8_e4m3fn,
    "INT64": torch.int64, "INT32": torch.int32, "INT8": torch.int8, "UINT8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip


class EvaluationError(VerificationError):
    """A layer cannot run on what it is given."""


class ReadBack:
    """Each layer computes in FP32, and its results are rounded to the dtypes that TensorRT inferred for them.

    `extra_layers` gives further kinds a meaning, as `function(layer, *tensors)`. `taps` adds outputs: each is a
    name to return, and the name of a tensor inside the network.
    """

    device = "cpu"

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
        live = {name: torch.from_numpy(np.array(array, order="C")) for name, array in inputs.items()}
        for index, layer in enumerate(self.layers):
            operands = [widened(live[name]) if name else None for name in layer.inputs]
            try:
                made = self._meanings[layer.kind](layer, *operands)
            except (RuntimeError, IndexError, ValueError) as error:
                raise EvaluationError(f"TensorRT's network fails at {layer.name}: {error}") from error
            for y, value in zip(layer.outputs, made if isinstance(made, list) else [made], strict=True):
                live[y.name] = value.to(choose(layer, y.dtype, _DTYPES))
            for name in set(layer.inputs):
                if name and self._last_use.get(name) == index:
                    del live[name]
        return {name: live[tensor].numpy().copy() for name, tensor in self._outputs.items()}

    def close(self) -> None:
        self.layers = []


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
