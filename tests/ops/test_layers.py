"""Each primitive: the reference executor against TensorRT, at both ends of a dynamic profile."""

import numpy as np
import pytest

from tests.support.networks import assert_outputs_close, run_engine, run_reference
from trtbuild.builder.compiler import compile_graph, resolve_toolchain
from trtbuild.builder.graph import Graph
from trtbuild.builder.graph.core import Profile
from trtbuild.builder.ops import OPS
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.errors import BuildError

PROFILE = Profile((1, 4, 6, 7), (2, 4, 8, 9), (3, 4, 11, 12))


def weights(g, *shape):
    return g.constant(np.random.default_rng(1).normal(0, 0.3, shape), "float32")


CASES = {
    "conv": lambda g, x: g.op("conv", x, weights(g, 6, 4, 3, 3), weights(g, 6), pads=(1, 1, 1, 1)),
    "uneven conv": lambda g, x: g.op(
        "conv", x, weights(g, 6, 2, 2, 3), strides=(2, 1), pads=(0, 2, 1, 0), dilations=(1, 2), groups=2
    ),
    "max_pool": lambda g, x: g.op("max_pool", x, kernel=(5, 5), pads=(2, 2, 2, 2)),
    "uneven max_pool": lambda g, x: g.op("max_pool", x, kernel=(2, 3), strides=(2, 3), pads=(0, 2, 1, 0)),
    "same conv": lambda g, x: g.op("conv", x, weights(g, 6, 4, 3, 2), strides=(2, 3), pads="same"),
    "deconv": lambda g, x: g.op(
        "deconv", x, weights(g, 4, 3, 3, 2), strides=(2, 3), pads=(1, 0, 0, 1), groups=2
    ),
    "same avg_pool": lambda g, x: g.op("avg_pool", x, kernel=(3, 4), strides=(2, 1), pads="same"),
    "uneven avg_pool": lambda g, x: g.op("avg_pool", x, kernel=(3, 2), pads=(2, 0, 1, 1)),
    "crop": lambda g, x: g.op("crop", x, before=(0, 1, 2, 0), after=(0, 0, 1, 3), steps=(1, 2, 3, 1)),
    "repeat": lambda g, x: g.slice(g.op("unsqueeze", x, axis=1), axis=1, start=0, size=3, step=0),
    "cumsum": lambda g, x: g.op("cumsum", x, axis=2),
    "shape": lambda g, x: g.op("shape", x),
    "upsample": lambda g, x: g.op("upsample", x, factors=(2, 3)),
    "activations": lambda g, x: g.concat([g.op(name, x) for name in ("silu", "relu", "relu6", "sigmoid")]),
    "other activations": lambda g, x: g.concat(
        [
            g.op(name, g.mul(x, 3))
            for name in ("elu", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "mish")
        ]
    ),
    "activations with settings": lambda g, x: g.concat(
        [g.op("elu", x, alpha=0.5), g.op("gelu", x, approximate="tanh"), g.op("leaky_relu", x, slope=0.2)]
    ),
    "layer_norm": lambda g, x: g.op(
        "layer_norm",
        g.transpose(x, 0, 2, 3, 1),
        weights(g, 4),
        g.constant([1, 2, 3, 4], "float32"),
        epsilon=0.1,
    ),
    "l2_normalize": lambda g, x: g.op("l2_normalize", g.op("relu", x), axis=1),
    "sample": lambda g, x: g.op("sample", x, g.add(g.mul(g.reshape(x, 0, 2, -1, 2), 0.4), 0.5)),
    "math": lambda g, x: g.concat([g.op(name, x) for name in ("abs", "cos", "exp", "sin", "tanh")]),
    "roots": lambda g, x: g.concat([g.op(name, g.op("exp", x)) for name in ("log", "sqrt")]),
    "mean": lambda g, x: g.op("reduce_mean", x, axis=2),
    "reshape_like": lambda g, x: g.op("reshape_like", g.transpose(x, 0, 3, 2, 1), x),
    "arithmetic": lambda g, x: g.concat(
        [g.op(name, x, weights(g, 4, 1, 1)) for name in ("add", "sub", "mul", "div", "minimum", "maximum")]
    ),
    "integer division": lambda g, x: g.binary("div", g.cast(g.mul(x, 100), "int32"), 7),
    "where": lambda g, x: g.where(
        g.op("logical_and", g.binary("greater", x, 0), g.binary("greater", 1, x)), x, -1
    ),
    "reshape": lambda g, x: g.reshape(g.transpose(x, 0, 2, 3, 1), 0, -1, 2),
    "slice": lambda g, x: g.slice(x, axis=1, start=3, size=2, step=-2),
    "pad": lambda g, x: g.op("pad", x, before=(0, 1, 0, 2), after=(0, 0, 3, 1), value=-5),
    "gather": lambda g, x: g.op("gather", x, g.constant([[3, 0], [1, 1]], "int32"), axis=1),
    "top_k": lambda g, x: g.take(flat := g.reshape(x, 0, -1), g.node("top_k", [flat], k=9, axis=1)[1]),
    "reduce": lambda g, x: g.op("reduce_sum", g.op("reduce_max", x, axis=2), axis=1, keep=True),
    "softmax": lambda g, x: g.op("softmax", x, axis=1),
    "matmul": lambda g, x: g.op("matmul", g.transpose(x, 0, 2, 3, 1), weights(g, 4, 5)),
    "positions": lambda g, x: g.add(x, g.op("positions", x, axis=3)),
    "rounding": lambda g, x: g.concat([g.op(name, x) for name in ("ceil", "erf", "floor")]),
    "pow": lambda g, x: g.binary("pow", g.op("abs", x), 1.5),
    "biased deconv": lambda g, x: g.op("deconv", x, weights(g, 4, 3, 2, 2), weights(g, 3), strides=(2, 2)),
    "resize to a size": lambda g, x: g.op("resize", x, mode="linear", coordinates="half_pixel", size=(5, 13)),
    "resize like": lambda g, x: g.op(
        "resize", x, g.transpose(x, 0, 1, 3, 2), mode="linear", coordinates="align_corners", factors=(1, 2)
    ),
    "reshape_from": lambda g, x: g.op("reshape_from", x, x, shape=(2, -1, 1), factors=[(0, 0, 3), (2, 0, 2)]),
    "input as output": lambda g, x: x,
}


@pytest.mark.parametrize("name", CASES)
def test_network_matches_reference(name, run_network):
    g = Graph(OPS)
    y = g.outputs["y"] = CASES[name](g, g.input("x", "float32", PROFILE))
    inputs = [{"x": np.random.default_rng(0).normal(size=shape).astype(np.float32)} for shape in PROFILE]
    uses_tf32 = run_network is run_engine and ("conv" in name or name == "matmul")
    for actual, expected, shape in zip(
        run_network(g, *inputs), run_reference(g, *inputs), y.profile, strict=True
    ):
        assert expected["y"].shape == shape
        assert_outputs_close(actual, expected, 5e-3 if uses_tf32 else 1e-5)


def test_a_refusal_carries_tensorrts_reason_and_the_node():
    g = Graph(OPS)
    g.scope = "model.7"
    g.outputs["y"] = g.node("top_k", [g.input("x", "float32", (1, 5000))], k=1, axis=1)[0]
    g.nodes[0].attrs["k"] = 4000  # past our own check
    with pytest.raises(BuildError, match=r"model\.7.*Invalid TopK K: 4000"):
        compile_graph(g, resolve_toolchain(BuildOptions()))
