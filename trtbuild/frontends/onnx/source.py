"""The source that an ONNX model is: TensorRT's own parser builds it, and ONNX Runtime is its reference."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from trtbuild.bundle.manifest import ONNX_SOURCE, Manifest, TensorInfo
from trtbuild.bundle.options import BuildOptions, Needs
from trtbuild.compiler import Toolchain, resolve_toolchain
from trtbuild.compiler.network import Network
from trtbuild.errors import InputError, listed
from trtbuild.frontends.onnx.nodes import after_a_choice, constants, label, names, sized_by_data
from trtbuild.frontends.onnx.parser import check_ops, parsed_network
from trtbuild.frontends.onnx.precision import own_precision, resolve_precision, to_half, with_rounding
from trtbuild.frontends.onnx.profile import dtype_of, resolve_inputs
from trtbuild.frontends.onnx.rows import rows_are_independent
from trtbuild.frontends.source import Signature, Source
from trtbuild.graph import Shape
from trtbuild.passes.sizes import Size
from trtbuild.reference.onnx.files import STANDARD_DOMAINS, load_model, not_valid, read_file
from trtbuild.reference.onnx.session import OnnxExecutor
from trtbuild.reference.onnx.shapes import Inferred, set_input_shapes

if TYPE_CHECKING:
    from trtbuild.quality.verification.compare import Run
    from trtbuild.quality.verification.run import Subject
    from trtbuild.vision.samples import Samples

_NOTHING_TO_HALVE = "The model has no convolution or matrix product to move to FP16, so the engine is FP32."
_LACKS = {
    Needs.CHECKPOINT | Needs.IMAGES: (
        "only for checkpoints. An ONNX engine returns the file's own tensors: for detections, build from the .pt."
    ),
    Needs.TENSORFLOW: (
        "an ONNX engine has the file's own inputs and outputs. To cut a model, use onnx.utils.extract_model."
    ),
    Needs.GRAPH: "an ONNX model goes to TensorRT's parser whole, so it cannot run in patches.",
    Needs.CALIBRATION: "an ONNX model is not calibrated here.",
}


@dataclass(frozen=True, kw_only=True)
class OnnxSource(Source):
    content: bytes
    """The file, as the bundle stores it."""
    model: ir.Model
    half: ir.Model | None
    """What TensorRT is given in its place, if it was converted to FP16."""
    inferred: list[Inferred]
    """For the smallest, the opt and the largest inputs."""

    @cached_property
    def reference(self) -> OnnxExecutor:
        return OnnxExecutor(self.model)

    @property
    def node_count(self) -> int:
        return len(list(self.model.graph.all_nodes()))

    def largest_tensors(self) -> Iterator[tuple[Shape, DTypeLike]]:
        """Each activation whose shape is known. The outputs come last, as finding them may run the model."""
        for found in self.inferred:
            for name in (*names(self.model.graph.inputs), *self._made()):
                if name in found.shapes and name in found.dtypes:
                    yield found.shapes[name], found.dtypes[name].numpy()
        yield from ((y.max_shape, y.dtype) for y in self._outputs)

    def check(self, toolchain: Toolchain) -> None:
        with self.define(toolchain):
            pass

    def signature(self) -> Signature:
        most = self.options.max_batch
        return Signature(self.inputs, self._outputs, rows_are_independent(self.model, self.inputs, most))

    def define(self, toolchain: Toolchain) -> AbstractContextManager[Network]:
        return parsed_network(self.half or self.model, toolchain, self.options.plugins != "off")

    def subject(self, manifest: Manifest, samples: "Samples | None") -> "Subject":
        from trtbuild.quality.verification.run import Subject
        from trtbuild.quality.verification.tensors import TensorExaminer

        largest, rounded = self.inferred[-1], partial(self._rounded, self.half) if self.half else None
        jumping = after_a_choice(self.model.graph, largest.dtypes)
        examiner = TensorExaminer(manifest, self.reference.infer, samples, rounded, jumping=jumping)
        shapes = [largest.shapes[name] for name in self._made() if name in largest.shapes]
        shapes += [x.max_shape for x in (*self.inputs, *self._outputs)]
        return Subject("ONNX Runtime", examiner, list(map(math.prod, shapes)), rounded)

    def stored(self) -> tuple[str, bytes]:
        return ONNX_SOURCE, self.content

    def _rounded(self, half: ir.Model) -> "Run":
        return OnnxExecutor(with_rounding(half, self.model), optimize=False).infer

    def _made(self) -> list[str]:
        return names(y for node in self.model.graph for y in node.outputs)

    @cached_property
    def _outputs(self) -> tuple[TensorInfo, ...]:
        wanted, found = names(self.model.graph.outputs), {}
        for known, inputs in dict(zip(self.inferred, _corners(self.inputs), strict=True)).items():
            found[known] = known.shapes
            if not all(name in known.shapes for name in wanted):
                found[known] = {name: y.shape for name, y in self.reference.probe(inputs).items()}
        outputs = []
        for name, y in zip(wanted, self.model.graph.outputs, strict=True):
            shapes = [found[known][name] for known in self.inferred]
            if len(set(map(len, shapes))) > 1:
                raise InputError(
                    f"The rank of {name!r} changes with the inputs' shapes. Build for one shape."
                )
            low, high = (tuple(map(pick, *shapes)) for pick in (min, max))
            outputs.append(TensorInfo.spanning(name, dtype_of(y), low, shapes[1], high))
        return tuple(outputs)


def from_onnx(file: Path | bytes, options: BuildOptions, old_size: Size | None = None) -> OnnxSource:
    """`old_size` is that of the bundle being rebuilt."""
    notes = [note for lacking, reason in _LACKS.items() for note in options.refuse(lacking, reason)]
    content, model = read_file(file) if isinstance(file, Path) else (file, load_model(file))
    _check_constants(model)
    own = own_precision(model)
    precision = resolve_precision(own, options)
    toolchain = resolve_toolchain(options)
    check_ops(model, toolchain)
    inputs, batched, resolved = resolve_inputs(model.graph, options, old_size)
    _check_graph(set_input_shapes(model, {x.name: x.shape for x in inputs}))
    corners = _corners(inputs)
    inferred: list[Inferred] = []
    for index, shapes in enumerate(corners):
        inferred.append(inferred[-1] if index and shapes == corners[index - 1] else Inferred(model, shapes))
    half = to_half(model, inferred[0].dtypes) if precision != own else None
    if precision != own and half is None:
        precision, notes = own, [*notes, _NOTHING_TO_HALVE]
    return OnnxSource(
        content=content,
        model=model,
        half=half,
        inferred=inferred,
        options=options.resolved(**resolved, precision=precision, nms="none", flavor=toolchain.kit.flavor),
        requested=options.given(),
        inputs=inputs,
        batched_inputs=batched,
        notes=tuple(notes),
    )


def _corners(inputs: tuple[TensorInfo, ...]) -> list[dict[str, Shape]]:
    return [{x.name: x.profile[corner] for x in inputs} for corner in range(3)]


def _check_constants(model: ir.Model) -> None:
    """ONNX's checker lets a tensor hold too many values."""
    try:
        for tensor in (tensor for graph in model.graphs() for tensor in constants(graph).values()):
            tensor.numpy()
    except (ValueError, KeyError, TypeError, AttributeError, AssertionError) as error:
        raise not_valid(error) from None


