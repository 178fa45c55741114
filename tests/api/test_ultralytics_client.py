"""Ultralytics' own client, unmodified, against its own answers from the checkpoint."""

import ast
import shutil

import numpy as np
import pytest

import trtbuild
from tests.release.answers import ARCHIVE, RELEASES
from tests.support import shapes
from tests.support.detections import rows
from tests.support.invented import PICTURES, SIZE, invent
from tests.support.server import Server
from trtbuild.builder.exports.triton.config import config_text
from trtbuild.runtime.ultralytics import added_outputs, metadata_parameter

triton = pytest.importorskip("tritonclient.http")
pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]
IMAGES = [np.ascontiguousarray(image[..., ::-1]) for image in PICTURES]
FP32 = {"precision": "fp32", "verify": False}
QUIET = {"verbose": False, "device": "cpu"}
NAMES = ("'}, 'stride': __import__('os').abort(), 'x': {'", 'a\\"\n\0', "猫\u2028")
QUICK = {
    "pose": ("yolov8n-pose", {"names": NAMES, "max_batch": 2}),
    "obb": ("yolov8n-obb", {"nms": "kernel"}),
    "segment": ("yolo11n-seg", {}),
    "classify": ("yolov8n-cls", {}),
    "obb-rows": ("yolo26n-obb", {"head": "one2one", "nms": "kernel"}),
}
OTHERS = {
    "detect": ("yolo26n", {"head": "one2many"}),
    "detect-rows": ("yolov10n", {"head": "one2one"}),
    "segment-rows": ("yolo26n-seg", {"head": "one2one"}),
    "pose-rows": ("yolo26n-pose", {"head": "one2one", "nms": "none"}),
    "pose-none": ("yolov8n-pose", {"nms": "none"}),
    "obb-none": ("yolov8n-obb", {"nms": "none"}),
    "segment-none": ("yolov8n-seg", {"nms": "none"}),
    "segment-onnx": ("yolov8n-seg", {}),
    "obb-rows-onnx": ("yolo26n-obb", {}),
    "pose-kernel-onnx": ("yolov8n-pose", {"nms": "kernel"}),
    "classify-onnx": ("yolov8n-cls", {}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ultralytics")


@pytest.fixture(scope="module")
def checkpoints(ultralytics, folder, full):
    paths = {}
    for name, (config, options) in (QUICK | OTHERS if full else QUICK).items():
        source = paths[name] = invent(f"{config}.yaml", folder)
        if name.endswith("onnx"):
            source = ultralytics.YOLO(source).export(format="onnx", imgsz=SIZE, nms=_nms(name), max_det=400)
        trtbuild.build(source, size=SIZE, **FP32, **options).save(folder / f"{name}.trt")
    return paths


@pytest.fixture(scope="module")
def server(checkpoints, folder):
    for release in RELEASES:
        shutil.unpack_archive(release / ARCHIVE, folder / release.name, filter="data")
        (stored,) = (folder / release.name).glob("**/detector*/manifest.json")
        (folder / f"v{release.name}.trt").symlink_to(stored.parent)
    with Server(folder, *folder.glob("*.trt"), grpc_port=0) as running:
        yield running


def _nms(name):
    return False if "rows" in name else None


def assert_same(found, expected):
    assert any(map(len, expected)), "two empty lists prove nothing"
    for ours, theirs in zip(found, expected, strict=True):
        if theirs.probs is not None:
            np.testing.assert_allclose(ours.probs.data, theirs.probs.data, atol=1e-4)
            continue
        own, other = ((x.boxes if x.obb is None else x.obb).data.numpy() for x in (ours, theirs))
        assert len(own) == len(other)
        if not len(own):
            continue
        partners = np.abs(own[None] - other[:, None]).sum(axis=2).argmin(axis=1)  # close scores may swap
        np.testing.assert_allclose(own[partners, :4], other[:, :4], atol=0.05)
        np.testing.assert_allclose(own[partners, 4:], other[:, 4:], atol=5e-4)
        if theirs.keypoints is not None:
            np.testing.assert_allclose(ours.keypoints.data[partners], theirs.keypoints.data, atol=0.05)
        if theirs.masks is not None:
            assert (ours.masks.data[partners] != theirs.masks.data).sum() <= 1e-3 * theirs.masks.data.sum()


@pytest.mark.parametrize("name", QUICK | OTHERS)
def test_every_task_at_any_thresholds(ultralytics, server, checkpoints, name):
    if name not in checkpoints:
        pytest.skip("only with --full")
    remote = ultralytics.YOLO(f"{server.url}/{name}", task=name.partition("-")[0])
    local = ultralytics.YOLO(checkpoints[name])
    for asked in ({"conf": 0.18}, {"conf": 0.12, "iou": 0.3, "max_det": 400}):
        expected = local.predict(IMAGES, imgsz=SIZE, rect=False, nms=_nms(name), **asked, **QUIET)
        assert_same(found := remote.predict(IMAGES, **asked, **QUIET), expected)
    assert found[0].names == (dict(enumerate(NAMES)) if name == "pose" else local.names)


@pytest.mark.parametrize("name", ["pose", "segment"])
def test_over_grpc(ultralytics, server, checkpoints, name):
    remote = ultralytics.YOLO(f"grpc://{server.grpc_address}/{name}", task=name)
    local = ultralytics.YOLO(checkpoints[name])
    expected = local.predict(IMAGES, imgsz=SIZE, rect=False, conf=0.18, **QUIET)
    assert_same(found := remote.predict(IMAGES, conf=0.18, **QUIET), expected)
    assert found[0].names == (dict(enumerate(NAMES)) if name == "pose" else local.names)


@pytest.mark.parametrize("name", ["yolov8n", "yolov8n-seg", "yolo26n-1class", "yolo11n-cls-7class"])
def test_a_default_build_of_a_real_checkpoint(ultralytics, data, coco, tmp_path, name, full):
    if name != "yolov8n" and not full:
        pytest.skip("only with --full")
    local, photos = ultralytics.YOLO(path := data / f"weights/{name}.pt"), coco[22:24]
    with Server(tmp_path, trtbuild.build(path, verify=False).save(tmp_path / "best.trt")) as server:
        remote = ultralytics.YOLO(f"{server.url}/best", task=local.task)
        for asked in (
            {"conf": 0.001 if "1class" in name else 0.25},
            {"conf": 0.001, "iou": 0.45, "max_det": 20},
        ):
            found = remote.predict(photos, **asked, **QUIET)
            assert_same(found, local.predict(photos, rect=False, **asked, **QUIET))
    assert found[0].names == local.names


@pytest.mark.parametrize("name", ["segment", "obb"])
def test_other_clients_get_the_same_outputs_as_ever(server, folder, name):
    images = np.random.default_rng(0).random((1, 3, *SIZE), np.float32)
    with trtbuild.load(folder / f"{name}.trt", "cpu") as model:
        expected = model.infer({"images": images})
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        sent = [triton.InferInput("images", images.shape, "FP32").set_data_from_numpy(images)]
        assert [y["name"] for y in client.infer(name, sent).get_response()["outputs"]] == list(expected)
        offered = client.get_model_metadata(name)["outputs"]
        assert [y["name"] for y in offered] == [y["name"] for y in client.get_model_config(name)["output"]]
        answer = client.infer(name, sent, outputs=[triton.InferRequestedOutput(y["name"]) for y in offered])
        with pytest.raises(triton.InferenceServerException, match=r"'\+tail' is not an output.*\+head"):
            client.infer(name, sent, outputs=[triton.InferRequestedOutput("+tail")])
    for y in offered:
        assert all(
            told in (-1, n) for told, n in zip(y["shape"], answer.as_numpy(y["name"]).shape, strict=True)
        )
    for output, values in expected.items():
        np.testing.assert_allclose(answer.as_numpy(output), values, atol=1e-4)


def test_stored_bundles_answer_or_say_how_to_rebuild(ultralytics, server, folder):
    with pytest.raises(ValueError, match=r"no head plan.*--nms auto -o NEW"):
        ultralytics.YOLO(f"{server.url}/v0.1.0", task="detect").predict(IMAGES, **QUIET)
    (found,) = ultralytics.YOLO(f"{server.url}/v0.2.0", task="detect").predict(IMAGES[0], conf=0.1, **QUIET)
    with trtbuild.load(folder / "v0.2.0.trt", "cpu") as model:
        (expected,) = model.predict(PICTURES[0], conf=0.1, iou=0.7, max_det=300)
    assert len(expected)
    np.testing.assert_allclose(found.boxes.data, rows(expected), atol=0.05)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"layout": "NHWC", "divide_by": 1}, "Build it with input=float32."),
        ({"fit": "stretch"}, "another fit."),
        ({"channels": "BGR", "divide_by": 1, "fill": 0}, "another channels, divide_by, fill."),
        ({"mean": (0.5, 0.5, 0.5)}, "another mean."),
    ],
)
def test_images_that_the_client_would_prepare_wrongly_are_refused(bundle, change, reason):
    manifest = bundle.manifest.model_copy(
        update={"letterbox": bundle.manifest.letterbox.model_copy(update=change)}
    )
    (stride,) = ast.literal_eval(metadata_parameter(manifest, adds_outputs=True)).values()
    assert reason in stride and len(repr(stride)) <= 200 and not added_outputs(manifest)


