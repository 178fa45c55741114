"""TensorRT's own ONNX parser."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from trtbuild.builder.compiler import Toolchain
from trtbuild.builder.compiler.network import Network
from trtbuild.builder.compiler.plan import empty_network
from trtbuild.builder.frontends.onnx.nodes import constants, label, names
from trtbuild.core.errors import InputError, listed
from trtbuild.runtime.onnx.files import STANDARD_DOMAINS
from trtbuild.runtime.tensorrt.flavors import reasons

_MOST_FAULTS = 20
_INTEGER_OPS = ("ConvInteger", "DynamicQuantize", "MatMulInteger", "QGemm", "QLinear")
_QUANTISER_SETTINGS = (
    "TensorRT takes Q/DQ nodes with symmetric INT8 activations, weights per channel, and no quantised bias. Build the "
    "FP32 model with precision=int8 and calibration. Or call ONNX Runtime's quantize_static with "
    "quant_format=QuantFormat.QDQ, activation_type=QuantType.QInt8, per_channel=True, "
    'extra_options={"ActivationSymmetric": True, "QuantizeBias": False}.'
)


def check_quantization(model: ir.Model) -> None:
    """The parser's own messages for these name the driver, or a DLA."""
    fixed = {name: tensor for graph in model.graphs() for name, tensor in constants(graph).items()}
    faults: dict[str, ir.Node] = {}
    for node in model.graph.all_nodes():
        if node.op_type.startswith(_INTEGER_OPS):
            faults.setdefault("integer ops", node)
        elif node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            values, zero = (fixed.get("".join(names(node.inputs[n : n + 1]))) for n in (0, 2))
            if values is not None and values.dtype == ir.DataType.INT32:
                faults.setdefault("a quantised bias", node)
            if zero is not None and zero.numpy().any():
                faults.setdefault("a zero point that is not 0", node)
            elif zero is not None and zero.dtype == ir.DataType.UINT8:
                faults.setdefault("unsigned values", node)
    if faults:
        found = ", and ".join(f"{fault} in {label(node)}" for fault, node in faults.items())
        raise InputError(f"This quantised model has {found}. {_QUANTISER_SETTINGS}")


def check_ops(model: ir.Model, toolchain: Toolchain) -> None:
    """Only standard ops pass: the parser would look for any other among the plugins."""
    kit, unsupported = toolchain.kit, {}
    with empty_network(toolchain) as net:
        parser = kit.trt.OnnxParser(net.definition, kit.logger)
        for node in model.graph.all_nodes():
            standard = node.domain in STANDARD_DOMAINS
            if not (standard and onnx.defs.has(node.op_type) and parser.supports_operator(node.op_type)):
                domain = "" if standard else f"{node.domain[:80]}."
                unsupported[node.domain, node.op_type] = domain + label(node)
        del parser  # before the network that it refers to
    if unsupported:
        heading = f"{kit.flavor} {kit.version} cannot build these ONNX ops. Export the model without them"
        raise InputError(listed(heading, sorted(unsupported.values())))


@contextmanager
def parsed_network(model: ir.Model, toolchain: Toolchain, allow_plugins: bool = True) -> Iterator[Network]:
    kit = toolchain.kit
    with empty_network(toolchain) as net:
        parser = net.keep(kit.trt.OnnxParser(net.definition, kit.logger))  # it owns the weights
        if not parser.parse(net.keep(ir.to_proto(model).SerializeToString())):
            faults = [
                f"{fault.node_operator()} (node {fault.node_name() or fault.node()}): {fault.desc()[:400]}"
                for fault in map(parser.get_error, range(min(parser.num_errors, _MOST_FAULTS)))
            ]
            heading = f"The ONNX parser of {kit.flavor} {kit.version} refused the model"
            raise InputError(listed(heading, faults or [reasons(net.errors)]))
        ops = {node.name: node.op_type for node in model.graph.all_nodes()}
        layers = map(net.definition.get_layer, range(net.definition.num_layers))
        net.plugins = {ops.get(x.name, x.name) for x in layers if x.type.name.startswith("PLUGIN")}
        if net.plugins and not allow_plugins:
            used = ", ".join(sorted(net.plugins))
            raise InputError(f"plugins=off: TensorRT's parser builds {used} only as plugins.")
        yield net
