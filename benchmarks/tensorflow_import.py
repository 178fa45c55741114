"""CPU time for frozen graphs of 1,000 and 10,000 nodes. Ten times the nodes should take ten times as long."""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.graph_pb2 import GraphDef

from benchmarks.common import Ratio
from trtbuild.builder.compiler import graph_network, resolve_toolchain
from trtbuild.builder.frontends.read import read_model
from trtbuild.builder.graph.storage import dump_graph
from trtbuild.builder.ops import load_graph
from trtbuild.builder.passes.pipeline import for_tensorrt
from trtbuild.core.bundle.options import BuildOptions

OPTIONS = BuildOptions(precision="fp16", flavor="rtx")
ROUNDS = 3


def residual_chain(count: int) -> bytes:
    """Blocks of convolution, bias, scale, activation and a residual join: eight nodes with their weights."""
    graph, random = GraphDef(), np.random.default_rng(0)

    def add(op: str, *inputs: str) -> str:
        return str(graph.node.add(name=f"{op}_{len(graph.node)}", op=op, input=inputs).name)

    def weights(*shape: int) -> str:
        name, tensor = add("Const"), graph.node[-1].attr["value"].tensor
        tensor.dtype, tensor.tensor_content = 1, random.normal(0, 0.3, shape).astype("<f4").tobytes()
        for size in shape:
            tensor.tensor_shape.dim.add(size=size)
        return name

    x = add("Placeholder")
    for size in (1, 8, 8, 4):
        graph.node[-1].attr["shape"].shape.dim.add(size=size)
    while len(graph.node) < count:
        y = add("Conv2D", x, weights(3, 3, 4, 4))
        graph.node[-1].attr["strides"].list.i.extend([1, 1, 1, 1])
        graph.node[-1].attr["padding"].s = b"SAME"
        x = add("AddV2", x, add("Tanh", add("Mul", add("BiasAdd", y, weights(4)), weights(4))))
    return bytes(graph.SerializeToString())


def _least_cpu_seconds(run: Callable[[], object]) -> float:
    def once() -> float:
        start = time.process_time()
        run()
        return time.process_time() - start

    return min(once() for _ in range(ROUNDS))


def _steps(path: Path) -> dict[str, float]:
    source = read_model(path, OPTIONS)
    graph = source.graph
    assert graph
    lowered = for_tensorrt(graph, source.options)
    toolchain = resolve_toolchain(BuildOptions(flavor="rtx", target="portable"))

    def define() -> None:
        with graph_network(lowered, toolchain):
            pass

    return {
        "import": _least_cpu_seconds(lambda: read_model(path, OPTIONS)),
        "passes": _least_cpu_seconds(lambda: for_tensorrt(graph, source.options)),
        "store and load": _least_cpu_seconds(lambda: load_graph(dump_graph(graph))),
        "define the network": _least_cpu_seconds(define),
    }


def measure() -> Iterator[Ratio]:
    with tempfile.TemporaryDirectory() as folder:
        times = []
        for count in (1_000, 10_000):
            (path := Path(folder) / "chain.pb").write_bytes(residual_chain(count))
            times.append(_steps(path))
    for step, small in times[0].items():
        goal = 15 if step == "import" else None
        yield Ratio(f"{step}, 10,000 nodes and 1,000", "CPU s", times[1][step], small, at_most=goal)
