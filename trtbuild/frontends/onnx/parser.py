"""TensorRT's own ONNX parser."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx

from trtbuild.compiler import Toolchain
from trtbuild.compiler.flavors import reasons
from trtbuild.compiler.network import Network
from trtbuild.compiler.plan import empty_network
from trtbuild.errors import InputError, listed
from trtbuild.reference.onnx.files import STANDARD_DOMAINS
from trtbuild.reference.onnx.nodes import all_nodes, label

_MOST_FAULTS = 20


def check_ops(model: onnx.ModelProto, toolchain: Toolchain) -> None:
    """Only standard ops pass: the parser would look for any other among the plugins."""
    kit, unsupported = toolchain.kit, {}
    with empty_network(toolchain) as net:
        parser = kit.trt.OnnxParser(net.definition, kit.logger)
        for node in all_nodes(model.graph):
            standard = node.domain in STANDARD_DOMAINS
            if not (standard and onnx.defs.has(node.op_type) and parser.supports_operator(node.op_type)):
                domain = "" if standard else f"{node.domain[:80]}."
                unsupported[node.domain, node.op_type] = domain + label(node)
        del parser  # before the network that it refers to
    if unsupported:
        heading = f"{kit.flavor} {kit.version} cannot build these ONNX ops. Export the model without them"
        raise InputError(listed(heading, sorted(unsupported.values())))


@contextmanager
def parsed_network(model: onnx.ModelProto, toolchain: Toolchain) -> Iterator[Network]:
    kit = toolchain.kit
    with empty_network(toolchain) as net:
        parser = net.keep(kit.trt.OnnxParser(net.definition, kit.logger))  # it owns the weights
        if not parser.parse(net.keep(model.SerializeToString())):
            faults = [
                f"{fault.node_operator()} (node {fault.node_name() or fault.node()}): {fault.desc()[:400]}"
                for fault in map(parser.get_error, range(min(parser.num_errors, _MOST_FAULTS)))
            ]
            heading = f"The ONNX parser of {kit.flavor} {kit.version} refused the model"
            raise InputError(listed(heading, faults or [reasons(net.errors)]))
        yield net


def plugins_used(model: onnx.ModelProto, toolchain: Toolchain) -> tuple[str, ...]:
    """Parse `model`, and name the ops that became plugins of TensorRT's own."""
    ops = {node.name: node.op_type for node in all_nodes(model.graph)}
    with parsed_network(model, toolchain) as net:
        layers = map(net.definition.get_layer, range(net.definition.num_layers))
        names = [layer.name for layer in layers if layer.type.name.startswith("PLUGIN")]
    return tuple(sorted({ops.get(name, name) for name in names}))
