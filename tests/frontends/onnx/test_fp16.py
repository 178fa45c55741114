"""What keeps a transformer right in FP16, seen in the network that TensorRT's parser makes."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch.nn import functional

import trtbuild
from tests.frontends.onnx.models import draw, model
from tests.support import shapes
from trtbuild import VerificationError
from trtbuild.builder.frontends.onnx import source
from trtbuild.builder.frontends.onnx.sensitive import sensitive_layers
from trtbuild.builder.reference.network.readback import ReadBack
from trtbuild.builder.reference.network.record import read_network
from trtbuild.builder.reference.network.tf32 import TF32_LAYERS
from trtbuild.builder.stages import prepare


@pytest.fixture
def network_of(tmp_path):
    def parse(made, **options):
        (tmp_path / "net.onnx").write_bytes(made.SerializeToString())
        read, toolchain, *_ = prepare(tmp_path / "net.onnx", None, None, options)
        with read.define(toolchain) as net:
            return read_network(net.trt, net.definition)

    return parse


def dtypes_of(network, kind):
    return [layer.outputs[0].dtype for layer in network.layers if layer.kind == kind]


@pytest.mark.parametrize(("dtype", "opset"), [("float16", 12), ("float32", 17)])
def test_a_layer_norm_that_is_spelt_out_becomes_one_layer_in_fp32(network_of, dtype, opset):
    text = """(T[2,4] x) => (T[2,4] y) {
        mean = ReduceMean<axes=[-1]>(x)  centred = Sub(x, mean)  square = Pow(centred, two)
        variance = ReduceMean<axes=[-1]>(square)  padded = Add(variance, tiny)  deviation = Sqrt(padded)
        plain = Div(centred, deviation)  scaled = Mul(plain, gain)  y = Add(scaled, bias)
    }""".replace("T", dtype.removesuffix("32"))
    numbers = {"two": 2, "tiny": 1e-4, "gain": [1, 2, 3, 4], "bias": [0, 1, 0, -1]}
    network = network_of(model(text, opset, **{name: np.array(x, dtype) for name, x in numbers.items()}))
    assert (dtypes_of(network, "NORMALIZATION"), dtypes_of(network, "REDUCE")) == (["FLOAT"], [])
    x = (draw(2, 4) * 3000).astype(dtype)  # their squares are beyond FP16
    expected = functional.layer_norm(torch.tensor(x).float(), [4]).numpy() * numbers["gain"] + numbers["bias"]
    np.testing.assert_allclose(ReadBack(network).infer({"x": x})["y"], expected, atol=4e-3)


def test_softmax_and_box_arithmetic_keep_fp32(network_of):
    text = """(float[3,4] x) => (float[3,5] boxes) {
        p = MatMul(x, m)  s = Softmax(p)  q = MatMul(s, square)  shares = Sigmoid(q)  boxes = Mul(shares, two)
    }"""
    network = network_of(model(text, square=draw(5, 5), two=np.float32(2)))
    assert dtypes_of(network, "MATRIX_MULTIPLY") == ["HALF", "HALF"]
    assert [dtypes_of(network, kind) for kind in ("SOFTMAX", "ACTIVATION", "ELEMENTWISE")] == [["FLOAT"]] * 3


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_grid_sample_becomes_gathers(network_of, mode, padding, aligned):
    text = f"""(float[n,3,5,7] x, float[n,6,4,2] grid) => (float[n,3,6,4] y) {{
        y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={aligned}>(x, grid)
    }}"""
    network = network_of(model(text), max_batch=2)
    x, grid = draw(2, 3, 5, 7), draw(2, 6, 4, 2) * 3 - 1.5
    grid[0, 0] = [[-1, 1], [1, -1], [1e6, 0.1], [0.1, -1e6]]
    expected = functional.grid_sample(torch.tensor(x), torch.tensor(grid), mode, padding, bool(aligned))
    assert not dtypes_of(network, "GRID_SAMPLE")
    np.testing.assert_allclose(ReadBack(network).infer({"x": x, "grid": grid})["y"], expected, atol=1e-5)


def test_a_grid_sample_that_stays_is_noted(build):
    text = (
        '(float[1,1,4,4] x, float[1,2,2,2] g) => (float[1,1,2,2] y) { y = GridSample<mode="bicubic">(x, g) }'
    )
    assert "issue 4813" in build(text).manifest.notes[-1]


def overflowing():
    text = "(float[1,4] x) => (float[1,5] y) { p = MatMul(x, m)  q = MatMul(p, large)  y = MatMul(q, small) }"
    made = model(text, m=draw(4, 5) + 9, large=np.full((5, 5), 6e4, np.float32), small=draw(5, 5) / 100)
    for node, name in zip(made.graph.node, ("first", "second", "third"), strict=True):
        node.name = name
    return made


@pytest.mark.gpu
def test_the_layers_that_fail_in_fp16_stay_in_fp32_and_are_named(build):
    bundle = build(overflowing(), verify=True)
    manifest = bundle.manifest
    assert (manifest.options.precision, manifest.verification.status) == ("fp16", "passed")
    assert manifest.notes[-1].endswith("2 of its 3 products stay in FP32: second, third.")
    x = {"x": draw(1, 4)}
    with trtbuild.load(bundle, "cuda") as engine, trtbuild.load(bundle, "cpu") as exact:
        np.testing.assert_allclose(engine.infer(x)["y"], exact.infer(x)["y"], rtol=2e-3)


def test_a_failure_that_remains_names_the_first_layer_that_diverges(build, monkeypatch):
    monkeypatch.setattr(source, "sensitive_layers", lambda *_: [])
    with pytest.raises(VerificationError, match=r"first layer that diverges in FP16 is second .* overflows"):
        build(overflowing(), verify=True)


def test_the_search_keeps_few_layers_and_runs_the_model_few_times():
    errors, trials = dict.fromkeys(map(str, range(50)), 0.03) | {"7": 0.9, "31": 0.6}, []

    def error(layers):
        trials.append(layers)
        return np.hypot.reduce([errors[name] for name in layers])

    found = sensitive_layers(list(errors), error)
    assert {"7", "31"} <= set(found) and len(found) <= 8 and len(trials) <= 17
    assert sensitive_layers(["0", "1"], error) == []


@pytest.mark.gpu
def test_a_failed_checkpoint_build_names_it_too_and_on_a_gpu():
    weights = {key: x.astype(np.float32) for key, x in load_file(shapes.WEIGHTS).items()}
    for key in ("model.3.bn.weight", "model.3.bn.bias"):
        weights[key] *= 3e4
    weights["model.4.cv1.conv.weight"] /= 3e4
    with pytest.raises(VerificationError, match=r"first layer that diverges in FP16 is model\.3\b"):
        trtbuild.build(weights, **shapes.OPTIONS)


def queries(second_filter):
    """Its boxes follow the difference of two convolutions."""
    text = """(float[1,3,32,32] x) => (float[1,4,5] logits, float[1,4,4] boxes) {
        a = Conv<strides=[16,16]>(x, w)  b = Conv<strides=[16,16]>(x, v)  gap = Sub(a, b)
        boxes = Reshape(gap, table)  rows = Reshape(a, table)  logits = MatMul(rows, m)
    }"""
    first = np.ones((4, 3, 1, 1), np.float32)
    return model(text, w=first, v=first * np.float32(second_filter), table=np.int64([1, 4, 4]))


@pytest.mark.parametrize(("options", "dtype"), [({"head": "detr"}, "FLOAT"), ({}, "HALF")])
def test_only_detr_keeps_its_convolutions_in_fp32(network_of, build, options, dtype):
    network = network_of(queries(0.9), target="sm75", **options)
    assert dtypes_of(network, "CONVOLUTION") == [dtype] * 2
    assert dtypes_of(network, "MATRIX_MULTIPLY") == ["HALF"]
    notes = build(queries(0.9), **options).manifest.notes
    assert any("convolutions stay in FP32" in note for note in notes) == (dtype == "FLOAT")


def test_detr_is_verified_in_tf32_and_passes_because_its_convolutions_are_split(build, monkeypatch):
    manifest = build(queries(0.9999), head="detr", verify=True).manifest
    assert manifest.verification.status == "passed" and manifest.self_check
    assert "the 2 that matter most" in manifest.notes[-1] and "TF32" in manifest.verification.notes[1]
    monkeypatch.setattr(source, "split_products", lambda *_: 0)
    with pytest.raises(VerificationError, match="boxes: RMS error"):
        build(queries(0.9999), head="detr", verify=True)


def test_a_split_convolution_keeps_its_digits_in_tf32_and_only_the_large_maps_pay(network_of):
    text = """(float[1,3,32,32] x) => (float[1,4,5] logits, float[1,4,4] boxes, float[1,4,16,16] early) {
        early = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w, b)  late = Conv<strides=[16,16]>(early, v)
        boxes = Reshape(late, table)  logits = MatMul(boxes, m)
    }"""
    made = model(text, b=draw(4), v=draw(16, 4, 1, 1), table=np.int64([1, 4, 4]))
    split, plain = (
        network_of(made, head="detr", precision="fp32", nms="none", target=target)
        for target in ("sm89", "sm75")
    )
    assert [len(dtypes_of(network, "CONVOLUTION")) for network in (split, plain)] == [4, 2]

    def error(network, x):
        exact = ReadBack(plain).infer({"x": x})["early"]
        return np.abs(ReadBack(network, TF32_LAYERS).infer({"x": x})["early"] - exact).max() / exact.std()

    x = draw(1, 3, 32, 32)
    assert error(split, x) < 1e-5 and error(plain, x) > 3e-4
    assert error(split, x * 1e6) < 3e-3  # beyond FP16's range, it is as good as TF32


def test_detrs_attention_scores_keep_their_digits_in_fp16_and_tf32(network_of):
    text = """(float[1,3,32,32] x) => (float[1,4,5] logits, float[1,4,4] boxes) {
        few = MaxPool<kernel_shape=[1,1], strides=[16,16]>(x)  c = Conv(few, w)
        rows = Reshape(c, table)  keys = Transpose<perm=[0,2,1]>(rows)
        scores = MatMul(rows, keys)  boxes = Softmax(scores)  logits = MatMul(boxes, m)
    }"""
    made = model(text, w=10 + draw(4, 3, 1, 1) / 100, table=np.int64([1, 4, 4]))
    x = {"x": draw(1, 3, 32, 32)}
    exact = ReadBack(network_of(made, precision="fp32")).infer(x)["boxes"]
    kept, halved = (network_of(made, **options) for options in ({"head": "detr", "nms": "none"}, {}))
    assert np.abs(ReadBack(kept, TF32_LAYERS).infer(x)["boxes"] - exact).max() < 1e-3
    assert np.abs(ReadBack(halved).infer(x)["boxes"] - exact).max() > 1e-2


def test_torchs_guard_in_attention_builds_and_a_masked_row_is_still_zero(network_of, tmp_path):
    made = model(
        """(float[1,2,64,32] q, float[1,2,32,64] k, float[1,2,64,32] v, float[64,64] mask) => (float[1,2,64,32] y) {
            scores = MatMul(q, k)
            masked = Add(scores, mask)
            weights = Softmax<axis=-1>(masked)
            bad = IsNaN(weights)
            guarded = Where(bad, zero, weights)
            mixed = MatMul(guarded, v)
            y = Relu(mixed)
        }""",
        zero=np.float32(0),
    )
    inputs = {"q": draw(1, 2, 64, 32), "k": draw(1, 2, 32, 64), "v": draw(1, 2, 64, 32), "mask": draw(64, 64)}
    inputs["mask"][3] = -np.inf
    q, k, v, mask = map(torch.from_numpy, inputs.values())
    expected = functional.scaled_dot_product_attention(q, k.mT, v, mask, scale=1)
    assert not expected[:, :, 3].any()
    np.testing.assert_allclose(ReadBack(network_of(made)).infer(inputs)["y"], expected, atol=5e-3)
    assert trtbuild.build(tmp_path / "net.onnx", verify=False).plan
