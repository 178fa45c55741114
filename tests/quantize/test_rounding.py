"""The number formats, and where Q/DQ pairs go."""

import numpy as np
import pytest
import torch

from tests.support.networks import run_reference
from trtbuild.builder.graph import Graph
from trtbuild.builder.ops import OPS
from trtbuild.builder.ops.quantized import FORMATS
from trtbuild.builder.passes.filters import round_filters
from trtbuild.builder.passes.precision import to_half
from trtbuild.builder.passes.qdq import convolutions, quantizable, quantize, scale_groups
from trtbuild.builder.reference.meanings import primitives
from trtbuild.core.errors import InputError


def conv(g, name, x, filters=16, kernel=1, groups=1):
    g.scope, random = name, np.random.default_rng(len(g.nodes))
    shape = (filters, x.shape[1] // groups, kernel, kernel)
    weight, bias = random.normal(0, np.prod(shape[1:]) ** -0.5, shape), random.normal(0, 0.1, filters)
    operands = g.constant(weight, "float32"), g.constant(bias, "float32")
    return g.op("silu", g.op("conv", x, *operands, pads=(kernel // 2,) * 4, groups=groups))


@pytest.fixture(scope="module")
def graph():
    """A C2f block, and then one of each kind of convolution."""
    g = Graph(OPS)
    x = conv(g, "stem", g.input("images", "float32", (1, 3, 8, 8)))
    stages = g.split(conv(g, "split", x, 32), parts=2)
    stages.append(g.add(stages[1], conv(g, "second", conv(g, "first", stages[1], kernel=3), kernel=3)))
    x = conv(g, "join", g.concat(stages))
    x = conv(g, "depthwise", x, kernel=3, groups=16)
    x = conv(g, "pairs", conv(g, "fours", x, groups=4), groups=8)
    x = conv(g, "narrow", conv(g, "wide", x, kernel=7), 24)
    g.outputs = {"y": conv(g, "last", x), "columns": g.op("positions", x, axis=3)}
    return g


def test_rounding_is_torchs_own():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = torch.from_numpy(halves[np.isfinite(halves)]).float()
    expected = {
        "int8": torch.fake_quantize_per_tensor_affine(x, 0.25, 0, -128, 127),
        "fp8": (4 * x).clamp(-448, 448).to(torch.float8_e4m3fn).float() / 4,
    }
    for format, rounded in expected.items():
        assert torch.equal(primitives.quantize(x, format=format, scale=0.25), rounded)
        assert np.array_equal(FORMATS[format].nearest(4 * x.numpy()) / 4, rounded)


@pytest.mark.parametrize("format", FORMATS)
def test_filters_lie_on_their_own_grids_and_their_errors_cancel(format):
    sizes = np.array([0, 1e-7, *np.geomspace(0.01, 1000, 30)]).reshape(-1, 1, 1, 1)
    weight = (np.random.default_rng(0).normal(size=(32, 16, 3, 3)) * sizes).astype(np.float32)
    rounded, scales = round_filters(weight, format)
    numbers, scales = FORMATS[format], scales.reshape(sizes.shape)
    assert (scales >= np.finfo(np.float16).smallest_normal).all()
    assert np.array_equal(scales.astype(np.float16), scales)
    # TensorRT is given them in FP16, and rounds again.
    assert np.array_equal(numbers.nearest(rounded.astype(np.float16) / scales), rounded / scales)
    levels = weight / scales
    assert (np.abs(rounded / scales - levels) <= numbers.step(levels)).all()
    ours, plain = (
        np.abs((y - levels).sum((1, 2, 3))).mean() for y in (rounded / scales, numbers.nearest(levels))
    )
    assert ours < plain / 4


def test_only_what_tensorrt_has_kernels_for_is_quantised(graph):
    block = ["split", "first", "second", "join"]
    assert list(quantizable(graph, "int8")) == [*block, "depthwise", "fours", "wide", "narrow"]
    assert list(quantizable(graph, "fp8")) == block


def test_readers_of_the_same_values_share_a_scale(graph):
    groups = scale_groups(graph, quantizable(graph, "int8"))
    assert [sorted(group) for group in groups if len(group) > 1] == [["first", "join"]]


@pytest.mark.parametrize("left_out, shares_the_pair", [(None, True), ("second", False), ("join", False)])
def test_a_shortcut_is_rounded_only_where_its_sum_can_fuse(graph, left_out, shares_the_pair):
    g = quantize(graph, "int8", {name: 0.05 for name in quantizable(graph, "int8") if name != left_out})
    (residual,) = (node for node in g.nodes if node.op == "add")
    assert (convolutions(g)["first"].inputs[0] in residual.inputs) == shares_the_pair


@pytest.mark.parametrize("format", FORMATS)
def test_tensorrt_is_given_the_quantised_graph(graph, format, run_network):
    g = to_half(quantize(graph, format, dict.fromkeys(quantizable(graph, format), 0.03125)))
    inputs = {"images": np.random.default_rng(0).normal(0, 2, (1, 3, 8, 8)).astype(np.float32)}
    (built,), (simulated,), (exact,) = (
        run_network(g, inputs),
        run_reference(g, inputs),
        run_reference(graph, inputs),
    )
    assert np.abs(built["y"] - simulated["y"]).mean() < np.abs(exact["y"] - simulated["y"]).mean()
    np.testing.assert_allclose(built["y"], exact["y"], atol=0.05)


def test_scales_of_another_model_are_refused(graph):
    with pytest.raises(InputError, match="'neck', which is not a convolution"):
        quantize(graph, "int8", {"neck": 0.1})


def test_multiply_adds_are_torchs_count():
    from torch.utils.flop_counter import FlopCounterMode

    g = Graph(OPS)
    x = conv(g, "grouped", g.input("x", "float32", (2, 8, 6, 5)), kernel=3, groups=2)
    x = g.op("deconv", x, g.constant(np.ones((16, 3, 2, 2)), "float32"), strides=(2, 2))
    g.outputs = {"y": g.op("matmul", x, g.constant(np.ones((10, 7)), "float32"))}
    with FlopCounterMode(display=False) as counter:
        run_reference(g, {"x": np.ones((2, 8, 6, 5), np.float32)})
    assert 2 * sum(node.multiply_adds for node in g.nodes) == counter.get_total_flops() > 0
