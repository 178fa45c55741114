import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import trtbuild
from examples import ssd_head, streaming_encoder
from tests.support import shapes
from tests.support.detections import assert_same, rows
from tests.support.graphs import document, node
from tests.support.networks import read_back_model
from tests.support.server import cli
from trtbuild.builder import stages as builder
from trtbuild.builder.frontends.graph_json.ops import OFFERED, json_schema

ROOT = Path(__file__).parents[3]
DETECTOR = ROOT / "examples/shapes/detector.json"
WEIGHTS = {
    "filter": np.ones((3, 3, 4, 2), np.float32),
    "taps": np.ones((2, 2, 3), np.float32),
    "far": np.array([9]),
}
IMAGE = {"x": [1, 8, 8, 4]}
CONV = document(IMAGE, node("Conv2D", "x filter", strides=[1, 2, 2, 1], padding="SAME"))


def conv(op="Conv2D", inputs=IMAGE, **attrs):
    return document(inputs, node(op, "x filter", **{"padding": "VALID"} | attrs))


def prior(**attrs):
    return document(IMAGE, node("PriorBox", "x x", **{"min_sizes": [4]} | attrs))


def raster(*region, shape=(8,)):
    return document({"x": [8]}, node("Raster", "x", shape=shape, regions=[region]))


INVALID = [
    (document(IMAGE, node("Relu", "x")), "unknown op 'Relu'; did you mean 'relu'"),
    (document(IMAGE, node("detect", "x")), "unknown op"),
    (conv(stride=2), "unknown attribute 'stride'"),
    (conv(strides="2"), "attribute strides"),
    (conv(strides=[1, 2**40, 1, 1]), "beyond 32 bits"),
    (document(IMAGE, node("Conv2D", "x filter")), "attribute padding: Field required"),
    (document(IMAGE, node("add", "x")), "takes the inputs a, b, and has 1"),
    (document(IMAGE, node("relu", "x", "y z")), r"makes 1 output\(s\), not 2"),
    (document(IMAGE, node("relu", "z"), node("relu", "y", "z")), "cycle"),
    (document(IMAGE, node("relu", "x"), node("silu", "x")), "defines 'y' again"),
    (document(IMAGE, node("Conv2D", "x filtre", padding="SAME")), "'filtre' is not .* did you mean 'filter'"),
    (document(IMAGE, node("conv", "x x x")), "its bias cannot be computed"),
    (document(IMAGE, node("add", "x taps")), "differ"),
    (document(IMAGE, node("gather", "x far", axis=1)), "out of range"),
    (document(IMAGE, node("upsample", "x", factors=[2**20, 2**20])), r"2\^31 elements"),
    (document({"x": {"shape": [2], "dtype": "uint8"}}, node("Stack", "x")), "cast uint8"),
    (conv(strides=[2, 1, 1, 1]), "batch and channel"),
    (conv(strides=[1, 0, 1, 1]), "at least 1"),
    (conv(dilations=[1, 4, 1, 1]), "does not fit"),
    (conv(padding="EXPLICIT", explicit_paddings=[0, 0, -1, 0, 0, 0, 0, 0]), "negative"),
    (conv(padding="EXPLICIT", explicit_paddings=[0, 0, 0, 0, 0, 0, 1, 0]), "cannot be padded"),
    (conv(inputs={"x": [1, 8, 8, 6]}), "do not divide"),
    (conv(inputs={"x": [1, 8, 8, 12]}), "3 groups do not divide 2"),
    (conv("DepthwiseConv2dNative", {"x": [1, 8, 8, 8]}), "filter has 4 channels"),
    (
        conv(
            "Conv2DBackpropInput",
            {"x": [1, 4, 4, 2]},
            strides=[1, 2, 2, 1],
            padding="SAME",
            input_sizes=[9, 8],
        ),
        r"to \[5, 4\]",
    ),
    (conv("Conv2DBackpropInput", {"x": [1, 4, 4, 2]}, input_sizes=[2, 6, 6, 4]), "the batch 2"),
    (document(IMAGE, node("Dilation2D", "x taps", padding="SAME")), "x has 4 channels, and the filter 3"),
    (document(IMAGE, node("Dilation2D", "x taps", padding="EXPLICIT")), "attribute padding"),
    (document({"x": [8]}, node("TensorAsStrided", "x", sizes=[3], strides=[4])), "0 to 8, out of range"),
    (
        document({"x": [8]}, node("TensorAsStrided", "x", sizes=[3], strides=[-1], storage_offset=5)),
        "negative",
    ),
    (document({"x": [8]}, node("TensorAsStrided", "x", sizes=[3], strides=[])), "differ in length"),
    (
        document({"x": {"shape": [8], "max_shape": [9]}}, node("TensorAsStrided", "x", sizes=[], strides=[])),
        "fixed shape",
    ),
    (raster(1, 0, 0, -1, 0, 0, 0, 1, 1, 1, 3), "reads addresses -1 to 1"),
    (raster(0, 0, 0, 1, 6, 0, 0, 1, 1, 1, 3), "writes addresses 6 to 8"),
    (raster(0, 0, 0, 1, 0, 0, 2, 1, 1, 2, 3), "writes an element twice"),
    (raster(0, 0, 0, 1, 0, 0, 0, 1, 1, -1, -1), "negative size"),
    (raster(0, 1), "11 integers"),
    (document({"x": [4, 3], "n": [1], "m": [1, 2]}, node("PoolingModuleNoProj", "x n m")), r"needs \[1, 3\]"),
    (
        document({"x": [4, 3], "b": [2, 3]}, node("SimpleUpsample", "x b", upsample=3, num_channels=3)),
        r"not \[3, 3\]",
    ),
    (document({"x": [4], "b": [5]}, node("Stack", "x b")), "shapes differ"),
    (document({"x": [4]}, node("Stack", "x", axis=2)), "outside -2 to 1"),
    (prior(min_sizes=[]), "is empty"),
    (prior(max_sizes=[4]), "must exceed"),
    (prior(max_sizes=[5, 6]), "as long as"),
    (prior(aspect_ratios=[0]), "positive"),
    (prior(variances=[0.1, 0.2]), "1 value or 4"),
    (document(IMAGE, node("C2f", "x", prefix="model.2")), "no weight has the prefix 'model.2'"),
]


