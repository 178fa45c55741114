"""The source that an ONNX model is: TensorRT's own parser builds it, and ONNX Runtime is its reference."""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtbuild.builder.compiler import Toolchain, resolve_toolchain
from trtbuild.builder.compiler.network import Network
from trtbuild.builder.frontends.onnx.attention import move_nan_guards
from trtbuild.builder.frontends.onnx.grid_sample import gather_samples
from trtbuild.builder.frontends.onnx.layer_norm import fuse_layer_norms
from trtbuild.builder.frontends.onnx.nodes import (
    after_a_choice,
    constants,
    label,
    maker,
    names,
    sized_by_data,
)
from trtbuild.builder.frontends.onnx.parser import check_ops, check_quantization, parsed_network
from trtbuild.builder.frontends.onnx.precision import (
    CONVOLUTIONS,
    own_precision,
    products,
    resolve_precision,
    to_half,
    with_rounding,
)
from trtbuild.builder.frontends.onnx.profile import dtype_of, resolve_inputs
from trtbuild.builder.frontends.onnx.qdq import Quantizer
from trtbuild.builder.frontends.onnx.rows import rows_are_independent
from trtbuild.builder.frontends.onnx.sensitive import sensitive_layers
from trtbuild.builder.frontends.onnx.tf32 import attention_scores, early_convolutions, split_products
from trtbuild.builder.frontends.onnx.tipping import TippedModel
from trtbuild.builder.frontends.source import Signature, Source
from trtbuild.builder.graph import Shape
from trtbuild.builder.passes.sizes import Size
from trtbuild.builder.quantize.request import resolve_budget
from trtbuild.core.bundle.manifest import ONNX_SOURCE, Manifest, TensorInfo
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.errors import InputError, listed
from trtbuild.runtime.onnx.files import STANDARD_DOMAINS, not_valid
from trtbuild.runtime.onnx.session import OnnxExecutor
from trtbuild.runtime.onnx.shapes import Inferred, set_input_shapes

if TYPE_CHECKING:
    from trtbuild.builder.samples import Samples, TensorLoader
    from trtbuild.builder.verification.run import EngineUnderTest
    from trtbuild.runtime.selfcheck.compare import Jumps, Run

_NOTHING_TO_HALVE = "The model has no convolution or matrix product to move to FP16, so the engine is FP32."
_FP32_CONVOLUTIONS = (
    "DETR's convolutions stay in FP32, and so do its attention's scores, because FP16 there moves its boxes."
)
_SPLIT = (
    "TensorRT-RTX runs FP32 products as TF32, which moves DETR's boxes. So the {} that matter most are each "
    "built as three, which together keep FP32's digits."
)
_SENSITIVE = (
    "In FP16 the model's error was near or over its limit, so {} of its {} products stay in FP32: {}."
)
_OWN_SCALES = (
    "The model has QuantizeLinear and DequantizeLinear nodes, so it keeps their scales and is not calibrated."
)
_VALUE_RANGE = {"channels", "divide_by", "mean", "deviation"}
_MOST_NAMED = 12
_log = logging.getLogger("trtbuild.build")
_GRID_SAMPLE = (
    "A GridSample is built as it is, because it is cubic, reflects, has three axes or is in a subgraph. TensorRT's "
    "layer can be wrong (its issue 4813), so verify the build on a GPU."
)


