import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

import trtbuild
from tests.frontends.onnx.models import CNN, WEIGHTS, draw, model
from trtbuild import BuildOptions, InputError
from trtbuild.builder.reference.network.readback import ReadBack
from trtbuild.builder.reference.network.record import read_network
from trtbuild.builder.stages import prepare
from trtbuild.core.bundle.options import Needs

RANGE = {"size": "8x12", "min_size": 4, "max_size": "16x20", "max_batch": 3, "opt_batch": 2}
NOT_DEFAULT = {
    "rect": True,
    "conf": 0.5, "iou": 0.5, "max_det": 5, "max_candidates": 5, "agnostic": True, "multi_label": True,
    "nms": "native", "names": "a", "family": "yolov8", "head": "one2one", "input": "uint8", "inputs": "x",
    "outputs": "maps", "patches": "2x2", "patch_layers": 1, "fit": "pad", "channels": "bgr",
    "divide_by": 1, "mean": 0.5, "std": 0.5,
}  # fmt: skip


def expected_of(x):
    maps = torch.conv2d(torch.tensor(x), torch.tensor(WEIGHTS["w"]), stride=2, padding=1).relu().numpy()
    return {"maps": maps, "scores": maps.mean((2, 3)) @ WEIGHTS["m"]}


def read_back(bundle, inputs):
    source, toolchain, *_ = prepare(bundle, None, None, {})
    with source.define(toolchain) as net:
        return ReadBack(read_network(net.trt, net.definition)).infer(inputs)


def test_a_dynamic_model_is_built_saved_run_and_rebuilt(build, tmp_path):
    folder = build(CNN, **RANGE, verify=True).save(tmp_path / "net.trt")
    assert sorted(p.name for p in folder.iterdir()) == [
        "manifest.json",
        "model.engine",
        "model.onnx",
        "selfcheck.safetensors",
    ]
    assert (folder / "model.onnx").read_bytes() == model(CNN).SerializeToString()
    with trtbuild.load(folder, "cpu") as loaded:
        manifest, x = loaded.manifest, draw(2, 3, 6, 10)
        for name, y in loaded.infer({"x": x}).items():
            np.testing.assert_allclose(y, expected_of(x)[name], atol=1e-5)
        with pytest.raises(InputError, match="the engine takes"):
            loaded.infer({"x": draw(4, 3, 6, 10)})
    assert manifest.inputs[0].profile == ((1, 3, 4, 4), (2, 3, 8, 12), (3, 3, 16, 20))
    assert manifest.outputs[0].profile == ((1, 4, 2, 2), (2, 4, 4, 6), (3, 4, 8, 10))
    assert [y.shape for y in manifest.outputs] == [(-1, 4, -1, -1), (-1, 5)]
    assert (manifest.options.precision, manifest.batchable) == ("fp16", True)
    report = manifest.verification
    assert (report.status, report.engine_run) == ("passed", False)
    assert (report.network_run, report.batches) == (True, (1, 2, 3))
    assert all(0 < check.measured < 0.01 for check in report.checks) and len(report.checks) == 4

    again = trtbuild.build(folder, size=32, precision="fp32").save(folder)
    manifest = trtbuild.Bundle.open(again).manifest
    assert manifest.outputs[0].max_shape == (3, 4, 16, 16)
    assert (manifest.verification.status, manifest.verification.network_run) == ("passed", True)


@pytest.mark.parametrize(("precision", "low", "high"), [("fp32", 0, 1e-5), ("fp16", 1e-4, 1e-2)])
def test_the_parsed_network_has_the_recorded_precision(build, precision, low, high):
    x = draw(3, 3, 16, 20)
    outputs = read_back(build(CNN, **RANGE, precision=precision), {"x": x})
    for name, expected in expected_of(x).items():
        assert outputs[name].dtype == np.float32
        assert low <= np.abs(outputs[name] - expected).max() < high


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_engine_agrees_with_onnx_runtime(build, precision):
    bundle, x = build(CNN, **RANGE, precision=precision, verify=True), draw(2, 3, 6, 10)
    assert (bundle.manifest.verification.status, bundle.manifest.verification.engine_run) == ("passed", True)
    with trtbuild.load(bundle, "cuda") as loaded:
        np.testing.assert_allclose(loaded.infer({"x": x})["maps"], expected_of(x)["maps"], atol=0.02)


