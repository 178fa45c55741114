"""Random shapes and attributes: the reference, the TensorRT network and the kernel must agree."""

import math

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import trtbuild
from tests.support.graphs import check_everywhere, document, node, read
from tests.support.kernels import on_gpu, run_operator
from tests.support.networks import run_reference
from trtbuild.builder.ops.plugins.records import plugin_operator
from trtbuild.builder.ops.tensorflow import CONVOLUTIONS
from trtbuild.builder.passes.pipeline import for_tensorrt
from trtbuild.runtime.device.gpu import gpus
from trtbuild_plugins.ops import OPERATORS

PRECISIONS = st.sampled_from(["fp32", "fp16"])


def examples(count):
    """A GPU compiles each engine as it loads it, which takes seconds."""
    return (
        settings(max_examples=count // 6, phases=["explicit", "generate"])
        if gpus()
        else settings(max_examples=count)
    )


FEW = examples(25)


def noise(*shape):
    """Exact in FP16, so that both precisions see the same inputs."""
    return np.asarray(np.random.default_rng(shape or 0).normal(size=shape), np.float16).astype(np.float32)


def check(run_network, op, arrays, weights=(), precision="fp32", outputs="y", **attrs):
    if precision == "fp16" and op in (
        "TensorAsStrided",
        "Raster",
        "Stack",
    ):  # they move whatever they are given
        arrays = [x.astype(np.float16) for x in arrays]
    inputs, weights = (
        {f"{kind}{i}": x for i, x in enumerate(xs)} for kind, xs in (("x", arrays), ("w", weights))
    )
    graph = document(inputs, node(op, " ".join([*inputs, *weights]), outputs, **attrs))
    try:
        source = read(graph, weights or None)
    except trtbuild.InputError:
        assume(False)
    (expected,) = run_reference(source.graph, inputs)
    assume(precision == "fp32" or float(expected["y"].min(initial=0)) > -1e38)
    tolerance = 1e-5 if precision == "fp32" else 5e-3
    lowered = check_everywhere(
        run_network, graph, weights or None, inputs, tolerance=tolerance, precision=precision
    )
    if op in OPERATORS:
        operator = plugin_operator(op, attrs)
        operands = [
            x if precision == "fp32" or i in operator.fp32_inputs else x.astype(np.float16)
            for i, x in enumerate([*arrays, *weights.values()])
        ]
        found = run_operator(on_gpu, operator, operands)
        for actual, wanted in zip(found, expected.values(), strict=True):
            np.testing.assert_allclose(actual, wanted, atol=tolerance, rtol=tolerance)
    return lowered


@examples(50)
@given(
    axes=st.lists(st.tuples(st.integers(1, 8), st.integers(0, 24)), max_size=5),
    offset=st.integers(0, 8),
    precision=PRECISIONS,
)
@example(axes=[(0, 1), (3, 1)], offset=0, precision="fp32")
@example(axes=[(2, 2**k) for k in (3, 0, 7, 5, 1, 2, 6, 4)], offset=0, precision="fp16")
@example(axes=[(40, 101), (40, 100)], offset=1, precision="fp32")
def test_as_strided(axes, offset, precision, run_network):
    sizes, strides = [size for size, _ in axes], [stride for _, stride in axes]
    x = noise(offset + 1 + sum(max(size - 1, 0) * stride for size, stride in axes))
    lowered = check(
        run_network,
        "TensorAsStrided",
        [x],
        precision=precision,
        sizes=sizes,
        strides=strides,
        storage_offset=offset,
    )
    assert sum(constant.data.size for constant in lowered.constants()) <= sum(sizes) + 1


@st.composite
def regions(draw):
    sizes = draw(st.lists(st.integers(1, 4), min_size=3, max_size=3))
    source = draw(st.lists(st.integers(-9, 9), min_size=3, max_size=3))
    target = draw(
        st.permutations(
            draw(st.sampled_from([(16, 4, 1), (-20, 5, 1), (16, -4, -1), (32, 8, 2), (19, 4, 5)]))
        )
    )
    starts = [
        draw(st.integers(0, 8)) - sum(min(step * (n - 1), 0) for n, step in zip(sizes, side, strict=True))
        for side in (source, target)
    ]
    return [starts[0], *source, starts[1], *target, *sizes]


@FEW
@given(rows=st.lists(regions(), min_size=1, max_size=3), precision=PRECISIONS)
@example(rows=[[0, 0, 0, 1, 0, 0, 0, 1, 1, 0, 5]], precision="fp32")
def test_raster(rows, precision, run_network):
    inputs = [noise(100 + index) for index in range(len(rows))]
    check(run_network, "Raster", inputs, precision=precision, shape=[12, 12], regions=rows)


def test_large_strided_ops_need_no_large_constants():
    pasted = [[0, 0, 512, 1, offset, 0, 1024, 1, 1, 512, 512] for offset in (0, 300 * 1024 + 100)]
    for op in (
        node("Raster", "x x", shape=[1024, 1024], regions=pasted),
        node("TensorAsStrided", "x", sizes=[510, 510, 3, 3], strides=[512, 1, 512, 1]),
    ):
        source = read(document({"x": [512, 512]}, op))
        lowered = for_tensorrt(source.graph, source.options)
        assert sum(constant.data.size for constant in lowered.constants()) <= 2
        assert "gather" not in {n.op for n in lowered.nodes}


@FEW
@given(
    frames=st.integers(1, 700),
    channels=st.integers(1, 72),
    count=st.sampled_from([0, 3, 5001]),
    precision=PRECISIONS,
)
def test_running_mean(frames, channels, count, precision, run_network):
    arrays = [noise(frames, channels), np.float32([count]), noise(1, channels)]
    check(run_network, "PoolingModuleNoProj", arrays, precision=precision, outputs="y count mean")


def test_the_count_stays_exact_in_fp16(run_network):
    inputs = {"x": noise(3, 4), "count": np.float32([100_000]), "mean": noise(1, 4)}
    source = read(document(inputs, node("PoolingModuleNoProj", "x count mean", "y n m")), precision="fp16")
    assert run_network(for_tensorrt(source.graph, source.options), inputs)[0]["n"] == 100_003


def pair(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@FEW
@given(
    size=pair(1, 12),
    kernel=pair(1, 4),
    strides=pair(1, 3),
    rates=pair(1, 3),
    channels=st.sampled_from([1, 3, 8]),
    same=st.booleans(),
    precision=PRECISIONS,
)
def test_dilation(size, kernel, strides, rates, channels, same, precision, run_network):
    attrs = {"strides": [1, *strides, 1], "rates": [1, *rates, 1], "padding": "SAME" if same else "VALID"}
    check(
        run_network, "Dilation2D", [noise(2, *size, channels)], [noise(*kernel, channels)], precision, **attrs
    )


@FEW
@given(
    frames=st.integers(1, 300), channels=st.integers(1, 24), factor=st.integers(1, 5), precision=PRECISIONS
)
def test_simple_upsample(frames, channels, factor, precision, run_network):
    attrs = {"upsample": factor, "num_channels": channels}
    check(
        run_network,
        "SimpleUpsample",
        [noise(frames, channels)],
        [noise(factor, channels) + 1],
        precision,
        **attrs,
    )


@FEW
@given(
    shape=st.lists(st.integers(1, 8), max_size=4),
    count=st.integers(1, 4),
    axis=st.integers(-5, 4),
    precision=PRECISIONS,
)
def test_stack(shape, count, axis, precision, run_network):
    check(
        run_network,
        "Stack",
        [np.asarray(noise(*shape) * 2**i) for i in range(count)],
        precision=precision,
        axis=axis,
    )


@examples(100)
@given(
    op=st.sampled_from(CONVOLUTIONS),
    size=pair(1, 12),
    kernel=pair(1, 4),
    strides=pair(1, 3),
    dilations=pair(1, 3),
    padding=st.sampled_from(["SAME", "VALID"]) | st.tuples(pair(0, 4), pair(0, 4)),
    data_format=st.sampled_from(["NHWC", "NCHW"]),
    widths=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3)),
)
def test_convolutions(op, size, kernel, strides, dilations, padding, data_format, widths, run_network):
    def ordered(batch, channel, spatial):
        return [batch, *spatial, channel] if data_format == "NHWC" else [batch, channel, *spatial]

    groups, taken, made = widths
    taps = noise(*kernel, groups, made) if "Depthwise" in op else noise(*kernel, taken, groups * made)
    x = noise(*ordered(2, groups if "Depthwise" in op else groups * taken, size))
    attrs = {
        "strides": ordered(1, 1, strides),
        "dilations": ordered(1, 1, dilations),
        "data_format": data_format,
        "padding": padding,
    }
    if not isinstance(padding, str):
        attrs |= {
            "padding": "EXPLICIT",
            "explicit_paddings": [n for ends in ordered((0, 0), (0, 0), padding) for n in ends],
        }
    forward = document({"x": x}, node(op.removesuffix("BackpropInput"), "x w", **attrs))
    assume(
        all(
            n + (0 if isinstance(padding, str) else sum(padding[i])) > (kernel[i] - 1) * dilations[i]
            for i, n in enumerate(size)
        )
        or padding == "SAME"
    )
    if not op.endswith("BackpropInput"):
        check(run_network, op, [x], [taps], **attrs)
        return
    y = run_reference(read(forward, {"w": taps}).graph, {"x": x})[0]["y"]
    data = noise(*y.shape)
    lowered = check(run_network, op, [data], [taps], **attrs, input_sizes=list(x.shape))
    back = run_reference(lowered, {"x0": data})[0]["y"]
    assert math.isclose(np.vdot(back, x), np.vdot(data, y), rel_tol=1e-3, abs_tol=1e-3), "not the adjoint"


