"""Assemble a network and build its plan."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from trtbuild.builder.compiler.config import Profiles, configure, timing_cache
from trtbuild.builder.compiler.network import Network
from trtbuild.builder.compiler.progress import monitored
from trtbuild.builder.compiler.targets import Toolchain
from trtbuild.builder.graph import Graph
from trtbuild.core.bundle.manifest import TensorInfo
from trtbuild.core.errors import BuildError
from trtbuild.runtime.tensorrt.engine import Engine
from trtbuild.runtime.tensorrt.flavors import reasons


@contextmanager
def empty_network(toolchain: Toolchain) -> Iterator[Network]:
    """A strongly typed network for a parser or a graph to fill. Its weights live as long as the block."""
    with toolchain.gpu.current() if toolchain.gpu else nullcontext(), toolchain.kit.errors() as errors:
        yield Network(toolchain.kit, errors)


@contextmanager
def graph_network(graph: Graph, toolchain: Toolchain) -> Iterator[Network]:
    with empty_network(toolchain) as net:
        for name, x in graph.inputs.items():
            net.tensors[x] = net.definition.add_input(name, net.dtype(x.dtype), x.shape)
        add_graph(net, graph)
        net.taps = {name: net[x].name for name, x in graph.taps.items()}
        net.plugins = {node.kind.plugin for node in graph.nodes if node.kind.plugin}
        yield net


def add_graph(net: Network, graph: Graph) -> None:
    """Its layers and outputs. The network has its inputs already."""
    for node in graph.nodes:
        net.label = node.outputs[0].name
        assert node.kind.lower, f"a pass should have replaced {node.op}"
        made = node.kind.lower(net, node, **node.all_attrs)
        net.tensors.update(zip(node.outputs, made if isinstance(made, list) else [made], strict=True))
    for name, y in graph.outputs.items():
        tensor = net[y]
        if tensor.is_network_input or tensor.is_network_output:  # a tensor has only one name
            tensor = net.add("identity", tensor)
        tensor.name = name
        net.definition.mark_output(tensor)


def compile_graph(graph: Graph, toolchain: Toolchain, reports: bool = True) -> bytes:
    with graph_network(graph, toolchain) as net:
        return compile_network(net, {name: x.profile for name, x in graph.inputs.items()}, toolchain, reports)


def load_graph_plan(graph: Graph, plan: bytes, toolchain: Toolchain) -> Engine:
    assert toolchain.gpu is not None
    inputs, outputs = ([TensorInfo.of(*x) for x in side.items()] for side in (graph.inputs, graph.outputs))
    return Engine(plan, toolchain.kit, toolchain.gpu, inputs, outputs)


def compile_network(net: Network, profiles: Profiles, toolchain: Toolchain, reports: bool = True) -> bytes:
    """Of plans that are built together, only one `reports` its progress."""
    config = configure(net, profiles, toolchain)
    with timing_cache(config, toolchain):
        with monitored(net, config, toolchain.deadline, reports=reports):
            plan = net.builder.build_serialized_network(net.definition, config)
        if plan is None:
            raise BuildError(f"TensorRT could not build the engine: {reasons(net.errors)}")
    return bytes(plan)
