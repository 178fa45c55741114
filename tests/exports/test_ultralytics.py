"""`YOLO("best.engine")` on the simulated device, against its own answers from the checkpoint."""

import json
import shutil

import numpy as np
import pytest

import trtbuild
from tests.api.test_ultralytics_client import IMAGES, NAMES, QUIET, assert_same
from tests.exports.support import invoke, torch_on_the_simulated_device
from tests.support import shapes
from tests.support.invented import PICTURES, SIZE, invent

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]
QUICK = {
    "segment": ("yolov8n-seg", {"names": NAMES, "max_batch": 2, "input": "uint8_bgr"}),
    "classify": ("yolov8n-cls", {}),
    "obb-rows": ("yolo26n-obb", {"head": "one2one"}),
}
OTHERS = {
    "pose": ("yolov8n-pose", {}),
    "obb": ("yolov8n-obb", {"nms": "native"}),
    "detect": ("yolo26n", {"nms": "none"}),
    "detect-rows": ("yolov10n", {"head": "one2one"}),
    "segment-rows": ("yolo26n-seg", {"head": "one2one"}),
    "pose-rows": ("yolo26n-pose", {"head": "one2one"}),
    "classify-batch": ("yolov8n-cls", {"max_batch": 4, "input": "uint8"}),
    "segment-onnx": ("yolov8n-seg", {}),
    "pose-kernel-onnx": ("yolov8n-pose", {"nms": "kernel"}),
    "obb-rows-kernel-onnx": ("yolo26n-obb", {"nms": "kernel"}),
    "classify-onnx": ("yolov8n-cls", {}),
}
AS_THEY_ARE = ("classify", "segment-onnx", "classify-onnx")


@pytest.fixture
def exported(ultralytics, simulated, tmp_path, monkeypatch):
    """From a source and build options, the model that Ultralytics loads."""
    simulated.change(tensorrt=True)
    # Invented weights are stable only on images like those that they were made with.
    (photo := tmp_path / "a.png").write_bytes(shapes.encode(PICTURES[0]))

    def export(source, **options):
        bundle = trtbuild.build(source, verify=False, **options).save(tmp_path / "best.trt")
        invoke("export-ultralytics", bundle, tmp_path / "best.engine", "--calibration", photo)
        return ultralytics.YOLO(tmp_path / "best.engine")

    with torch_on_the_simulated_device(monkeypatch):
        yield export


@pytest.mark.parametrize("name", QUICK | OTHERS)
def test_every_task_at_any_thresholds(ultralytics, exported, tmp_path, full, name):
    if name in OTHERS and not full:
        pytest.skip("only with --full")
    (config, options), nms = (QUICK | OTHERS)[name], False if "rows" in name else None
    local = ultralytics.YOLO(source := invent(f"{config}.yaml", tmp_path))
    if name.endswith("onnx"):
        source = ultralytics.YOLO(source).export(format="onnx", imgsz=SIZE, nms=nms)
    engine = exported(source, size=SIZE, precision="fp32", **options)
    for asked in ({"conf": 0.18}, {"conf": 0.12, "iou": 0.3}):
        expected = local.predict(IMAGES, imgsz=SIZE, rect=False, nms=nms, **asked, **QUIET)
        assert_same(found := engine.predict(IMAGES, **asked, **QUIET), expected)
    assert engine.task == local.task
    assert found[0].names == (dict(enumerate(NAMES)) if "names" in options else local.names)
    plan = (tmp_path / "best.trt/model.engine").read_bytes()
    assert (tmp_path / "best.engine").read_bytes().endswith(plan) == (name in AS_THEY_ARE)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("yolov8n.pt", {}),
        ("yolov8n.onnx", {}),
        ("yolov8n-seg.pt", {"max_batch": 2}),
        ("yolo11n-cls-7class.pt", {}),
    ],
)
def test_the_checkpoints_own_defaults(
    ultralytics, exported, data, coco, tmp_path, monkeypatch, full, name, options
):
    """It pads each photo only to the stride, and `val()` pads to 672, so the engine must take those sizes too."""
    if name != "yolov8n.pt" and not full:
        pytest.skip("only with --full")
    path = shutil.copy((data / "weights" / name).with_suffix(".pt"), tmp_path)
    local, photos = ultralytics.YOLO(path), coco[22:25]
    if name.endswith("onnx"):
        path = ultralytics.YOLO(path).export(format="onnx", dynamic=True)
    engine = exported(path, precision="fp32", **options)
    for given in (*photos[: 3 if full else 1], photos[:2]):
        assert_same(found := engine.predict(given, **QUIET), local.predict(given, **QUIET))
    assert found[0].names == local.names
    if local.task != "classify":
        padded, square = (local.predict(photos[0], rect=x, **QUIET)[0].boxes.xyxy[0] for x in (True, False))
        assert not np.allclose(padded, square, atol=0.1), "this photo does not tell the two apart"
    if local.task == "detect":
        monkeypatch.setattr("ultralytics.data.utils.check_font", lambda _: None)  # it would fetch one
        asked = {"data": _dataset(tmp_path, photos[0], local.names), "project": tmp_path, "plots": False}
        ours, theirs = (model.val(**asked, **QUIET).box.map for model in (engine, local))
        assert ours == pytest.approx(theirs, abs=1e-3) and theirs > 0


def _dataset(folder, photo, names):
    label = photo.parents[2] / "labels" / photo.parent.name / f"{photo.stem}.txt"
    for kind, file in (("images", photo), ("labels", label)):
        (folder / kind).mkdir()
        shutil.copy(file, folder / kind)
    lines = ["train: images", "val: images", f"names: {json.dumps(list(names.values()))}"]
    (description := folder / "data.yaml").write_text("\n".join(lines))
    return description