DYNAMIC = {
    "Conv2D": node("Conv2D", "x w", strides=[1, 2, 3, 1], padding="SAME"),
    "Conv2DBackpropInput": node(
        "Conv2DBackpropInput", "x w", strides=[1, 2, 4, 1], dilations=[1, 2, 1, 1], padding="SAME"
    ),
    "Dilation2D": node("Dilation2D", "x f", strides=[1, 3, 2, 1], rates=[1, 2, 1, 1], padding="SAME"),
    "Dilation2D VALID": node("Dilation2D", "x f", strides=[1, 2, 1, 1], padding="VALID"),
    "Stack": node("Stack", "x x", axis=-2),
    "Shape": node("Shape", "x", start=-3),
    "Size": node("Size", "x"),
    "PriorBox": node(
        "PriorBox", "x x", min_sizes=[2, 3], max_sizes=[4, 5], aspect_ratios=[2], clip=True, image_w=30
    ),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_batch_height_and_width(name, run_network):
    x = {"shape": [-1, 8, 8, 4], "min_shape": [-1, 4, 5, 4], "max_shape": [-1, 12, 13, 4]}
    inputs = [{"x": noise(*shape, 4)} for shape in ((1, 4, 5), (2, 5, 8), (3, 9, 7), (3, 12, 13))]
    weights = {"w": noise(3, 3, 4, 4), "f": noise(3, 4, 4)}
    check_everywhere(run_network, document({"x": x}, DYNAMIC[name]), weights, *inputs, max_batch=3)


def test_transposes_cancel_across_joins_and_dilation(run_network):
    same = {"padding": "SAME"}
    graph = document(
        {"x": [1, 6, 7, 4]},
        node("Conv2D", "x w", "a", **same),
        node("add", "a x", "b"),
        node("Dilation2D", "b f", "c", **same),
        node("DepthwiseConv2dNativeBackpropInput", "c d", "e", **same),
        node("concat", "e x", "g", axis=2),
        node("Conv2D", "g w", **same),
    )
    weights = {"w": noise(3, 3, 4, 4) / 8, "f": noise(2, 2, 4), "d": noise(3, 3, 4, 1) / 4}
    lowered = check_everywhere(run_network, graph, weights, {"x": noise(1, 6, 7, 4)})
    assert sum(n.op == "transpose" for n in lowered.nodes) == 2


@pytest.mark.parametrize("plugins, kept", [("auto", True), ("off", False)])
def test_the_tensorrt_flavour_keeps_plugins_unless_they_are_off(plugins, kept):
    source = read(
        document({"x": [2, 3]}, node("silu", "x", "a"), node("Stack", "a a")),
        flavor="tensorrt",
        plugins=plugins,
        precision="fp16",
    )
    stacks = [n for n in for_tensorrt(source.graph, source.options).nodes if n.op == "Stack"]
    assert [n.inputs[0].dtype for n in stacks] == ["float16"] * kept
