"""The source that a `Graph` is: trtbuild's passes rewrite it, and torch is its reference."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

from numpy.typing import DTypeLike

from trtbuild.builder.compiler import Toolchain
from trtbuild.builder.compiler.network import Network
from trtbuild.builder.compiler.plan import graph_network
from trtbuild.builder.frontends.source import Signature, Source
from trtbuild.builder.graph import Graph, Shape
from trtbuild.builder.graph.storage import dump_graph
from trtbuild.builder.passes.detection import up_to_head
from trtbuild.builder.passes.pipeline import as_layers, check_patches, in_patches, in_precision
from trtbuild.builder.passes.rows import rows_are_independent
from trtbuild.builder.passes.sizes import down_to_stride
from trtbuild.builder.quantize.request import resolve_budget
from trtbuild.core.bundle.files import SOURCE
from trtbuild.core.bundle.manifest import Manifest, Patches, TensorInfo
from trtbuild.core.errors import InputError
from trtbuild.core.tasks import TASKS

if TYPE_CHECKING:
    from trtbuild.builder.samples import Samples
    from trtbuild.builder.verification.run import EngineUnderTest


@dataclass(frozen=True, kw_only=True)
class GraphSource(Source):
    graph: Graph

    @property
    def node_count(self) -> int:
        return len(self.graph.nodes)

    def largest_tensors(self) -> Iterator[tuple[Shape, DTypeLike]]:
        values = [*self.graph.inputs.values(), *(y for node in self.graph.nodes for y in node.outputs)]
        return ((x.profile.max, x.dtype) for x in values)

    def settled(self, toolchain: Toolchain, old: Manifest | None, has_calibration: bool) -> Self:
        if self.options.is_quantized and not self.letterbox:
            raise InputError(
                f"precision={self.options.precision} is calibrated on images, and this graph has no Detect, so it "
                "takes none. Use precision=fp16."
            )
        minimum, scales = resolve_budget(self.options, old, has_calibration)
        nms = toolchain.resolve_nms(self.options) if self.head else "none"
        options = self.options.resolved(nms=nms, flavor=toolchain.kit.flavor, min_agreement=minimum)
        return replace(self, options=options, quantization=scales)

    def check(self, toolchain: Toolchain) -> None:
        check_patches(self.graph, self.options)

    def calibrated(self, samples: "Samples") -> Self:
        from trtbuild.builder.quantize.budget import calibrate  # imports torch
        from trtbuild.builder.quantize.graphs import QuantizableGraph

        assert self.letterbox
        check_patches(self.graph, self.options)  # before the slow part
        task, inputs = TASKS[self.task], samples.as_inputs("images", self.letterbox.plain())
        found = calibrate(QuantizableGraph(self.graph, task, self.options), task, self.options, inputs)
        return replace(self, quantization=found)

    @cached_property
    def _patched(self) -> tuple[Graph, Patches | None]:
        return in_patches(self.graph, self.options, self.quantization)

    @cached_property
    def _whole(self) -> Graph:
        return as_layers(self._patched[0], self.options)

    @cached_property
    def _every_size(self) -> Graph:
        """`graph`, with the inputs that the head plan takes."""
        assert self.letterbox
        return down_to_stride(self.graph, self.letterbox.stride) if self.options.rect else self.graph

    @cached_property
    def _head(self) -> Graph:
        options = self.options
        graph = (
            in_precision(self._every_size, options, self.quantization) if options.rect else self._patched[0]
        )
        return as_layers(up_to_head(graph), options)

    @property
    def _lowered(self) -> Graph:
        return self._head if self.options.nms == "kernel" else self._whole

    @property
    def served(self) -> Graph:
        """That of the plan which `predict` runs."""
        return self._head if self.has_head_plan else self._lowered

    def signature(self) -> Signature:
        return Signature(
            described_inputs(self._lowered, self.graph),
            _described_outputs(self._lowered),
            self.options.max_batch > 1 and rows_are_independent(self._whole),
            self._patched[1],
            _described_outputs(self._head) if self.has_head_plan else None,
            described_inputs(self._head, self.graph) if self.options.rect and self.head else None,
        )

    def define(self, toolchain: Toolchain, *, head: bool = False) -> AbstractContextManager[Network]:
        return graph_network(self._head if head else self._lowered, toolchain)

    def under_test(self, manifest: Manifest, samples: "Samples | None") -> "EngineUnderTest":
        from trtbuild.builder.verification.graphs import graph_under_test

        graph = self._every_size if self.letterbox else self.graph
        return graph_under_test(manifest, graph, self._lowered, samples)

    def stored(self) -> tuple[str, bytes]:
        return SOURCE, dump_graph(self.graph)


def _described_outputs(graph: Graph) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo.of(*output) for output in graph.outputs.items())


def described_inputs(graph: Graph, source: Graph) -> tuple[TensorInfo, ...]:
    """`source` shows which are counts: passes may have replaced the ops that read them."""
    counts = {node.inputs[index].name for node in source.nodes for index in node.kind.counts}
    return tuple(TensorInfo.of(name, x, 0 if name in counts else None) for name, x in graph.inputs.items())
