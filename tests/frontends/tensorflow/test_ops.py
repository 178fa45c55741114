"""Each op against numpy or torch: at the imported size, and at another that only the stored graph sees."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support.graphdefs import Frozen, weights
from tests.support.graphs import check_everywhere, read
from tests.support.networks import assert_outputs_close, rtx_network, run_reference
from trtbuild.builder.frontends.resolve import resolve_tensors
from trtbuild.builder.graph.storage import dump_graph
from trtbuild.builder.ops import load_graph
from trtbuild.builder.passes.pipeline import for_tensorrt
from trtbuild.builder.passes.rows import rows_are_independent
from trtbuild.builder.reference.network.record import layers_of
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.errors import InputError

SMALL, LARGE = weights(1, 6, 6, 4) * 4, weights(2, 8, 12, 4) * 4
FILTER, VECTOR, ONES = weights(3, 3, 4, 4), weights(4), [1, 1, 1, 1]
FLOAT, INT = np.dtype("float32"), np.dtype("int32")
PADS = [[0, 0], [1, 2], [3, 0], [0, 0]]


def planar(function, x, *arguments, **settings):
    return function(torch.tensor(x).permute(0, 3, 1, 2), *arguments, **settings).permute(0, 2, 3, 1).numpy()


def oihw(filter):
    return torch.tensor(filter).permute(3, 2, 0, 1)


def conv(x, filter=FILTER, **settings):
    return planar(torch.conv2d, x, oihw(filter), **{"padding": "same"} | settings)


def enlarged(x, filter=FILTER, **settings):
    return planar(torch.conv_transpose2d, x, oihw(filter), stride=2, **settings)


def enlarge(tf, x, filter=FILTER, op="Conv2DBackpropInput"):
    sizes = tf.Pack(tf.side(x, 0), tf.Mul(tf.side(x, 1), 2), tf.Mul(tf.side(x, 2), 2), 4)
    return getattr(tf, op)(sizes, filter, x, strides=[1, 2, 2, 1], padding="SAME")


def atrous(tf, base):
    """As TensorFlow writes it for unknown sizes: more padding, up to a multiple of the block."""
    extra = tf.Pack([0, 0], tf.FloorMod(tf.Neg(tf.AddV2(tf.sides("x"), 2 * base)), 3), axis=1)
    spread = tf.SpaceToBatchND("x", [3, 3], tf.AddV2(extra, base))
    return tf.BatchToSpaceND(tf.conv(spread, FILTER, padding="VALID"), [3, 3], extra)


def computed_filter(tf):
    return tf.Mul(tf.Mean("x", [0, 1, 2]), FILTER)


def bilinear(x, size, corners):
    return planar(functional.interpolate, x, size, mode="bilinear", align_corners=corners)


def doubled_asymmetrically(x):
    for axis in (1, 2):
        n = x.shape[axis]
        x = np.apply_along_axis(lambda row, n=n: np.interp(np.arange(2 * n) / 2, range(n), row), axis, x)
    return x.astype(np.float32)


def depth_to_space(x):
    n, h, w, _ = x.shape
    return x.reshape(n, h, w, 2, 2, -1).transpose(0, 1, 3, 2, 4, 5).reshape(n, 2 * h, 2 * w, -1)


def normalised(x, mean, variance):
    return (x - mean) / np.sqrt(variance + 0.01) * VECTOR + VECTOR


ACTIVATIONS = {
    **{op: getattr(functional, op.lower()) for op in ("Elu", "Relu6", "Selu", "Softplus", "Softsign")},
    **{op: getattr(torch, op.lower()) for op in ("Erfc", "Neg", "Square")},
    "LeakyRelu": lambda x: functional.leaky_relu(x, 0.2),
    "Softmax": lambda x: x.softmax(-1),
}
CASES = {
    "activations": (
        lambda tf: tf.Pack(*(getattr(tf, op)("x") for op in ACTIVATIONS), axis=1),
        lambda x: np.stack([function(torch.tensor(x)) for function in ACTIVATIONS.values()], 1),
    ),
    "integer division": (
        lambda tf: tf.FloorDiv(tf.Cast(tf.Mul("x", 9.0), DstT=INT), [2, -2, 3, -3]),
        lambda x: (x * 9).astype(INT) // np.int32([2, -2, 3, -3]),
    ),
    "explicit padding in NCHW": (
        lambda tf: tf.conv(
            tf.Transpose("x", [0, 3, 1, 2]),
            FILTER[:, :, :2],
            data_format="NCHW",
            strides=[1, 1, 2, 1],
            padding="EXPLICIT",
            explicit_paddings=[0, 0, 0, 0, 1, 2, 3, 0],
        ),
        lambda x: conv(np.pad(x, PADS), FILTER[:, :, :2], padding=0, stride=(2, 1), groups=2).transpose(0, 3, 1, 2),
    ),
    "adjoint": (lambda tf: enlarge(tf, "x"), lambda x: enlarged(x)[:, :-1, :-1]),
    "SAME around blocks": (lambda tf: atrous(tf, 3), lambda x: conv(x, dilation=3)),
    "padding around blocks": (lambda tf: atrous(tf, 1), lambda x: conv(x, dilation=3, padding=1)),
    "computed filter": (
        lambda tf: tf.BiasAdd(tf.conv("x", computed_filter(tf)), VECTOR),
        lambda x: conv(x, FILTER * x.mean((0, 1, 2))) + VECTOR,
    ),
    "computed depthwise filter": (
        lambda tf: tf.conv("x", computed_filter(tf), "DepthwiseConv2dNative"),
        lambda x: conv(x, (FILTER * x.mean((0, 1, 2))).reshape(3, 3, 1, 16), groups=4),
    ),
    "computed, dilated adjoint": (
        lambda tf: tf.Conv2DBackpropInput(
            tf.Shape("x"), computed_filter(tf), "x", strides=ONES, dilations=[1, 2, 3, 1], padding="SAME"
        ),
        lambda x: planar(
            torch.conv_transpose2d, x, oihw(FILTER * x.mean((0, 1, 2))), dilation=(2, 3), padding=(2, 3)
        ),
    ),
    "BatchNorm in training": (
        lambda tf: tf.FusedBatchNormV3("x", VECTOR, VECTOR, *[VECTOR[:0]] * 2, epsilon=0.01),
        lambda x: normalised(x, x.mean((0, 1, 2)), x.var((0, 1, 2))),
    ),
    "pooling": (
        lambda tf: tf.AvgPool("x", ksize=[1, 3, 3, 1], strides=ONES, padding="SAME"),
        lambda x: planar(functional.avg_pool2d, x, 3, 1, 1, count_include_pad=False),
    ),
    "classifier": (
        lambda tf: tf.MatMul(
            tf.Squeeze(tf.Min("x", [1, -2], keep_dims=True), squeeze_dims=[1, 2]), weights(3, 4), transpose_b=True
        ),
        lambda x: x.min((1, 2)) @ weights(3, 4).T,
    ),
    "first of equals": (lambda tf: tf.ArgMax(tf.Relu("x"), -1), lambda x: x.clip(0).argmax(-1)),
    "mirrors": (
        lambda tf: tf.Pack(*(tf.MirrorPad("x", PADS, mode=mode) for mode in ("REFLECT", "SYMMETRIC"))),
        lambda x: np.stack([np.pad(x, PADS, mode) for mode in ("reflect", "symmetric")]),
    ),
    "depth to space": (lambda tf: tf.DepthToSpace("x", block_size=2), depth_to_space),
    "and back": (lambda tf: tf.SpaceToDepth(tf.DepthToSpace("x", block_size=2), block_size=2), lambda x: x),
    "asymmetric blend": (lambda tf: tf.ResizeBilinear("x", tf.Mul(tf.sides("x"), 2)), doubled_asymmetrically),
    "resize to a literal": (
        lambda tf: tf.ResizeBilinear("x", [5, 13], half_pixel_centers=True),
        lambda x: bilinear(x, (5, 13), False),
    ),
    "resize to another's size": (
        lambda tf: tf.ResizeBilinear("x", tf.sides(tf.Pad("x", PADS)), align_corners=True),
        lambda x: bilinear(x, np.pad(x, PADS).shape[1:3], True),
    ),
    "nearest centres": (
        lambda tf: tf.ResizeNearestNeighbor("x", [5, 13], half_pixel_centers=True),
        lambda x: planar(functional.interpolate, x, (5, 13), mode="nearest-exact"),
    ),
    "flatten": (
        lambda tf: tf.Reshape("x", tf.Pack(tf.side("x", 0), tf.Prod(tf.sides("x"), [0]), 4)),
        lambda x: x.reshape(len(x), -1, 4),
    ),
    "equal sides swapped": (
        lambda tf: tf.Reshape("x", tf.Pack(-1, tf.side("x", 2), tf.Mul(tf.side("x", 1), 2), 2)),
        lambda x: x.reshape(-1, x.shape[2], x.shape[1] * 2, 2),
    ),
    "a size as a number": (lambda tf: tf.Mul("x", tf.Cast(tf.Size("x"), DstT=FLOAT)), lambda x: x * x.size),
    "slices": (
        lambda tf: tf.StridedSlice(
            "x", [0, 1, 0, 0, 2], [0, -1, 0, 0, 3], [1, 1, 2, 1, 1],
            ellipsis_mask=1, begin_mask=4, end_mask=4, new_axis_mask=8, shrink_axis_mask=16,
        ),
        lambda x: x[..., 1:-1, ::2, None, 2],
    ),
    "split and tile": (
        lambda tf: tf.Tile(tf.SplitV("x", [1, -1], 3) + ":1", [1, 2, 1, 3]),
        lambda x: np.tile(x[..., 1:], (1, 2, 1, 3)),
    ),
    "short constants": (
        lambda tf: tf.AddN(tf.constant([1.0, 2.0], [4]), tf.Fill([4], 0.5), "x"),
        lambda x: x + np.float32([1.5, 2.5, 2.5, 2.5]),
    ),
}  # fmt: skip


def stored(tf, folder, **options):
    """The graph as a rebuild sees it."""
    graph = load_graph(dump_graph(read(tf.save(folder), shapes={"x:0": SMALL.shape}).graph))
    return resolve_tensors(graph, BuildOptions.parse({"precision": "fp32"} | options), ("x",))


@pytest.mark.parametrize("name", CASES)
def test_an_op_holds_at_every_size(name, tmp_path, run_network):
    (write, truth), tf = CASES[name], Frozen()
    tf.Identity(write(tf), name="y")
    source = stored(tf, tmp_path, min_size=6, max_size=(8, 12), max_batch=2)
    inputs = {"x": SMALL}, {"x": LARGE}
    built = run_network(for_tensorrt(source.graph, source.options), *inputs)
    for given, reference, network in zip(inputs, run_reference(source.graph, *inputs), built, strict=True):
        assert_outputs_close(reference, {"y": truth(given["x"])}, 1e-5)
        assert_outputs_close(network, reference, 1e-5 if run_network.__name__ == "run_read_back" else 1e-2)


def test_bias_and_both_batch_norms_fold_into_the_convolutions(tmp_path, run_network):
    tf, variance = Frozen(SMALL.shape), VECTOR**2
    y = tf.BiasAdd(tf.conv("x", tf.Mul(FILTER, 0.5)), VECTOR)
    y = tf.FusedBatchNorm(y, VECTOR, VECTOR, VECTOR, variance, epsilon=0.01, is_training=False)
    y = enlarge(tf, tf.Relu(y), FILTER[..., :1], "DepthwiseConv2dNativeBackpropInput")
    gain = tf.Mul(tf.Rsqrt(tf.AddV2(variance, 0.01)), VECTOR)
    tf.Sub(1.0, tf.AddV2(tf.Mul(gain, y), tf.Sub(VECTOR, tf.Mul(VECTOR, gain))), name="y")
    middle = normalised(conv(SMALL, FILTER / 2) + VECTOR, VECTOR, variance).clip(0)
    large = enlarged(middle, FILTER[..., :1].reshape(3, 3, 1, 4), groups=4)[:, :-1, :-1]
    expected = [{"y": 1 - normalised(large, VECTOR, variance)}]
    lowered = check_everywhere(run_network, tf.save(tmp_path), None, {"x": SMALL}, expected=expected)
    with rtx_network(lowered) as net:
        kinds = Counter(kind for kind, _ in layers_of(net.trt, net.definition) if kind != "IDENTITY")
    assert kinds == {"SHUFFLE": 2, "CONVOLUTION": 1, "ACTIVATION": 1, "DECONVOLUTION": 1}


def test_a_convolution_with_two_readers_is_not_computed_twice(tmp_path):
    tf = Frozen()
    tf.AddV2(y := tf.conv("x", FILTER), tf.Mul(y, VECTOR))
    source = stored(tf, tmp_path)
    assert [node.op for node in for_tensorrt(source.graph, source.options).nodes].count("conv") == 1


def test_squeeze_excitation_keeps_one_layout(tmp_path):
    tf = Frozen()
    y = tf.conv("x", FILTER)
    y = tf.Mul(y, tf.Sigmoid(tf.Mul(1.0, y)))
    pooled = tf.Reshape(tf.Mean(y, [1, 2]), tf.Pack(tf.side(y, 0), 1, 1, 4))
    tf.Mul(y, tf.conv(pooled, FILTER))
    source = stored(tf, tmp_path, size=9, max_batch=2)
    ops = Counter(node.op for node in for_tensorrt(source.graph, source.options).nodes)
    assert ops == {"transpose": 2, "conv": 2, "silu": 1, "reduce_mean": 2, "mul": 1}


def test_three_nodes_become_one_dilated_convolution(tmp_path):
    atrous(tf := Frozen(), 3)
    (node,) = stored(tf, tmp_path).graph.nodes
    assert (node.op, node.attrs["padding"], node.attrs["dilations"]) == ("Conv2D", "SAME", [1, 3, 3, 1])


def test_blocks_that_do_not_fuse_still_run(tmp_path, run_network):
    tf = Frozen(LARGE.shape)
    spread = tf.SpaceToBatchND("x", [2, 2], [[2, 2], [2, 2]])
    tf.BatchToSpaceND(tf.Relu(tf.conv(spread, FILTER, padding="VALID")), [2, 2], [[0, 1], [1, 0]], name="y")
    expected = [{"y": conv(LARGE, dilation=2).clip(0)[:, :-1, 1:]}]
    check_everywhere(run_network, tf.save(tmp_path), None, {"x": LARGE}, expected=expected)


def test_a_size_that_had_to_become_a_literal_cannot_be_resized(tmp_path):
    tf = Frozen()
    tf.ResizeBilinear("x", tf.AddV2(tf.sides("x"), 1), name="grow")
    with pytest.raises(InputError, match=r"grow.*holds only for 6 entries on axis 1"):
        stored(tf, tmp_path, size=8)
    assert read(tf.save(tmp_path), size=8).graph.outputs["grow"].shape == (1, 9, 9, 4)


@pytest.mark.parametrize(("name", "independent"), [("computed filter", False), ("adjoint", True)])
def test_requests_share_a_batch_only_if_the_filter_does_not_mix_them(name, independent, tmp_path):
    CASES[name][0](tf := Frozen())
    source = stored(tf, tmp_path, max_batch=3)
    assert rows_are_independent(for_tensorrt(source.graph, source.options)) is independent
