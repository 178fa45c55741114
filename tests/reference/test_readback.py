"""Calibrate the read-back evaluator on networks that NVIDIA's parser made, against ONNX Runtime."""

import pickle
import shutil

import numpy as np
import onnx_ir
import onnxruntime
import pytest

from tests.frontends.onnx.models import model
from trtbuild import BuildOptions
from trtbuild.builder.compiler import resolve_toolchain, toolkit
from trtbuild.builder.frontends.onnx.parser import parsed_network
from trtbuild.builder.reference.network.readback import ReadBack
from trtbuild.builder.reference.network.record import UnknownLayerError, read_network
from trtbuild.runtime.onnx.session import OnnxExecutor

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 4, 7, 6)).astype(np.float32)
SHAPES = {
    "w": (6, 2, 3, 2), "b": 6, "t": (4, 3, 3, 3), "b3": 3, "w3": (2, 1, 2, 2, 2), "w1": (3, 4, 3), "c": 4,
    "slope": (4, 1, 1), "last": 6, "m": (6, 5), "grid": (2, 3, 5, 2), "rows": (2, 7, 6), "two": (2, 2, 7, 6),
}  # fmt: skip
INTEGERS = {
    "zero": 0, "one": 1, "three": 3, "n0": [0], "n1": [1], "n2": [2], "n3": [3], "back": [-1], "far": [-9],
    "pads": [0, 0, 2, 1, 0, 0, 1, 3], "picks": [[-1, 0], [2, 2]], "pairs": [[0, 1], [1, 3]],
    "sizes": [2, 4, 11, 4], "flat": [2, 4, 42], "tiles": [1, 2, 1, 3], "wide": [3, 2, 4, 7, 6],
    "places": np.argsort(X, 1)[:, :2],
}  # fmt: skip
CONSTANTS = {
    **{name: RANDOM.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()},
    **{name: np.array(values, np.int64) for name, values in INTEGERS.items()},
    "variance": np.float32([1, 2, 3, 4]),
    "half": np.float32(0.5),
    "step": np.float32(0.05),
    "off_on": np.float32([-1, 2]),
    "zero8": np.int8(0),
}
PLAIN = (
    "Abs Atan Asinh Ceil Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Reciprocal "
    "Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Tanh ThresholdedRelu Softmax LogSoftmax "
    "GlobalAveragePool GlobalMaxPool Flatten Transpose"
)
BODIES = [
    *(f"y = {op}(x)" for op in PLAIN.split()),
    *(
        f"y = Reduce{op}<keepdims=0>(x, n2)"
        for op in ("Min", "Max", "Prod", "Sum", "Mean", "L2", "LogSumExp")
    ),
    'y = Gelu<approximate="tanh">(x)',
    "y = PRelu(x, slope)",
    "y = Clip(x, half)",
    "y = Conv<group=2, pads=[2,0,1,1], strides=[2,1], dilations=[1,2]>(x, w, b)",
    'y = Conv<group=2, auto_pad="SAME_LOWER", strides=[2,1]>(x, w, b)',
    'y = Conv<group=2, auto_pad="SAME_UPPER", strides=[2,1]>(x, w)',
    "u = Unsqueeze(x, n1)  y = Conv(u, w3)",
    "u = Reshape(x, flat)  y = Conv<pads=[1,0]>(u, w1)",
    "y = ConvTranspose<strides=[2,2], pads=[1,0,1,0], output_padding=[1,1]>(x, t, b3)",
    'y = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(x, t, b3)',
    "y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)",
    "y = MaxPool<kernel_shape=[3,2], pads=[1,0,1,1]>(x)",
    "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)",
    "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)",
    "y = AveragePool<kernel_shape=[3,3], pads=[0,0,1,1], strides=[2,2]>(x)",
    "y = BatchNormalization(x, c, c, c, variance)",
    "y = InstanceNormalization(x, c, variance)",
    "y = LayerNormalization(x, last, last)",
    "y = GroupNormalization<num_groups=2>(x, c, variance)",
    "y = LRN<size=3, alpha=0.5>(x)",
    *(f'y = Pad<mode="{mode}">(x, pads)' for mode in ("reflect", "edge", "wrap")),
    "y = Pad(x, pads, half)",
    *(
        f'y = Resize<mode="{mode}", coordinate_transformation_mode="{places}">(x, , , sizes)'
        for mode in ("nearest", "linear", "cubic")
        for places in ("half_pixel", "align_corners", "asymmetric")
    ),
    *(f'y = GridSample<padding_mode="{mode}">(x, grid)' for mode in ("zeros", "border", "reflection")),
    "y = Gather<axis=2>(x, picks)",
    "y = GatherElements<axis=1>(x, places)",
    "y = GatherND(x, pairs)",
    "y = GatherND<batch_dims=1>(x, pairs)",
    "y = ScatterND(x, pairs, rows)",
    "y = ScatterElements<axis=1>(x, places, two)",
    "y = OneHot<axis=1>(picks, three, off_on)",
    "y = Slice(x, back, far, n3, back)",
    "y, rest = Split<axis=1, num_outputs=2>(x)",
    "y = Tile(x, tiles)",
    "y = Expand(x, wide)",
    "u = Unsqueeze(x, back)  y = Squeeze(u, back)",
    "y = SpaceToDepth<blocksize=1>(x)",
    "y = DepthToSpace<blocksize=2>(x)",
    "y = MatMul(x, m)",
    "y = MatMul(x, last)",
    "u = Flatten<axis=3>(x)  y = Gemm<transA=1, alpha=0.5>(u, u)",
    'y = Einsum<equation="nchw,wk->nck">(x, m)',
    "y = CumSum<exclusive=1, reverse=1>(x, one)",
    "y, i = TopK<largest=0>(x, n3)",
    "i = ArgMax<axis=1>(x)  y = Cast<to=1>(i)",
    "a = Less(x, half)  n = Not(a)  o = Xor(a, n)  y = Where(o, x, half)",
    "y = Trilu<upper=1>(x)",
    "r = Range(zero, three, one)  y = Gather<axis=1>(x, r)",
    "s = Shape(x)  y = ConstantOfShape<value=float[1]{3}>(s)",
    "q = QuantizeLinear(x, step, zero8)  y = DequantizeLinear(q, step, zero8)",
]


