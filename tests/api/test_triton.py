"""No `tensorrt` plan builds without a GPU, so these export RTX bundles whose manifests are relabelled."""

import json
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton
from typer.main import get_command
from typer.testing import CliRunner

import trtbuild
from tests.release.answers import ARCHIVE, RELEASES
from tests.support import shapes
from trtbuild import InputError
from trtbuild.builder.exports.triton import repository
from trtbuild.builder.frontends.rebuild import inherit
from trtbuild.builder.graph.types import DTYPES
from trtbuild.core.bundle.files import describe_file, read_manifest
from trtbuild.core.bundle.manifest import TensorInfo
from trtbuild.core.bundle.options import BuildOptions
from trtbuild_api.cli import app

HOSTILE = 'a"} backend: "python\\ # é猫\n\x007'


@pytest.fixture(scope="module")
def detector():
    return trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS, max_batch=4, min_size=64, verify=False)


@pytest.fixture
def export(detector, tmp_path):
    """Exports `bundle` with its manifest changed, and returns what the command printed."""

    def run(*flags, bundle=detector, folder="net.trt", **changes):
        changes = {"flavor": "tensorrt", "targets": ("sm89",), "tensorrt_version": "10.13.3.9"} | changes
        path = replace(bundle, manifest=bundle.manifest.model_copy(update=changes)).save(tmp_path / folder)
        return invoke(path, tmp_path / "models", *flags)

    return run


@pytest.fixture
def net(tmp_path):
    return tmp_path / "models/net"


