"""Real graphs, inputs and outputs, and files that must be refused."""

import random
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest

import trtbuild
from tests.support.graphdefs import Frozen, weights
from tests.support.graphs import read
from tests.support.networks import run_engine, run_reference
from tests.support.server import Server
from trtbuild.builder.frontends.checkpoints.containers import is_frozen_graph
from trtbuild.builder.passes.pipeline import for_tensorrt
from trtbuild.core.errors import InputError, LimitError

MODELS = {
    "FSRCNN-small_x2": ("IteratorGetNext", "NCHW_output"),
    "FSRCNN_x3": ("IteratorGetNext", "NCHW_output"),
    "mobile": ("x", "Identity"),
    "unet": ("x", "Identity"),
}


def sample(data, name):
    stem = data / "tensorflow" / name
    return stem.with_name(f"{name}_net.pb"), np.load(f"{stem}_in.npy"), np.load(f"{stem}_out.npy")


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("name", MODELS)
def test_real_graphs_match_tensorflow(name, data, run_network):
    (path, x, expected), (first, last) = sample(data, name), MODELS[name]
    source = read(path, shapes={first: x.shape})
    for run, graph in (
        (run_reference, source.graph),
        (run_network, for_tensorrt(source.graph, source.options)),
    ):
        (outputs,) = run(graph, {first: x})
        assert list(outputs) == [last]
        assert relative_error(outputs[last], expected) <= (1e-2 if run is run_engine else 1e-4)  # TF32


def test_real_graphs_build_and_run_over_http(data, tmp_path, full):
    with Server(tmp_path) as server:
        for name, (first, last) in MODELS.items():
            path, x, expected = sample(data, name)
            shapes = f"{first}:{'x'.join(map(str, x.shape))}"
            (engine,) = server.build(path, shapes=shapes, precision="fp32", verify=full)["engine_ids"]
            tensor = {"name": first, "shape": x.shape, "datatype": "FP32", "data": x.tolist()}
            (y,) = server.http.post(f"/v2/models/{engine}/infer", json={"inputs": [tensor]}).json()["outputs"]
            assert y["name"] == last
            assert relative_error(np.reshape(y["data"], y["shape"]), expected) <= 1e-4


def test_bytes_in_and_fp16_verify(tmp_path):
    tf = Frozen((-1, -1, -1, 3), "uint8")
    y = tf.RealDiv(tf.ResizeBilinear("x", tf.Mul(tf.sides("x"), 2), half_pixel_centers=True), 255.0)
    tf.BiasAdd(tf.conv(y, weights(3, 3, 3, 2)), weights(2), name="y")
    manifest = trtbuild.build(tf.save(tmp_path), size=8, precision="fp16").manifest
    assert [(x.name, x.dtype) for x in manifest.inputs + manifest.outputs] == [
        ("x", "uint8"),
        ("y", "float32"),
    ]
    assert manifest.verification.status == "passed"


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("tensor_content", [1.5, -3.140625, 2.0**100, 2.0**-100]),
        ("half_val", [1.5, -3.140625, *[2.0**100] * 2]),
    ],
)
def test_bfloat16_becomes_float32_exactly(field, expected, tmp_path):
    bits, bfloat16 = np.array([0x3FC0, 0xC049, 0x7180, 0x0D80], "<u2"), 14
    tf = Frozen((1, 4))
    tf.attrs("dtype").type = bfloat16
    factors = tf.Const()
    tensor = tf.attrs("value").tensor
    tensor.dtype = bfloat16
    tensor.tensor_shape.dim.add(size=4)
    if field == "half_val":
        tensor.half_val.extend(bits[:3].tolist())  # the last one repeats
    else:
        tensor.tensor_content = bits.tobytes()
    tf.Mul("x", factors, name="y")
    graph = read(tf.save(tmp_path)).graph
    (outputs,) = run_reference(graph, {"x": np.ones((1, 4), np.float32)})
    assert (graph.inputs["x"].dtype, outputs["y"].dtype) == ("float32", np.float32)
    assert outputs["y"].tolist() == [expected]


def small(shape=(-1, -1, -1, 4)):
    tf = Frozen(shape)
    tf.Relu(tf.conv("x", weights(3, 3, 4, 2), name="conv"), name="y")
    return tf


@pytest.mark.parametrize(
    ("declared", "options", "shape"),
    [
        ((-1, 5, 6, 4), {}, (1, 5, 6, 4)),
        ((-1, 5, 6, 4), {"max_batch": 3}, (-1, 5, 6, 4)),
        ((1, 5, 6, 4), {"size": 9}, (1, 9, 9, 4)),
        (None, {"size": "7x9"}, (1, 7, 9, 4)),
        ((), {"shapes": "x:0:2x4..9x6x4"}, (2, -1, 6, 4)),
    ],
)
def test_options_fill_unknown_sizes(declared, options, shape, tmp_path):
    assert read(small(declared).save(tmp_path), **options).graph.inputs["x"].shape == shape


def test_leftovers_are_neither_inputs_nor_outputs(tmp_path):
    tf = small()
    tf.NoOp("^" + tf.Identity(1.0))
    tf.Neg(2.0)
    tf.Placeholder()
    tf.Identity("y")
    tf.Identity(tf.IdentityN("y", "x"), name="result")
    graph = read(tf.save(tmp_path), size=4).graph
    assert (list(graph.inputs), list(graph.outputs)) == (["x"], ["result"])