@dataclass(frozen=True, kw_only=True)
class OnnxSource(Source):
    content: bytes
    """The file, as the bundle stores it."""
    model: ir.Model
    half: ir.Model | None = None
    """If it was converted to FP16."""
    fp32_convolutions: bool
    """The conversion leaves them out."""
    sensitive: tuple[str, ...] = ()
    """The results of the other products that it leaves out, because verification failed."""
    given: ir.Model
    """What TensorRT is given: `half` or `model`, after the rewrites that keep it accurate."""
    inferred: list[Inferred]
    """For the smallest, the opt and the largest inputs."""
    quantizer: Quantizer | None = None
    """If the model has no Q/DQ nodes of its own, and is to be 8-bit."""

    @cached_property
    def reference(self) -> OnnxExecutor:
        return OnnxExecutor(self._simulated)

    @cached_property
    def _simulated(self) -> ir.Model:
        """`model`, rounding where the engine does."""
        found = self.quantization
        return self.quantizer.quantized(found.scales) if self.quantizer and found else self.model

    @cached_property
    def _unquantised(self) -> "Run | None":
        return OnnxExecutor(self.model).infer if self.quantization else None

    @property
    def node_count(self) -> int:
        return len(list(self.model.graph.all_nodes()))

    def largest_tensors(self) -> Iterator[tuple[Shape, DTypeLike]]:
        """Each activation whose shape is known. The outputs come last, as finding them may run the model."""
        for found in self.inferred:
            for name in (*names(self.model.graph.inputs), *self._made()):
                if name in found.shapes and name in found.dtypes:
                    yield found.shapes[name], found.dtypes[name].numpy()
        yield from ((y.max_shape, y.dtype) for y in self.outputs)

    def settled(self, toolchain: Toolchain, old: Manifest | None, has_calibration: bool) -> Self:
        if self.options.is_quantized and not self.quantizer:
            if self.options.min_agreement is not None:
                raise InputError(f"min_agreement: {_OWN_SCALES} Leave it out.")
            return replace(self, notes=(*self.notes, *[_OWN_SCALES] * has_calibration))
        minimum, found = resolve_budget(self.options, old, has_calibration)
        if found and old and old.letterbox and self.letterbox:
            before, now = (x.model_dump(include=_VALUE_RANGE) for x in (old.letterbox, self.letterbox))
            if before != now:
                raise InputError(
                    "The bundle's scales are for its own channels, divide_by, mean and std. To change those, "
                    "give calibration images."
                )
        source = replace(self, options=self.options.resolved(min_agreement=minimum), quantization=found)
        return source.rewritten(toolchain)[0] if found else source

    def calibrated(self, samples: "Samples") -> Self:
        from trtbuild.builder.frontends.onnx.calibration import calibrate_onnx  # imports torch

        found = calibrate_onnx(self, self._calibration_inputs(samples), self._in_fp32)
        return replace(self, quantization=found).rewritten(resolve_toolchain(self.options))[0]

    def _calibration_inputs(self, samples: "Samples") -> "Sequence[TensorLoader]":
        return samples.tensor_loaders

    def with_head(self, model: ir.Model) -> ir.Model:
        """A form of this model, ending where the plan that `predict` runs does."""
        return model

    def check(self, toolchain: Toolchain) -> None:
        with self.define(toolchain):
            pass

    def signature(self) -> Signature:
        most = self.options.max_batch
        return Signature(self.inputs, self.outputs, rows_are_independent(self.model, self.inputs, most))

    def define(self, toolchain: Toolchain, *, head: bool = False) -> AbstractContextManager[Network]:
        return parsed_network(self.given, toolchain, self.options.plugins != "off")

    def under_test(self, manifest: Manifest, samples: "Samples | None") -> "EngineUnderTest":
        from trtbuild.builder.verification.run import EngineUnderTest
        from trtbuild.builder.verification.tensors import TensorVerifier

        largest, rounded = self.inferred[-1], self._rounded if self.half else None
        verifier = TensorVerifier(
            manifest,
            self.reference.infer,
            samples,
            rounded,
            slack=self._own_rounding,
            jumps=self._jumps,
            unquantised=self._unquantised,
        )
        shapes = [largest.shapes[name] for name in self._made() if name in largest.shapes]
        shapes += [x.max_shape for x in (*self.inputs, *self.outputs)]
        return EngineUnderTest(
            "ONNX Runtime",
            verifier,
            list(map(math.prod, shapes)),
            rounded,
            fp32_convolutions=self.half is not None and bool(self.fp32_convolutions or self.sensitive),
        )

    def rewritten(self, toolchain: Toolchain) -> tuple[Self, int]:
        """With `half` and `given` made. Also how many products were split for TF32."""
        model, least, own = self.model, self.inferred[0], own_precision(self.model)
        floats = self.quantizer.model if self.quantizer else model
        converts = own == "fp32" != self.options.precision
        half = to_half(floats, least.dtypes, self._in_fp32) if converts else None
        if self.quantizer and self.quantization:
            given = self.quantizer.quantized(self.quantization.scales, half)
        else:
            given = (half or model).clone()
        changed, split = fuse_layer_norms(given, least.dtypes) + move_nan_guards(given), 0
        if toolchain.may_run_tf32:
            early = (
                early_convolutions(model.graph, self.inferred[1].shapes) if self.fp32_convolutions else set()
            )
            split = split_products(given, early.union(self.sensitive, self._attention_scores), least.dtypes)
        if changed + split + gather_samples(given, least.dtypes, least.shapes):
            RemoveUnusedNodesPass()(given)
        options = self.options if half or self.quantizer else self.options.resolved(precision=own)
        return replace(self, half=half, given=given, options=options), split

    def with_fp32_layers(
        self, manifest: Manifest, under_test: "EngineUnderTest", toolchain: Toolchain
    ) -> Self | None:
        from trtbuild.runtime.selfcheck.probes import compare_probes

        if not self.half or self.quantization:
            return None
        _log.info("Looking for the layers that need FP32")
        nodes, kept = products(self.model.graph), self._in_fp32
        probes = list(itertools.islice(under_test.verifier.probes("fp16", 1), 1))

        def error(halved: Sequence[str]) -> float:
            if not (half := to_half(self.model, self.inferred[0].dtypes, nodes.keys() - set(halved))):
                return 0
            run = OnnxExecutor(with_rounding(half, self.model), optimize=False).infer
            checks = under_test.verifier.compare(run, "fp16", [1]).checks
            checks += compare_probes(probes, run, manifest, "fp16", ())
            return max((x.measured / x.limit for x in checks if x.what != "detections"), default=0)

        if not (found := sensitive_layers([name for name in nodes if name not in kept], error)):
            return None
        sensitive = tuple(name for name in nodes if name in (*self.sensitive, *found))
        shown = [(nodes[name].name or name)[:120] for name in sensitive[:_MOST_NAMED]]
        note = _SENSITIVE.format(
            len(sensitive), len(nodes), ", ".join(shown + ["..."] * (len(sensitive) > len(shown)))
        )
        _log.warning("%s", note)
        notes = (*(each for each in self.notes if not each.startswith(_SENSITIVE.partition("{")[0])), note)
        return replace(self, sensitive=sensitive, notes=notes).rewritten(toolchain)[0]

    @property
    def _attention_scores(self) -> set[str]:
        return attention_scores(self.model.graph) if self.fp32_convolutions else set()

    @property
    def _in_fp32(self) -> set[str]:
        kinds = CONVOLUTIONS if self.fp32_convolutions else ()
        convolutions = {name for name, node in products(self.model.graph).items() if node.op_type in kinds}
        return convolutions.union(self.sensitive, self._attention_scores)

    @cached_property
    def _jumps(self) -> "Jumps":
        from trtbuild.runtime.selfcheck.compare import Jumps

        graph, dtypes = self.model.graph, self.inferred[-1].dtypes
        tensors, unbounded = (after_a_choice(graph, dtypes, quantising=each) for each in (True, False))
        if self.options.precision not in ("int8", "fp8"):
            return Jumps(tensors, tensors)
        tipped = TippedModel(self._simulated, dtypes).answers
        if not self.quantization:
            return Jumps(tensors, unbounded, tipped)
        # Its limits follow its own rounding noise, so quantising excuses nothing.
        return Jumps(unbounded, unbounded, tipped, self._ending_in("Sigmoid", "Softmax") - unbounded)

    def _ending_in(self, *ops: str) -> set[str]:
        moves = ("Flatten", "Reshape", "Squeeze", "Transpose")
        last = {str(y.name): maker(y, through=moves) for y in self.model.graph.outputs}
        return {name for name, node in last.items() if node and node.op_type in ops}

    def _own_rounding(self, _: object, expected: Mapping[str, Any], __: float) -> dict[str, Any]:
        """ONNX Runtime's sigmoid is no finer near 0 than FP32 is near 1."""
        return {name: np.full(expected[name].shape, 2.0**-23) for name in self._ending_in("Sigmoid")}

    def stored(self) -> tuple[str, bytes]:
        return ONNX_SOURCE, self.content

    def smallest_outputs(self) -> dict[str, Shape]:
        """Their shapes for the smallest inputs, which cost the least if the model must run to find them."""
        return self._output_shapes(self.inferred[0], _corners(self.inputs)[0])

    def _output_shapes(self, known: Inferred, inputs: dict[str, Shape]) -> dict[str, Shape]:
        if all(name in known.shapes for name in names(self.model.graph.outputs)):
            return {name: known.shapes[name] for name in names(self.model.graph.outputs)}
        return {name: y.shape for name, y in self.reference.probe(inputs).items()}

    def _rounded(self) -> "Run":
        return OnnxExecutor(with_rounding(self.given, self.model), optimize=False).infer

    def _made(self) -> list[str]:
        return names(y for node in self.model.graph for y in node.outputs)

    @cached_property
    def outputs(self) -> tuple[TensorInfo, ...]:
        corners = dict(zip(self.inferred, _corners(self.inputs), strict=True))
        found = {known: self._output_shapes(known, inputs) for known, inputs in corners.items()}
        outputs = []
        for name, y in zip(names(self.model.graph.outputs), self.model.graph.outputs, strict=True):
            shapes = [found[known][name] for known in self.inferred]
            if len(set(map(len, shapes))) > 1:
                raise InputError(
                    f"The rank of {name!r} changes with the inputs' shapes. Build for one shape."
                )
            low, high = (tuple(map(pick, *shapes)) for pick in (min, max))
            outputs.append(TensorInfo.spanning(name, dtype_of(y), low, shapes[1], high))
        return tuple(outputs)


