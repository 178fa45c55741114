import importlib.util

import numpy as np
import onnx
import pytest
from onnx import helper
from safetensors.numpy import save

import trtbuild
from tests.frontends.onnx.models import CNN, model
from trtbuild import InputError
from trtbuild.builder.frontends.read import identify
from trtbuild.runtime.onnx.files import load_model
from trtbuild.runtime.onnx.session import OnnxExecutor

RELU = "(float[2] x) => (float[2] y) { y = Relu(x) }"


def external(location, **entries):
    tensor = onnx.TensorProto(name="e", data_type=1, dims=[2], data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (model(RELU, opset=6), "opset 6, and 7 to"),
        (model(RELU, opset=99), "opset 99, and 7 to"),
        (
            "(float[2,2] x) => (float y) { a = Det(x)  b = custom.Foo(a)  y = Bar(b) }",
            r"(?s)Bar.*Det.*custom\.Foo",
        ),
        ("(float[2] x) => (int64[1,n] y) { y = NonZero(x) }", r"(?s)inputs' values.*NonZero"),
        (
            "(float[1,4,4] b, float[1,1,4] s) => (int64[n,3] y) { y = NonMaxSuppression(b, s) }",
            "(?s)without NMS.*NonMaxSuppression",
        ),
        ("(float[4] x, int64[2] s) => (float[a,b] y) { y = Reshape(x, s) }", r"(?s)inputs' values.*Reshape"),
        ("(double[2] x) => (double[2] y) { y = Relu(x) }", "'x' has the type float64"),
        ("(float[2] x) => (float[2] y) { a = Add(x, y)  y = Relu(a) }", "not valid.*topologically"),
        ("(float[2] x) => (float[2] x) { y = Relu(x) }", "a different name for each"),
        ("(float[2] x) => (float[2] z) { y = Relu(x) }", "'z'"),
        ("(float[2] x, float[3] b) => (float[2] y) { y = Add(x, b) }", r"does not hold for x \[2\], b \[3\]"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_the_cause_is_named(build, made, message):
    with pytest.raises(InputError, match=message):
        build(made)


def test_damaged_names_and_tensors_are_named(build):
    with pytest.raises(InputError, match="not UTF-8"):
        build(model(RELU).SerializeToString().replace(b"custom", b"\xffustom"))
    overfull = model(CNN)
    overfull.graph.initializer[0].raw_data += bytes(4)
    with pytest.raises(InputError, match="not valid"):
        build(overfull, size=8)


def test_every_truncation_is_named(build):
    whole = model(CNN)
    whole.opset_import.pop()
    content = whole.SerializeToString()
    for length in [*range(8, len(content), 37), *range(len(content) - 8, len(content))]:
        with pytest.raises(InputError, match="truncated"):
            build(content[:length], size=8)


def test_other_formats_are_not_taken_for_onnx(tmp_path):
    others = {
        "GraphDef": b"\x0a\x10\x0a\x01x\x12\x0bPlaceholder",
        "SavedModel": b"\x08\x01\x12\x06\x0a\x04\x22\x02ab",
        "safetensors": save({"w": np.zeros(1)}),
        "a long safetensors header": (0x120508).to_bytes(8, "little") + b"{",
    }
    for name, content in others.items():
        (tmp_path / "model.onnx").write_bytes(content)
        assert not identify(tmp_path / "model.onnx").needs_parser, name


def test_without_the_extra_the_error_says_how_to_install_it(build, monkeypatch):
    bundle, find = build(RELU), importlib.util.find_spec
    monkeypatch.setattr(
        "trtbuild.core.install.find_spec", lambda name: None if "onnx" in name else find(name)
    )
    for attempt in (lambda: build(RELU), lambda: trtbuild.load(bundle, "cpu")):
        with pytest.raises(InputError, match=r"pip install 'trtbuild\[onnx\]'"):
            attempt()


def test_external_data_is_found_wherever_a_tensor_can_be():
    tensor = external("data.bin")
    constant = helper.make_node("Constant", [], ["e"], value=tensor)
    inner = onnx.GraphProto(initializer=[tensor])
    places = [
        {"graph": inner},
        {"graph": {"node": [constant]}},
        {"graph": {"sparse_initializer": [{"values": tensor}]}},
        {"graph": {"node": [{"attribute": [{"sparse_tensor": {"indices": tensor}}]}]}},
        {"graph": {"node": [helper.make_node("If", ["c"], ["y"], then_branch=inner)]}},
        {"functions": [{"node": [constant]}]},
        {"functions": [{"attribute_proto": [{"tensors": [tensor]}]}]},
        {"training_info": [{"initialization": inner}]},
    ]
    for place in places:
        made = model(RELU)
        made.MergeFrom(onnx.ModelProto(**place))
        with pytest.raises(InputError, match="external file"):
            load_model(made.SerializeToString())


def test_local_external_data_comes_only_from_the_models_folder(tmp_path):
    def build_with(location, **entries):
        made = model("(float[2] x) => (float[2] y) { y = Add(x, e) }")
        made.graph.initializer.append(external(location, **entries))
        (folder / "net.onnx").write_bytes(made.SerializeToString())
        return trtbuild.build(folder / "net.onnx", verify=False)

    (folder := tmp_path / "model").mkdir()
    for path in (folder / "data.bin", tmp_path / "outside.bin"):
        path.write_bytes(np.float32([1, 2, 3]).tobytes())
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    for location in ("../outside.bin", tmp_path / "outside.bin", "link.bin"):
        with pytest.raises(InputError, match="outside the model's folder"):
            build_with(location)
    for entries, message in [({"length": 16}, "truncated"), ({"offset": "x"}, "cannot be read")]:
        with pytest.raises(InputError, match=message):
            build_with("data.bin", **entries)

    bundle = build_with("data.bin", offset=4)
    (folder / "data.bin").unlink()
    with trtbuild.load(trtbuild.build(bundle, verify=False), "cpu") as loaded:
        assert loaded.infer({"x": np.float32([10, 10])})["y"].tolist() == [12, 13]
    with pytest.raises(InputError, match="which is missing"):
        build_with("data.bin")


def test_a_description_in_latin_1_and_a_stale_shape_are_harmless():
    made = model("(float[2,4] x) => (float[2,5] y) { y = MatMul(x, m) }")
    made.doc_string = "caf#"
    made.graph.value_info.append(helper.make_tensor_value_info("m", onnx.TensorProto.INT64, [9]))
    loaded = load_model(made.SerializeToString().replace(b"caf#", b"caf\xe9"))
    assert OnnxExecutor(loaded).infer({"x": np.ones((2, 4), np.float32)})["y"].shape == (2, 5)


def test_two_initializers_with_one_name_are_refused():
    made = model("(float[2,4] x) => (float[2,5] y) { y = MatMul(x, m) }")
    made.graph.initializer.append(made.graph.initializer[0])
    with pytest.raises(InputError, match="two initializers"):
        load_model(made.SerializeToString())