def test_inputs_and_outputs_cut_off_what_is_unsupported(tmp_path):
    tf = Frozen(None)
    tf.Mystery(tf.Split(1, tf.DecodeJpeg("x", name="pixels"), num_split=2, name="halves"))
    tf.DecodeJpeg("x")
    with pytest.raises(
        InputError, match=r"(?s)not supported.*'DecodeJpeg' at pixels and 1 more.*'Mystery' at"
    ):
        read(tf.save(tmp_path))
    graph = read(tf.save(tmp_path), inputs=["pixels:0"], outputs=["halves:1"], shapes="pixels:1x2").graph
    assert run_reference(graph, {"pixels": np.float32([[3, 4]])})[0]["halves:1"].tolist() == [[4]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"1x\?x\?x4. Give them, as in size=224 or shapes=x:1x224x224x4"),
        ({"shapes": "x:1x4"}, "gives x 2 axes, and it has 4"),
        ({"shapes": "y:1x4"}, "shapes names y, and the inputs are x"),
        ({"shapes": "x:1x4,x:0:1x4"}, "twice"),
        ({"outputs": ["conf"]}, "no node 'conf'. Did you mean 'conv'"),
        ({"outputs": ["y:1"], "size": 4}, "no output 1"),
        ({"inputs": ["y"], "outputs": ["conv"]}, "not computed from y"),
        ({"family": "yolov8"}, "family: a TensorFlow graph"),
    ],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(small().save(tmp_path), **options)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda tf: tf.Relu(tf.AddV2("x", "b", name="a"), name="b"), "cycle: a <- b <- a"),
        (lambda tf: tf.Relu("gone"), "reads 'gone', which is not in the graph: the file is truncated"),
        (lambda tf: tf.Relu("x", name="x"), "used twice"),
        (lambda tf: tf.AddV2("x", tf.ReadVariableOp(tf.VarHandleOp())), "not frozen"),
        (lambda tf: tf.Relu("x", "x", name="y"), r"y \(Relu\): it cannot take 2 inputs"),
        (lambda tf: tf.conv("x", weights(1, 1, 3, 2), name="y"), r"^y \(Conv2D\): the filter's 3 channels"),
        (lambda tf: tf.conv("x", weights(1, 1, 4, 2), padding="FULL"), "padding is 'FULL'"),
        (lambda tf: tf.Reshape("x", tf.Cast("x", DstT=np.dtype("int32"))), "not from an input's values"),
    ],
)
def test_bad_graphs(write, message, tmp_path):
    write(tf := Frozen((1, 2, 2, 4)))
    with pytest.raises(InputError, match=message):
        read(tf.save(tmp_path))


@pytest.mark.parametrize(
    "huge",
    [
        lambda tf: tf.constant(1.0, [1 << 30]),
        lambda tf: tf.Fill([1 << 30], 1.0),
        lambda tf: tf.Range(0.0, 1e9, 1.0),
        lambda tf: tf.Pad([1.0], [[0, 1 << 30]]),
        lambda tf: tf.Mul(tf.Fill([1 << 15, 1], 1.0), tf.Fill([1 << 15], 1.0)),
    ],
)
def test_a_small_file_cannot_ask_for_much_memory(huge, tmp_path):
    tf = Frozen((1,))
    tf.AddV2("x", huge(tf))
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match="over the limit of 256 MiB"):
            read(tf.save(tmp_path))
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (small().proto.SerializeToString()[:-5], "truncated or damaged TensorFlow graph"),
        (b"# A comment\n" + str(small().proto).encode(), "as text.*as_text=False"),
        (b"\x08\x01\x12\x83\x01\n\x05", "SavedModel.*Freeze"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite.*Freeze"),
        (b"\x89HDF\r\n", "Keras.*Freeze"),
    ],
    ids=["truncated", "text", "SavedModel", "Lite", "Keras"],
)
def test_other_files_are_named(content, message, tmp_path):
    (path := tmp_path / "model.pb").write_bytes(content)
    with pytest.raises(InputError, match=message):
        trtbuild.build(path)


@pytest.mark.parametrize(
    ("entry", "message"), [("a/saved_model.pb", "SavedModel"), ("model.weights.h5", "Keras")]
)
def test_archives_are_named(entry, message, tmp_path):
    with zipfile.ZipFile(tmp_path / "model", "w") as archive:
        archive.writestr(entry, "")
    with pytest.raises(InputError, match=f"{message}.*Freeze"):
        read(tmp_path / "model")


def test_a_saved_model_folder_is_named(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(InputError, match=r"SavedModel.*Freeze"):
        trtbuild.build(tmp_path)


def test_a_graph_is_told_by_its_content():
    for length in range(1, 400):  # a first node of 123 bytes starts like JSON: a newline and a brace
        tf = Frozen()
        tf.proto.node[0].name = "n" * length
        assert is_frozen_graph(tf.proto.SerializeToString()[:256]), length
    for head in (b'\n{\n  "format": 1}', b"\n \n {" + b" " * 300, b"\x08\x09\x12\x07pytorch"):
        assert not is_frozen_graph(head[:256])


def test_depth_needs_no_recursion(tmp_path):
    tf, y = Frozen((1,)), "x"
    for _ in range(2 * sys.getrecursionlimit()):
        y = tf.Identity(y)
    tf.proto.node.reverse()
    assert list(read(tf.save(tmp_path)).graph.outputs) == [y]


def test_damage_gives_only_our_errors(tmp_path):
    tf = small((-1, 6, 6, 4))
    tf.Reshape(tf.ResizeBilinear(tf.BiasAdd("y", weights(2)), tf.Mul(tf.sides("x"), 2)), [-1, 4])
    content, draw, refused = tf.proto.SerializeToString(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(content)
        damaged[draw.randrange(len(content))] = draw.choice([0, 1, 2, 127, 255, draw.randrange(256)])
        (tmp_path / "model").write_bytes(damaged)
        try:
            source = read(tmp_path / "model")
            for_tensorrt(source.graph, source.options)
        except InputError:
            refused += 1
    assert 50 < refused < 300