def test_fp16_leaves_coordinates_and_large_weights_in_fp32(build):
    text = """(float[1,4] x) => (float[1,5] y, float[1,5] z) {
        p = MatMul(x, m)  y = Add(p, offset)  z = MatMul(x, large)
    }"""
    large, x = WEIGHTS["m"] * 1e6, draw(1, 4)
    outputs = read_back(build(model(text, offset=np.float32(4097), large=large)), {"x": x})
    np.testing.assert_allclose(outputs["y"], x @ WEIGHTS["m"] + 4097, atol=0.01, rtol=0)
    np.testing.assert_allclose(outputs["z"], x @ large, rtol=1e-5)


def test_the_ops_between_two_products_are_in_fp16_too(build):
    text = "(float[1,4] x) => (float[1,5] y) { p = MatMul(x, m)  r = Relu(p)  y = MatMul(r, square) }"
    source = prepare(build(model(text, square=draw(5, 5))), None, None, {}).source
    assert [node.op_type for node in source.half.graph] == ["Cast", "MatMul", "Relu", "MatMul", "Cast"]


def test_a_model_whose_only_product_overflows_fp16_is_built_in_fp32(build):
    made = model("(float[1,4] x) => (float[1,5] y) { y = MatMul(x, m) }", m=np.full((4, 5), 6e4, np.float32))
    manifest = build(made, verify=True).manifest
    assert (manifest.options.precision, manifest.verification.status) == ("fp32", "passed")
    assert "1 of its 1 products stay in FP32" in manifest.notes[-1]


def test_a_ranking_that_rounding_tips_is_inconclusive(build):
    tied = np.ones((4, 2), np.float32) + np.float32([0, 1e-5])
    made = model("(float[8,4] x) => (int64[8,1] y) { p = MatMul(x, m)  y = ArgMax<axis=1>(p) }", m=tied)
    report = build(made, verify=True).manifest.verification
    assert report.status == "inconclusive" and "follows from a ranking" in report.notes[-1]


def test_the_precision_recorded_is_the_engines(build):
    plain = build("(float[2] x) => (float[2] y) { y = Relu(x) }").manifest
    assert plain.options.precision == "fp32" and "so the engine is FP32" in plain.notes[-1]
    half = "(float16[2] x) => (float16[2] y) { y = Relu(x) }"
    quantised = model(
        """(float[1,3,4,4] x) => (float[1,4,2,2] y) {
            q = QuantizeLinear(x, s, zero)  d = DequantizeLinear(q, s, zero)
            wq = QuantizeLinear(w, s, zero)  wd = DequantizeLinear(wq, s, zero)  y = Conv(d, wd)
        }""",
        s=np.float32(0.05),
        zero=np.int8(0),
    )
    assert [build(m).manifest.options.precision for m in (half, quantised)] == ["fp16", "int8"]
    for made, precision in [(half, "fp32"), (quantised, "fp16"), (quantised, "fp8")]:
        with pytest.raises(InputError, match=f"precision={precision}: this ONNX model is"):
            build(made, precision=precision)


def test_every_option_is_applied_or_refused(build):
    refused = [name for name, needs in BuildOptions.marks(Needs).items() if needs != Needs.TENSORS]
    assert sorted(refused) == sorted(NOT_DEFAULT)
    for name in refused:
        needs = {"patches": "2x2"} if name == "patch_layers" else {}
        with pytest.raises(InputError, match=rf"\b{name}: "):
            build(CNN, size=8, **{name: NOT_DEFAULT[name]}, **needs)
    with pytest.raises(InputError, match=r"^weights "):
        build(CNN, size=8, weights="anything")


def test_shapes_give_ranges_and_named_axes_follow(build):
    text = "(float[n,t] a, float[n,t] b) => (float[n,t] y) { y = Add(a, b) }"
    manifest = build(text, shapes="a:1..2..4x3..9").manifest
    assert {x.profile for x in (*manifest.inputs, *manifest.outputs)} == {((1, 3), (2, 9), (4, 9))}
    assert (manifest.options.max_batch, manifest.batchable) == (4, True)
    channels_last = build("(float[1,h,w,3] x) => (float[1,h,w,3] y) { y = Relu(x) }", size="5x7").manifest
    assert channels_last.outputs[0].shape == (1, 5, 7, 3)