def _check_graph(model: ir.Model) -> None:
    graph = model.graph
    ends = [x.name for x in (*graph.inputs, *graph.outputs)]
    if not graph.inputs or not graph.outputs or len(set(ends)) < len(ends):
        raise InputError(
            "An engine needs an input and an output, and a different name for each. To return a tensor twice, "
            "or an input as it is, pass it through an Identity node."
        )
    for y in graph.outputs:
        dtype_of(y)
        if not (y.producer() or y.is_initializer()):
            raise InputError(f"The ONNX model is not valid: no node makes its output {str(y.name)[:80]!r}.")
    context = onnx.checker.C.CheckerContext()
    context.ir_version = model.ir_version
    context.opset_imports = {
        "" if domain in STANDARD_DOMAINS else domain: version
        for domain, version in model.opset_imports.items()
    }
    try:
        checked = ir.to_proto(graph)
        checked.name = "model"
        checked.ClearField("output")  # their shapes are not known yet
        onnx.checker.check_graph(checked, context)
    except (onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise not_valid(error) from None
    if open_ended := sized_by_data(graph):
        heading = (
            "These nodes give a shape that depends on the inputs' values, and an engine's buffers are sized "
            "from shapes alone. Export the model without them: for a detector, without NMS"
        )
        raise InputError(listed(heading, map(label, open_ended)))
