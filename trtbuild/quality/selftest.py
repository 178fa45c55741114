"""The smallest real build and run, for `trtbuild doctor`."""

from contextlib import closing

import numpy as np

from trtbuild.bundle.options import BuildOptions
from trtbuild.compiler import Toolchain, compile_graph, resolve_toolchain
from trtbuild.graph import Graph
from trtbuild.ops import OPS
from trtbuild.reference.executor import ReferenceExecutor
from trtbuild.runtime.engine import EngineExecutor


def build_and_run() -> tuple[Toolchain, int, float | None]:
    """The toolchain, the plan's size, and the engine's largest error if a GPU could run it."""
    random = np.random.default_rng(0)
    g = Graph(OPS)
    x = g.input("x", "float32", (1, 8, 16, 16))
    g.outputs["y"] = g.op("silu", g.op("conv", x, g.constant(random.normal(0, 0.1, (8, 8, 3, 3)), "float32")))
    toolchain = resolve_toolchain(BuildOptions())
    plan = compile_graph(g, toolchain)
    if toolchain.gpu is None:
        return toolchain, len(plan), None
    inputs = {"x": random.random(x.shape, np.float32)}
    with closing(EngineExecutor.for_graph(g, plan, toolchain)) as engine:
        error = np.abs(engine.infer(inputs)["y"] - ReferenceExecutor(g).infer(inputs)["y"]).max()
    return toolchain, len(plan), float(error)