def test_a_shape_that_onnx_cannot_infer_is_measured(build):
    text = """(float[t] x) => (float[u] y) {
        s = Shape(x)  f = Cast<to=1>(s)  r = Sqrt(f)  k = Cast<to=7>(r)  y = Slice(x, zero, k)
    }"""
    manifest = build(model(text, zero=np.int64([0])), shapes="x:4..9..25").manifest
    assert manifest.outputs[0].profile == ((2,), (3,), (5,))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"axis 2 \(height\), axis 3 \(width\): give size=HEIGHTxWIDTH, or shapes=x:1x3xNxN"),
        ({"shapes": "x:1x4x8x8"}, "shapes makes axis 1 of 'x' 4, and it is fixed at 3"),
        ({"shapes": "x:2x3x8x8", "max_batch": 4}, r"max_batch makes axis 0 of 'x' 1\.\.4"),
        ({"shapes": "x:1x3x8x8", "size": 4}, "size makes axis 2"),
        ({"shapes": "y:1"}, "'y' is not an input"),
        ({"shapes": "x:1x3"}, "2 axes, and it has 4"),
        ({"min_size": 4}, "min_size needs size or max_size"),
    ],
)
def test_open_and_contradicted_axes_are_refused(build, options, message):
    with pytest.raises(InputError, match=message):
        build(CNN, **options)


@pytest.mark.parametrize(
    ("body", "batchable"),
    [
        ("y = Softmax<axis=1>(x)", True),
        ("s = Shape(x)  y = Reshape(x, s)", True),
        ("s = Shape(x)  k = Gather(s, one)  f = Cast<to=1>(k)  y = Div(x, f)", True),
        ("s = Shape(x)  k = Gather(s, zero)  f = Cast<to=1>(k)  y = Div(x, f)", False),
        ("y = Softmax<axis=-2>(x)", False),
        ("y = CumSum(x, zero)", False),
        ("mean = ReduceMean<axes=[0]>(x)  y = Sub(x, mean)", False),
        ("t = Transpose(x)  s = Shape(x)  y = Reshape(t, s)", False),
    ],
)
def test_requests_share_a_batch_only_if_rows_are_independent(build, body, batchable):
    made = model(f"(float[n,4] x) => (float[n,4] y) {{ {body} }}", zero=np.int64(0), one=np.int64(1))
    assert build(made, max_batch=4).manifest.batchable == batchable


def test_functions_and_subgraphs_build(build):
    text = """(float[1,4] x, bool flag) => (float[1,5] y) {
        p = MatMul(x, m)
        q = custom.Twice(p)
        y = If(flag) <then_branch = a () => (float[1,5] u) { u = Relu(q) },
                      else_branch = b () => (float[1,5] v) { v = Neg(p) }>
    }
    <domain: "custom", opset_import: ["": 17]> Twice (a) => (b) { b = Add(a, a) }"""
    bundle, x = build(text, verify=True), draw(1, 4)
    report = bundle.manifest.verification
    assert (report.status, report.network_run) == ("passed", False)
    assert "does not know its layers CONDITIONAL_" in report.notes[1]
    report = build(text, verify=True, precision="fp32").manifest.verification
    assert (report.status, report.checks) == ("inconclusive", ()) and "Nothing was compared" in report.notes[
        1
    ]
    with trtbuild.load(bundle, "cpu") as loaded:
        y = loaded.infer({"x": x, "flag": np.array(True)})["y"]
    np.testing.assert_allclose(y, np.maximum(2 * x @ WEIGHTS["m"], 0), atol=1e-5)


def test_values_that_the_model_cannot_take_are_the_callers_error(build):
    bundle = build("(int64[2] x) => (float[2,5] y) { y = Gather(m, x) }", verify=True)
    with trtbuild.load(bundle, "cpu") as loaded, pytest.raises(InputError, match="fail in ONNX Runtime"):
        loaded.infer({"x": np.int64([0, 9])})


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_dividing_the_lowest_integer_by_minus_one_wraps(build, dtype):
    text = "(T[3] a, T[3] b) => (T[3] q, T[3] r) { q = Div(a, b)  r = Mod(a, b) }".replace("T", dtype)
    lowest = np.iinfo(dtype).min
    with trtbuild.load(build(text), "cpu") as loaded:
        outputs = loaded.infer({"a": np.array([lowest, 7, -7], dtype), "b": np.array([-1, -1, 2], dtype)})
    assert (outputs["q"].tolist(), outputs["r"].tolist()) == ([lowest, -7, -3], [0, 0, 1])


def test_an_unverified_build_imports_no_torch_and_turns_telemetry_off(tmp_path):
    onnx.save(model(CNN), tmp_path / "net.onnx")
    script = """import os, sys, trtbuild
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
trtbuild.build(sys.argv[1], size=8, max_batch=2, verify=False)
assert "torch" not in sys.modules and os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "net.onnx"], check=True)