def invoke(*arguments):
    done = CliRunner().invoke(app, ["export-triton", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def config_of(model):
    return text_format.Parse((model / "config.pbtxt").read_text(), triton.ModelConfig())


def described(tensors):
    return {x.name: (triton.DataType.Name(x.data_type), list(x.dims)) for x in tensors}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tensor(name, low, high=None, dtype="float32"):
    return TensorInfo.spanning(name, dtype, low, high or low, high or low)


def reduction(axis):
    node = {"op": "reduce_sum", "inputs": ["x"], "outputs": ["y"], "attrs": {"axis": axis}}
    document = {"format": 1, "inputs": [{"name": "x", "shape": [-1, 6]}], "nodes": [node], "outputs": ["y"]}
    return trtbuild.build(document, max_batch=8, verify=False)


def test_a_detector(export, detector, net):
    done = export(plugins=("EfficientNMS_TRT",))
    config = config_of(net)
    assert (config.platform, config.max_batch_size) == ("tensorrt_plan", 4)
    assert config.HasField("dynamic_batching")
    assert described(config.input) == {"images": ("TYPE_FP32", [3, -1, -1])}
    assert described(config.output) == {
        "num_dets": ("TYPE_INT32", [1]),
        "bboxes": ("TYPE_FP32", [300, 4]),
        "scores": ("TYPE_FP32", [300]),
        "labels": ("TYPE_INT32", [300]),
    }
    assert not any(y.label_filename or y.HasField("reshape") for y in config.output)
    assert json.loads(config.parameters["names"].string_value) == list(shapes.NAMES)
    assert json.loads(config.parameters["letterbox"].string_value)["divide_by"] == 255
    assert (net / "labels.txt").read_text().splitlines() == list(shapes.NAMES)
    plan = net / "1" / config.cc_model_filenames["8.9"]
    assert plan.read_bytes() == detector.plan
    assert done.stdout == f"{plan}\n"
    assert "TensorRT 10.13.3.9" in done.stderr
    assert "Triton runs no self-check" in done.stderr
    assert "This plan is unverified" in done.stderr


def test_rows_that_affect_each_other_are_never_batched(export, net):
    export(bundle=reduction(axis=0))
    config = config_of(net)
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (0, False)
    assert (list(config.input[0].dims), list(config.output[0].dims)) == ([-1, 6], [6])
    assert not config.parameters
    assert not (net / "labels.txt").exists()


@pytest.mark.parametrize(("batchable", "dims"), [(True, [1]), (False, [-1])])
def test_a_tensor_with_only_a_batch_axis(export, net, batchable, dims):
    export(inputs=(tensor("x", (1,), (4,)),), outputs=(tensor("y", (1,), (4,)),), batchable=batchable)
    config = config_of(net)
    for x in (*config.input, *config.output):
        assert (list(x.dims), x.HasField("reshape"), list(x.reshape.shape)) == (dims, batchable, [])


@pytest.mark.parametrize("shape", [(), (2, 0)])
def test_a_shape_that_triton_cannot_describe_is_refused(export, net, shape):
    with pytest.raises(InputError, match=r"output 'y' .* no scalar or empty tensor"):
        export(outputs=(tensor("y", shape),), batchable=False)
    assert not net.parent.exists()


def test_every_dtype(export, net):
    export(inputs=tuple(tensor(dtype, (2,), dtype=dtype) for dtype in DTYPES), batchable=False)
    assert {name: kind for name, (kind, _) in described(config_of(net).input).items()} == {
        "float32": "TYPE_FP32",
        "float16": "TYPE_FP16",
        "int32": "TYPE_INT32",
        "int64": "TYPE_INT64",
        "uint8": "TYPE_UINT8",
        "bool": "TYPE_BOOL",
    }


@pytest.mark.parametrize(
    ("most", "batchable", "labels"), [(4, True, "labels.txt"), (1, False, "labels.txt"), (4, False, "")]
)
def test_a_classifier_has_labels_where_triton_ranks_one_row(export, net, most, batchable, labels):
    export(task="classify", outputs=(tensor("probabilities", (1, 3), (most, 3)),), batchable=batchable)
    assert config_of(net).output[0].label_filename == labels


def test_names_stay_text(export, net):
    names = (HOSTILE, "", "c\r\u2028d", "猫")
    export(names=names, outputs=(tensor(HOSTILE, (1, 2), (4, 2)),))
    config = config_of(net)
    assert (config.output[0].name, config.backend) == (HOSTILE, "")
    assert tuple(json.loads(config.parameters["names"].string_value)) == names
    assert (net / "labels.txt").read_text("utf-8").splitlines()[1:] == ["", r"c\r\u2028d", "猫"]


@pytest.mark.parametrize("name", ["", "..", "../up", "a/b", ".hidden", "a\n", HOSTILE])
def test_a_model_name_is_one_plain_folder(export, net, name):
    with pytest.raises(InputError, match="cannot name a model"):
        export("--name", name)
    assert not net.parent.exists()


def test_versions_and_gpus_are_added_to_an_edited_config(export, net):
    export()
    edited = (net / "config.pbtxt").read_text() + "instance_group { count: 2 }\n# model.sm120.plan is next"
    (net / "config.pbtxt").write_text(edited)
    first = contents(net / "1")
    assert "no plan for" not in export("--version", 1, targets=("sm120",)).stderr
    assert "Version 2 has no plan for sm120" in export().stderr
    export("--version", 9)
    assert "highest version, 9" in export("--version", 3).stderr
    assert export().stdout == f"{net}/10/model.sm89.plan\n"

    assert first.items() < contents(net / "1").items()
    assert (net / "config.pbtxt").read_text().startswith(edited)
    config = config_of(net)
    assert dict(config.cc_model_filenames) == {"8.9": "model.sm89.plan", "12.0": "model.sm120.plan"}
    assert all((net / "1" / name).is_file() for name in config.cc_model_filenames.values())


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_version_joins_one_that_a_release_exported(export, net, release, tmp_path):
    shutil.unpack_archive(release / ARCHIVE, tmp_path / "release", filter="data")
    stored = tmp_path / "release/bundles/detector"
    export(bundle=trtbuild.Bundle.open(stored))
    as_released = json.loads((stored / "manifest.json").read_bytes()) | {"targets": ["sm89"]}
    (net / "1/model.sm89.json").write_text(json.dumps(as_released))
    export(bundle=trtbuild.build(stored, target="sm89", verify=False))
    assert json.loads((net / "2/model.sm89.json").read_bytes())["format"] > as_released["format"]


def test_exports_at_once_each_get_a_version(export, net, tmp_path):
    export()
    with ThreadPoolExecutor(4) as pool:
        added = pool.map(
            lambda _: repository.export_to_triton(tmp_path / "net.trt", net.parent, "net", None), range(4)
        )
    assert sorted(exported.path.parent.name for exported in added) == ["2", "3", "4", "5"]


def test_what_does_not_fit_a_model_changes_nothing(export, detector, net):
    export()
    before = contents(net)
    files = detector.manifest.files | {"graph.safetensors": describe_file(b"other")}
    retrained = replace(detector, source=b"other")
    for phrase, flags, changes in [
        ("exists", ["--version", 1], {}),
        ("other weights", ["--version", 1], {"bundle": retrained, "files": files, "targets": ("sm90",)}),
        ("its class names", [], {"names": ("x", "y", "z")}),
        ("its batching and inputs and outputs", [], {"batchable": False}),
    ]:
        with pytest.raises(InputError, match=phrase):
            export(*flags, **changes)
    export("--name", "other", names=("x", "y", "z"))
    assert contents(net) == before
    assert export(bundle=retrained, files=files).stdout == f"{net}/2/model.sm89.plan\n"


@pytest.mark.parametrize("file", ["config.pbtxt", "labels.txt", "1/model.onnx"])
def test_someone_elses_model_is_left_alone(export, net, file):
    (net / file).parent.mkdir(parents=True)
    (net / file).write_bytes(b"mine")
    with pytest.raises(InputError, match="--name"):
        export()
    assert contents(net) == {net / file: b"mine"}


def test_a_repository_that_cannot_be_one(export, tmp_path):
    (tmp_path / "models").touch()
    with pytest.raises(InputError, match="Cannot write"):
        export()
    with pytest.raises(InputError, match="inside the bundle"):
        invoke(tmp_path / "net.trt", tmp_path / "net.trt")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"flavor": "rtx"}, "only in TensorRT-RTX"),
        (
            {"plugins": ("EfficientNMS_TRT", "Raster"), "requested": {"nms": "efficient"}},
            r"plugins \(Raster\)",
        ),
        ({"targets": ("../sm89",)}, "one kind of GPU"),
    ],
)
def test_a_plan_that_cannot_load_is_refused_with_its_rebuild(export, net, tmp_path, changes, cause):
    folder = tmp_path / "it's $(a) net.trt"
    (tmp_path / "it's $(a) net-triton.trt").mkdir()
    with pytest.raises(InputError, match=cause) as refusal:
        export("--name", "net", folder=folder.name, **changes)
    assert not net.parent.exists()

    program, command, *arguments = shlex.split(str(refusal.value).splitlines()[-1])
    given = get_command(app).commands[command].make_context(command, arguments).params
    assert (program, str(given["model"])) == ("trtbuild", str(folder))
    assert str(given["output"]) == str(tmp_path / "it's $(a) net-triton-2.trt")
    flags = {name: given[name] for name in BuildOptions.model_fields}
    options = inherit(read_manifest(folder), BuildOptions.parse(flags))
    assert (options.flavor, options.plugins) == ("tensorrt", "off")