@pytest.mark.parametrize("graph, message", INVALID, ids=[message for _, message in INVALID])
def test_an_invalid_node_is_named_before_tensorrt_sees_it(graph, message, monkeypatch):
    monkeypatch.setattr(builder, "compile_network", None)
    with pytest.raises(trtbuild.InputError, match=message) as caught:
        trtbuild.build(graph, weights=WEIGHTS)
    assert "node 'y'" in str(caught.value)


@pytest.mark.parametrize(
    "graph, options, message",
    [
        (CONV | {"format": 2}, {}, "format: "),
        (CONV | {"outputs": ["z"]}, {}, "no node makes the output 'z'"),
        (conv(inputs={"x": [1, -1, 8, 4]}), {}, "only the batch"),
        (conv(inputs={"x": [1, 0, 8, 4]}), {}, r"inputs\.0\.shape\.1"),
        (CONV, {"weights": None}, "no weights were given"),
        (CONV, {"weights": {"filter": np.full((3, 3, 4, 2), np.nan)}}, "'filter' contains NaN"),
        (
            CONV,
            {"weights": {"filter": np.full((3, 3, 4, 2), 1e6)}},
            "(?s)beyond FP16.*filter as OIHW reaches",
        ),
        (CONV, {"conf": 0.5, "size": 64}, "conf: only for detectors"),
        (CONV, {"calibration": [b""]}, "calibration image is empty"),
        (conv(inputs={"x": [2, 8, 8, 4]}), {"max_batch": 4}, "needs an input with a batch axis"),
        (shapes.WEIGHTS, {}, "weights goes with graph JSON"),
    ],
    ids=range(11),
)
def test_bad_documents_and_options(graph, options, message):
    with pytest.raises(trtbuild.InputError, match=message):
        trtbuild.build(graph, **{"weights": WEIGHTS} | options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(encoding, tmp_path):
    graph = document({"größe": [2]}, node("silu", "b", "名前"), node("relu", "größe", "b"), outputs=["名前"])
    (tmp_path / "net").write_text("\r\n" + json.dumps(graph, indent=2, ensure_ascii=False), encoding)
    with trtbuild.load(trtbuild.build(tmp_path / "net"), "cpu") as model:
        np.testing.assert_allclose(
            model.infer({"größe": np.float32([-1, 1])})["名前"], [0, 0.731059], atol=1e-6
        )


@pytest.mark.parametrize(
    "text, message",
    [('{"nodes": [],}', "line 1 column"), ('{"a": 1, "a": 2}', "appears twice"), ("[]", "is an object")],
)
def test_bad_json(text, message, tmp_path):
    (tmp_path / "net.json").write_text(text)
    with pytest.raises(trtbuild.InputError, match=message):
        trtbuild.build(tmp_path / "net.json")


def test_command_line_and_rebuilding_with_a_batch(tmp_path):
    (tmp_path / "net.json").write_text(json.dumps(CONV))
    np.savez(tmp_path / "net.npz", **WEIGHTS)
    assert cli("build", "net.json", "--weights", "net.npz", "--no-verify", cwd=tmp_path).stdout == "net.trt\n"
    manifest = trtbuild.build(tmp_path / "net.trt", max_batch=3).manifest
    assert (manifest.task, manifest.outputs[0].max_shape, manifest.plugins) == ("tensors", (3, 4, 4, 2), ())
    assert (manifest.verification.status, manifest.verification.samples) == ("passed", "random tensors")


def test_inputs_that_do_not_fit_together_or_are_out_of_range():
    graph = document(
        {"x": [-1, 2], "b": [-1, 2], "n": [1], "m": [1, 2]},
        node("add", "x b", "s"),
        node("PoolingModuleNoProj", "s n m"),
    )
    model = trtbuild.load(trtbuild.build(graph, max_batch=4), "cpu")
    inputs = {
        name: np.ones(shape, np.float32)
        for name, shape in {"x": (2, 2), "b": (2, 2), "n": 1, "m": (1, 2)}.items()
    }
    with pytest.raises(trtbuild.InputError, match="n must be at least 0"):
        model.infer(inputs | {"n": np.float32([-1])})
    with pytest.raises(trtbuild.InputError, match="node 's'"):
        model.infer(inputs | {"b": np.ones((3, 2), np.float32)})


def test_a_detector_from_blocks_needs_no_python(model):
    bundle = trtbuild.build(DETECTOR, weights=shapes.WEIGHTS, max_batch=2, input="uint8", precision="fp32")
    assert (bundle.manifest.letterbox.size, bundle.manifest.letterbox.stride) == ((160, 160), 32)
    with read_back_model(bundle) as network:
        assert_same(*(rows(m.predict(shapes.scene(0)[0])[0]) for m in (network, model)))
    weights = shapes.state_dict()
    del weights["model.4.cv1.bn.bias"]
    with pytest.raises(trtbuild.InputError, match=r"node 'x4' \(C2f\): model.4.cv1.bn.bias is missing"):
        trtbuild.build(DETECTOR, weights=weights)


def test_the_published_schema_is_current_and_right():
    schema = json.loads((ROOT / "docs/graph.schema.json").read_text())
    assert (
        schema["$defs"]["NodeEntry"]["properties"]["op"]
        == json_schema()["$defs"]["NodeEntry"]["properties"]["op"]
    )
    for graph in (CONV, ssd_head.GRAPH, streaming_encoder.GRAPH, json.loads(DETECTOR.read_text())):
        jsonschema.validate(graph, schema)
    for graph, _ in INVALID[:4]:
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(graph, schema)
    manual = (ROOT / "docs/reference/graph-json.md").read_text()
    assert [op for op in OFFERED if f"`{op}`" not in manual] == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_streaming_example(device):
    assert streaming_encoder.main(device) < (1e-5 if device == "cpu" else 1e-2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ssd_example(device):
    assert ssd_head.main(device) == [6 * 6 * 4, 4 * 10 * 4]