def of_tensors(
    content: bytes,
    model: ir.Model,
    options: BuildOptions,
    usual_size: Size | None,
    notes: list[str],
    fp32_convolutions: bool = False,
) -> OnnxSource:
    _check_constants(model)
    precision = resolve_precision(own := own_precision(model), options)
    toolchain = resolve_toolchain(options)
    check_quantization(model)
    check_ops(model, toolchain)
    inputs, batched, resolved = resolve_inputs(model.graph, options, usual_size)
    _check_graph(set_input_shapes(model, {x.name: x.shape for x in inputs}))
    corners = _corners(inputs)
    inferred: list[Inferred] = []
    for index, shapes in enumerate(corners):
        inferred.append(inferred[-1] if index and shapes == corners[index - 1] else Inferred(model, shapes))
    source = OnnxSource(
        task="tensors",
        content=content,
        model=model,
        given=model,
        fp32_convolutions=fp32_convolutions,
        inferred=inferred,
        quantizer=Quantizer(model, precision) if options.is_quantized and precision != own else None,
        options=options.resolved(**resolved, precision=precision, nms="none", flavor=toolchain.kit.flavor),
        requested=options.given(),
        inputs=inputs,
        batched_inputs=batched,
    )
    source, split = source.rewritten(toolchain)
    if source.options.precision != precision:
        notes = [*notes, _NOTHING_TO_HALVE]
    notes = notes + [_FP32_CONVOLUTIONS] * bool(fp32_convolutions and source.half)
    notes += [_SPLIT.format(split)] * bool(split)
    if any(node.op_type == "GridSample" for node in source.given.graph.all_nodes()):
        notes.append(_GRID_SAMPLE)
    return replace(source, notes=tuple(notes))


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
