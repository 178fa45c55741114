"""Verify a build of an ONNX model against ONNX Runtime's run of the file."""

import math

from onnx import TensorProto

from trtbuild.bundle.files import Bundle
from trtbuild.compiler import Toolchain
from trtbuild.frontends.onnx.precision import with_rounding
from trtbuild.frontends.onnx.source import OnnxSource
from trtbuild.quality.verification.compare import Run
from trtbuild.quality.verification.run import Subject, verify
from trtbuild.quality.verification.tensors import TensorExaminer
from trtbuild.reference.network.record import NetworkRecord
from trtbuild.reference.onnx.nodes import downstream, from_input_values
from trtbuild.reference.onnx.session import OnnxExecutor
from trtbuild.vision.samples import Samples

_CHOICES = (
    "ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual",
    "QuantizeLinear", "Round", "Sign", "TopK",
)  # fmt: skip


def verify_onnx(
    bundle: Bundle,
    source: OnnxSource,
    toolchain: Toolchain,
    network: NetworkRecord | None,
    samples: Samples | None,
) -> Bundle:
    def converted() -> Run:
        return OnnxExecutor(with_rounding(source.rewritten, source.model), optimize=False).infer

    stand_in = None if source.rewritten is source.model else converted
    examiner = TensorExaminer(
        bundle.manifest, source.reference.infer, samples, stand_in, jumping=_after_a_choice(source)
    )
    shapes = source.inferred[tuple(x.max_shape for x in source.inputs)].shapes
    made = [shapes[name] for node in source.model.graph.node for name in node.output if name in shapes]
    sizes = list(map(math.prod, [*made, *(x.max_shape for x in (*source.inputs, *source.outputs))]))
    return verify(bundle, Subject(toolchain, network, {}, sizes, stand_in), examiner, "ONNX Runtime")


def _after_a_choice(source: OnnxSource) -> set[str]:
    """The tensors that jump when a floating-point value moves a little."""
    graph, codes = source.model.graph, next(iter(source.inferred.values())).codes
    floats = {
        name
        for name in from_input_values(graph)
        if codes.get(name) in (TensorProto.FLOAT, TensorProto.FLOAT16)
    }
    choices = [node for node in graph.node if node.op_type in _CHOICES and not floats.isdisjoint(node.input)]
    # TopK's values move smoothly. Only its indices jump.
    return downstream(graph, (node.output[-1] for node in choices))
