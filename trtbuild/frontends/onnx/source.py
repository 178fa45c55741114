"""From an ONNX file, or a bundle of one, to a model that TensorRT's parser accepts."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import DTypeLike

from trtbuild.bundle.files import Bundle, read_source
from trtbuild.bundle.manifest import Manifest, TensorInfo
from trtbuild.bundle.options import BuildOptions
from trtbuild.compiler import Toolchain, resolve_toolchain
from trtbuild.errors import InputError, listed
from trtbuild.frontends.onnx import is_onnx_file
from trtbuild.frontends.onnx.options import refuse_inapplicable
from trtbuild.frontends.onnx.parser import check_ops, plugins_used
from trtbuild.frontends.onnx.precision import own_precision, resolve_precision, to_half
from trtbuild.frontends.onnx.profile import dtype_of, resolve_inputs
from trtbuild.frontends.rebuild import inherit
from trtbuild.graph import Shape
from trtbuild.reference.onnx.files import STANDARD_DOMAINS, brief, load_model, self_contained
from trtbuild.reference.onnx.nodes import all_nodes, constants, label, sized_by_data
from trtbuild.reference.onnx.session import OnnxExecutor
from trtbuild.reference.onnx.shapes import Inferred, infer, with_input_shapes

_NOTHING_TO_HALVE = "The model has no convolution or matrix product to move to FP16, so the engine is FP32."
Shapes = tuple[Shape, ...]


@dataclass(frozen=True)
class OnnxSource:
    content: bytes
    """The file, as the bundle stores it."""
    model: onnx.ModelProto
    rewritten: onnx.ModelProto
    """What TensorRT is given. It is `model` itself unless that was converted to FP16."""
    options: BuildOptions
    requested: dict[str, Any]
    inputs: tuple[TensorInfo, ...]
    batched_inputs: tuple[str, ...]
    inferred: dict[Shapes, Inferred]
    """For the smallest, the tuned-for and the largest inputs."""
    plugins: tuple[str, ...]
    notes: tuple[str, ...]

    @functools.cached_property
    def reference(self) -> OnnxExecutor:
        return OnnxExecutor(self.model)

    @functools.cached_property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """This may run the model, so check any limit on its inputs first."""
        found = {corner: self._output_shapes(corner) for corner in self.inferred}
        outputs = []
        for index, y in enumerate(self.model.graph.output):
            shapes = [found[corner][index] for corner in _corners(self.inputs)]
            if len(set(map(len, shapes))) > 1:
                raise InputError(
                    f"The rank of {y.name!r} changes with the inputs' shapes. Build for one shape."
                )
            low, high = (tuple(map(pick, *shapes)) for pick in (min, max))
            outputs.append(TensorInfo.spanning(y.name, dtype_of(y), low, shapes[1], high))
        return tuple(outputs)

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        return all_nodes(self.model.graph)

    def largest_tensors(self) -> Iterator[tuple[Shape, DTypeLike]]:
        """Each activation whose shape is known. The outputs come last, as finding them may run the model."""
        graph = self.model.graph
        for codes, shapes in self.inferred.values():
            for name in (*(x.name for x in graph.input), *(y for node in graph.node for y in node.output)):
                if name in shapes and codes[name]:
                    yield shapes[name], onnx.helper.tensor_dtype_to_np_dtype(codes[name])
        yield from ((y.max_shape, y.dtype) for y in self.outputs)

    def _output_shapes(self, corner: Shapes) -> list[Shape]:
        names, known = [y.name for y in self.model.graph.output], self.inferred[corner].shapes
        if all(name in known for name in names):
            return [known[name] for name in names]
        return [y.shape for y in self.reference.probe(_by_name(self.inputs, corner)).values()]


def read_onnx(given: Any, options: BuildOptions, weights: Any = None) -> tuple[OnnxSource, Toolchain]:
    refuse_inapplicable(options, weights)
    old, content = _stored(given)
    if old:
        options = inherit(old, options)
        refuse_inapplicable(options, None)
    model = load_model(content)
    own = own_precision(model)
    precision = resolve_precision(own, options)
    toolchain = resolve_toolchain(options.model_copy(update={"precision": precision}))
    check_ops(model, toolchain)
    inputs, batched, resolved = resolve_inputs(model.graph, options, old.options.size if old else None)
    model = with_input_shapes(model, {x.name: x.shape for x in inputs})
    _check_graph(model)
    inferred = {corner: infer(model, _by_name(inputs, corner)) for corner in dict.fromkeys(_corners(inputs))}

    rewritten, notes = model, []
    if precision != own:
        rewritten = onnx.ModelProto()
        rewritten.CopyFrom(model)
        if not to_half(rewritten, next(iter(inferred.values())).codes):
            rewritten, precision, notes = model, own, [_NOTHING_TO_HALVE]
    plugins = plugins_used(rewritten, toolchain)
    if plugins and options.plugins == "off":
        raise InputError(f"plugins=off: TensorRT's parser builds {', '.join(plugins)} only as plugins.")
    resolved |= {"precision": precision, "nms": "none", "flavor": toolchain.kit.flavor}
    source = OnnxSource(
        content=content,
        model=model,
        rewritten=rewritten,
        options=options.model_copy(update=resolved),
        requested=options.given(),
        inputs=inputs,
        batched_inputs=batched,
        inferred=inferred,
        plugins=plugins,
        notes=tuple(notes),
    )
    return source, toolchain


def _stored(given: Any) -> tuple[Manifest | None, bytes]:
    if isinstance(given, Bundle):
        return given.manifest, given.source
    path = Path(given)
    return (None, self_contained(path)) if is_onnx_file(path) else read_source(path)


def _corners(inputs: tuple[TensorInfo, ...]) -> list[Shapes]:
    return list(zip(*(x.profile for x in inputs), strict=True))


def _by_name(inputs: tuple[TensorInfo, ...], corner: Shapes) -> dict[str, Shape]:
    return {x.name: shape for x, shape in zip(inputs, corner, strict=True)}


def _check_graph(model: onnx.ModelProto) -> None:
    graph = model.graph
    names = [x.name for x in (*graph.input, *graph.output)]
    if not graph.input or not graph.output or len(set(names)) < len(names):
        raise InputError(
            "An engine needs an input and an output, and a different name for each. To return a tensor twice, "
            "or an input as it is, pass it through an Identity node."
        )
    made = {*(name for node in graph.node for name in node.output), *(x.name for x in graph.initializer)}
    for y in graph.output:
        dtype_of(y)
        if y.name not in made:
            raise InputError(f"The ONNX model is not valid: no node makes its output {y.name[:80]!r}.")
    context = onnx.checker.C.CheckerContext()
    context.ir_version = model.ir_version
    context.opset_imports = {
        "" if entry.domain in STANDARD_DOMAINS else entry.domain: entry.version
        for entry in model.opset_import
    }
    checked = onnx.GraphProto(name="model", node=graph.node, input=graph.input, initializer=graph.initializer)
    try:  # without the outputs, whose shapes are not known yet
        onnx.checker.check_graph(checked, context)
        for tensor in constants(graph).values():  # the checker lets a tensor hold too many values
            onnx.numpy_helper.to_array(tensor)
    except (onnx.checker.ValidationError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"The ONNX model is not valid: {brief(error)}") from None
    if open_ended := sized_by_data(graph):
        heading = (
            "These nodes give a shape that depends on the inputs' values, and an engine's buffers are sized "
            "from shapes alone. Export the model without them: for a detector, without NMS"
        )
        raise InputError(listed(heading, map(label, open_ended)))
