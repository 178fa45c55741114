"""Run a graph with torch on the CPU: the truth that builds are checked against, and the server without a GPU."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trtbuild.builder.graph import Graph, Node, Value
from trtbuild.builder.reference.meanings.primitives import MEANINGS, padded
from trtbuild.core.errors import InputError
from trtbuild.runtime.tensors import to_host

_ONEDNN_ACTIVATIONS = {"silu": "swish", "relu": "relu"}


@dataclass
class _Step:
    run: Callable[..., Any]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    last_use_of: list[Value] = field(default_factory=list)


class ReferenceExecutor:
    """FP16 ops compute in FP32 and round their results, as tensor cores do."""

    def __init__(self, graph: Graph, *, fuse: bool = False) -> None:
        """`fuse` runs each convolution and its activation as one oneDNN call, for serving."""
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._steps = _fused_steps(graph) if fuse and _can_fuse() else [_step(node) for node in graph.nodes]
        last_step = {x: step for step in self._steps for x in step.inputs}
        self._constants = {
            x: _tensor(x.data) for x in [*last_step, *graph.outputs.values()] if x.data is not None
        }
        for value, step in last_step.items():
            if value not in graph.outputs.values():
                step.last_use_of.append(value)

    @torch.inference_mode()
    def infer(self, inputs: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        live = self._constants | {x: _tensor(to_host(inputs[name])) for name, x in self._inputs.items()}
        for step in self._steps:
            try:
                operands = (live[x].float() if x.dtype == "float16" else live[x] for x in step.inputs)
                results = step.run(*operands)
            except (RuntimeError, IndexError) as error:  # such as two inputs with different batch sizes
                raise InputError(f"These tensors fail at {step.outputs[0].name}: {error}") from error
            _store(live, step.outputs, results)
            for value in step.last_use_of:
                del live[value]
        return {name: live[y].numpy().copy() for name, y in self._outputs.items()}


def _tensor(array: Any) -> Tensor:
    usable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if usable else np.array(array, order="C"))


def _step(node: Node) -> _Step:
    return _Step(functools.partial(MEANINGS[node.op], **node.all_attrs), node.inputs, node.outputs)


def _store(live: dict[Value, Tensor], outputs: tuple[Value, ...], results: Any) -> None:
    for y, result in zip(outputs, results if isinstance(results, list) else [results], strict=True):
        live[y] = result.to(getattr(torch, y.dtype))


def differentiable(graph: Graph) -> Callable[..., dict[str, Tensor]]:
    """An FP32 graph as a function of a batch of images, for autograd. `see` may replace a node's first operand."""
    constants = {x: torch.tensor(x.array) for x in graph.constants()}

    def forward(images: Tensor, see: Callable[[Node, Tensor], Tensor] = lambda _, x: x) -> dict[str, Tensor]:
        live = constants | {graph.inputs["images"]: images}
        for node in graph.nodes:
            first, *others = (live[x] for x in node.inputs)
            _store(live, node.outputs, _step(node).run(see(node, first), *others))
        return {name: live[y] for name, y in graph.outputs.items()}

    return forward


def _fused_conv(
    weight: Any, bias: Any, attrs: Mapping[str, Any], activation: str
) -> Callable[[Tensor], Tensor]:
    pads, groups = attrs.get("pads", (0, 0, 0, 0)), attrs.get("groups", 1)
    geometry = list(attrs.get("strides", (1, 1))), list(attrs.get("dilations", (1, 1))), groups
    offsets = None if bias is None else _tensor(bias)

    by_layout: dict[bytes, Any] = {}

    # oneDNN's layout depends on the input's shape and on the threads. Given another, it repacks at every call.
    @functools.lru_cache(maxsize=256)
    def packed(shape: torch.Size, padding: tuple[int, ...], _threads: int) -> Any:
        kernel = torch.ops.mkldnn._reorder_convolution_weight(_tensor(weight), padding, *geometry, shape)
        layout = torch.ops.mkldnn._get_mkldnn_serialized_md(kernel).numpy().tobytes()
        return by_layout.setdefault(layout, kernel)  # most shapes share one

    def run(x: Tensor) -> Tensor:
        x, padding = padded(x, pads, 0)
        x = x.contiguous(memory_format=torch.channels_last)
        kernel = packed(x.shape, tuple(padding), torch.get_num_threads())
        y: Tensor = torch.ops.mkldnn._convolution_pointwise(
            x, kernel, offsets, padding, *geometry, activation, [], ""
        )
        return y

    return run


@functools.cache
def _can_fuse() -> bool:
    """These are the ops that torch.compile emits. They are private, so try them before relying on them."""
    try:
        run = _fused_conv(np.full((1, 1, 1, 1), 2, np.float32), None, {}, "swish")
        return bool(torch.allclose(run(torch.ones(1, 1, 1, 1)), torch.nn.functional.silu(torch.tensor(2.0))))
    except (AttributeError, RuntimeError, TypeError):
        return False


def _fused_steps(graph: Graph) -> list[_Step]:
    uses = graph.uses()
    reader = {x: node for node in graph.nodes for x in node.inputs}
    steps, absorbed = [], set()
    for node in graph.nodes:
        if node in absorbed:
            continue
        is_conv = node.op in ("conv", "quantized_conv") and node.inputs[1].data is not None
        if not is_conv or node.inputs[0].dtype != "float32" or node.attrs.get("pads") == "same":
            steps.append(_step(node))
            continue
        (x, weight, *bias), (y,) = node.inputs, node.outputs
        last = node
        if uses[y] == 1 and y in reader and reader[y].op in _ONEDNN_ACTIVATIONS:
            absorbed.add(last := reader[y])
        activation = _ONEDNN_ACTIVATIONS.get(last.op, "none")
        run = _fused_conv(weight.data, bias[0].data if bias else None, node.attrs, activation)
        steps.append(_Step(run, (x,), last.outputs))
    return steps
