"""A source from a frozen TensorFlow graph. It is imported at fixed shapes, and then resized."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from trtbuild.builder.frontends.checkpoints.containers import FREEZE_IT
from trtbuild.builder.frontends.resolve import resolve_tensors
from trtbuild.builder.frontends.source import Source
from trtbuild.builder.frontends.tensorflow import arithmetic, slicing  # noqa: F401 (they register their ops)
from trtbuild.builder.frontends.tensorflow.graphdef import NodeDef, Port, parse_nodes
from trtbuild.builder.frontends.tensorflow.inputs import describe_input
from trtbuild.builder.frontends.tensorflow.order import in_order, loose_ends, named_ports
from trtbuild.builder.frontends.tensorflow.tracing import CONVERTERS, Tracer
from trtbuild.builder.frontends.tensorflow.windows import dilated_convolution
from trtbuild.builder.graph import Graph, GraphError, Value, prune, rewrite
from trtbuild.builder.graph.types import require
from trtbuild.core.bundle.options import BuildOptions, Needs
from trtbuild.core.errors import InputError, listed
from trtbuild.core.files import expansion_limit, read_bytes

_NOT_FROZEN = ("PartitionedCall", "StatefulPartitionedCall", "VarHandleOp", "Variable", "VariableV2")


def from_frozen_graph(path: Path, options: BuildOptions) -> Source:
    notes = options.refuse(Needs.CHECKPOINT, "a TensorFlow graph describes its own topology. Leave it out.")
    content = read_bytes(path)
    nodes = parse_nodes(content, path.name)
    outputs = named_ports(nodes, options.outputs or (), "outputs") or loose_ends(nodes)
    named = named_ports(nodes, options.inputs or (), "inputs")
    needed = in_order(nodes, outputs, set(named))
    readers: dict[Port, list[NodeDef]] = defaultdict(list)
    for node in needed:
        for port in node.inputs:
            readers[port].append(node)
    inputs = _inputs(named, needed, readers, nodes)
    needed = [node for node in needed if node.op != "Placeholder"]
    _check_supported(needed)
    given = options.shapes or {}
    shapes = dict(zip(named_ports(nodes, list(given), "shapes"), given.values(), strict=True))
    if strangers := shapes.keys() - set(inputs):
        raise InputError(f"shapes names {min(strangers)}, and the inputs are {', '.join(map(str, inputs))}.")

    g, size = Tracer(expansion_limit(len(content))), options.size or options.max_size or options.min_size
    described = {port: describe_input(port, nodes, readers[port], shapes.get(port), size) for port in inputs}
    values = {port: g.input(str(port), dtype, shape) for port, (dtype, shape, _) in described.items()}
    with np.errstate(all="ignore"):  # verification reports what is not finite
        for node in needed:
            for slot, y in enumerate(_convert(g, node, nodes, values)):
                values.setdefault(Port(node.name, slot), y)
    g.outputs = _outputs(outputs, values, g, found=not options.outputs)
    batched = tuple(str(port) for port in inputs if described[port].batched)
    if shapes:  # keyed by the graph's input names
        options = options.model_copy(update={"shapes": {str(port): shape for port, shape in shapes.items()}})
    return resolve_tensors(rewrite(prune(g)), options, batched, notes)


def _inputs(
    named: list[Port], needed: list[NodeDef], readers: Mapping[Port, object], nodes: Mapping[str, NodeDef]
) -> list[Port]:
    reached = {node.name for node in needed if node.op == "Placeholder"}
    placeholders = [Port(name) for name in nodes if name in reached]
    if unused := [port for port in named if port not in readers]:
        raise InputError(f"inputs: the outputs are not computed from {unused[0]}. Leave it out.")
    if named and placeholders:
        raise InputError(f"inputs: the outputs also need {', '.join(map(str, placeholders))}. Name them too.")
    if not named and not placeholders:
        raise InputError("The outputs depend on no Placeholder. Name the tensors to feed in inputs.")
    return named or placeholders


def _outputs(ports: list[Port], values: Mapping[Port, Value], g: Graph, *, found: bool) -> dict[str, Value]:
    for port in ports:
        if port not in values:
            raise InputError(f"outputs: {port.node!r} has no output {port.slot} that trtbuild computes.")
        if str(port) in g.inputs:
            raise InputError(f"outputs: {port} is an input. Leave it out.")
        if 0 in values[port].shape:
            raise InputError(f"The output {port} is empty. Name the others in outputs.")
    if found:  # every result of a last node, but no leftover weights
        names = {port.node for port in ports}
        ports = [port for port, y in values.items() if port.node in names and y.data is None] or ports
    return {str(port): values[port] for port in ports}


def _check_supported(nodes: Sequence[NodeDef]) -> None:
    unknown: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        if node.op not in CONVERTERS:
            unknown[node.op].append(node.name)
    if not unknown:
        return
    problems = [
        f"{op[:80]!r} at {names[0][:200]}" + (f" and {len(names) - 1} more" if names[1:] else "")
        for op, names in sorted(unknown.items())
    ]
    heading = "These ops are not supported. Cut them off with inputs and outputs, or export to ONNX"
    if unknown.keys() & _NOT_FROZEN:
        heading = f"The graph is not frozen. {FREEZE_IT}. These ops are not supported"
    raise InputError(listed(heading, problems))


@functools.cache
def _signature(op: str) -> inspect.Signature:
    return inspect.signature(CONVERTERS[op])


def _convert(
    g: Tracer, node: NodeDef, nodes: Mapping[str, NodeDef], values: Mapping[Port, Value]
) -> list[Value]:
    g.scope = node.name
    try:
        for port in node.inputs:
            require(port in values, f"it reads {port}, an output that trtbuild does not compute")
        operands = [values[port] for port in node.inputs]
        try:
            _signature(node.op).bind(g, node, *operands)
        except TypeError:
            raise GraphError(f"it cannot take {len(operands)} inputs") from None
        result = _fused(g, node, nodes, values) or CONVERTERS[node.op](g, node, *operands)
        return g.guarded([result] if isinstance(result, Value) else result)
    except GraphError as error:
        # A primitive's error starts with the scope and the primitive; the user knows TensorFlow's op.
        reason = str(error).removeprefix(f"{node.name} (")
        reason = reason if reason == str(error) else reason.partition("): ")[2]
        raise GraphError(f"{node.name} ({node.op}): {reason}") from None
    except InputError:
        raise
    except (ArithmeticError, LookupError, ValueError) as error:  # numpy's, on absurd numbers
        raise GraphError(f"{node.name} ({node.op}): its operands are invalid ({error})") from error


def _fused(
    g: Tracer, last: NodeDef, nodes: Mapping[str, NodeDef], values: Mapping[Port, Value]
) -> Value | None:
    """TensorFlow writes a dilated convolution as three nodes."""

    def source(node: NodeDef, *ops: str) -> NodeDef | None:
        port = node.inputs[0]
        return nodes[port.node] if nodes[port.node].op in ops and str(port) not in g.inputs else None

    middle = source(last, "Conv2D", "DepthwiseConv2dNative") if last.op == "BatchToSpaceND" else None
    if middle is None or (first := source(middle, "SpaceToBatchND")) is None:
        return None
    spread, gathered = ([values[port] for port in node.inputs] for node in (first, last))
    return dilated_convolution(g, middle, spread, values[middle.inputs[1]], gathered)