def recorded(made):
    with parsed_network(onnx_ir.from_proto(made), resolve_toolchain(BuildOptions())) as net:
        return pickle.dumps(read_network(net.trt, net.definition))


@pytest.mark.parametrize("body", BODIES)
def test_the_parsers_layers_mean_what_onnx_runtime_computes(body):
    made = model(f"(float[2,4,7,6] x) => (float[] y) {{ {body} }}", 21, **CONSTANTS)
    actual = ReadBack(pickle.loads(recorded(made))).infer({"x": X})["y"]
    np.testing.assert_allclose(
        actual, OnnxExecutor(onnx_ir.from_proto(made)).infer({"x": X})["y"], 1e-4, 1e-5, strict=True
    )


def test_an_unknown_layer_is_named_or_given_a_meaning_and_taps_are_returned():
    made = model("(float[2] x) => (float[2] y) { a = Neg(x)  y = Relu(a) }")
    record = pickle.loads(recorded(made))
    inner, last = record.layers
    last.kind = "PLUGIN_V3"
    with pytest.raises(UnknownLayerError, match="PLUGIN_V3"):
        ReadBack(record)
    network = ReadBack(record, {"PLUGIN_V3": lambda layer, x: 2 * x}, {"tap": inner.outputs[0].name})
    outputs = network.infer({"x": np.float32([1, -3])})
    assert {name: y.tolist() for name, y in outputs.items()} == {"y": [-2, 6], "tap": [-1, 3]}


def test_read_back_agrees_with_onnx_runtime(ultralytics, data, tmp_path):
    onnxruntime.disable_telemetry_events()
    weights = shutil.copy(data / "weights/yolov8n.pt", tmp_path)
    exported = ultralytics.YOLO(weights).export(format="onnx", imgsz=(96, 128))
    kit = toolkit("rtx")
    builder = kit.trt.Builder(kit.logger)
    network = builder.create_network(1 << int(kit.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = kit.trt.OnnxParser(network, kit.logger)
    assert parser.parse_from_file(str(exported))
    inputs = {"images": np.random.default_rng(0).random((1, 3, 96, 128), np.float32)}
    (expected,) = onnxruntime.InferenceSession(exported, providers=["CPUExecutionProvider"]).run(None, inputs)
    np.testing.assert_allclose(
        ReadBack(read_network(kit.trt, network)).infer(inputs)["output0"], expected, rtol=1e-4, atol=1e-3
    )