def test_a_classifier_with_a_margin_around_its_crop_is_refused(checkpoints, folder):
    manifest = trtbuild.Bundle.open(folder / "classify.trt").manifest
    assert "imgsz" in config_text(manifest)
    zoomed = manifest.letterbox.model_copy(update={"zoom": (1.14, 1.14)})
    assert "another zoom" in metadata_parameter(
        manifest.model_copy(update={"letterbox": zoomed}), adds_outputs=True
    )


def test_an_export_to_triton_sends_the_client_here(bundle):
    assert "Serve the bundle with `trtbuild serve`" in config_text(bundle.manifest)


def test_on_a_gpu_and_with_keys(ultralytics, simulated, tmp_path):
    square = shapes.scene(0, 200, 200)[0]
    path = trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS, verify=False).save(tmp_path / "yard.trt")
    with Server(tmp_path, path) as server:
        remote = ultralytics.YOLO(f"{server.url}/yard", task="detect")
        (found,) = remote.predict(np.ascontiguousarray(square[..., ::-1]), conf=0.1, iou=0.4, **QUIET)
        assert server.http.get("/healthz").json()["device"] == "cuda:0"
    with trtbuild.load(path, "cuda") as model:
        (expected,) = model.predict(square, conf=0.1, iou=0.4)
    assert len(expected)
    np.testing.assert_allclose(found.boxes.data, rows(expected), atol=0.05)
    with (
        Server(tmp_path, path, api_keys="secret", device="cpu") as server,
        pytest.raises(triton.InferenceServerException, match="API key is missing"),
    ):
        ultralytics.YOLO(f"{server.url}/yard", task="detect").predict(IMAGES[0], **QUIET)
