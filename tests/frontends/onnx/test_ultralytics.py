"""Ultralytics' exports need no options, and give the answers that it gives for the same file."""

import numpy as np
import pytest

import trtbuild
from tests.support.detections import rows
from tests.support.invented import PICTURES, SIZE, invent
from tests.support.oracle import assert_results_match

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]
NMS = {"nms": True, "conf": 0.3, "iou": 0.5, "max_det": 40}
QUICK = [
    ("yolov8n-seg", NMS | {"agnostic_nms": True}),
    ("yolov8n-obb", NMS),
    ("yolov8n", NMS | {"dynamic": True, "batch": 2, "simplify": False}),
    ("yolo26n-pose", {"nms": False}),
    ("yolov8n-cls", {}),
]
OTHERS = [
    *((f"yolov8n{task}", {}) for task in ("", "-seg", "-pose", "-obb")),
    *((f"yolo26n{task}", {"nms": False}) for task in ("", "-seg", "-obb")),
    ("yolov8n", NMS | {"simplify": False}),
    ("yolov8n-obb", NMS | {"simplify": False}),
    ("yolov8n-pose", NMS | {"opset": 12}),
    ("yolov10n", {"nms": False, "dynamic": True}),
]


@pytest.mark.parametrize(("name", "settings"), QUICK + OTHERS, ids=str)
def test_an_export_gives_ultralytics_answers(ultralytics, tmp_path, name, settings, full):
    if (name, settings) in OTHERS and not full:
        pytest.skip("only with --full")
    checkpoint = invent(f"{name}.yaml", tmp_path)
    exported = ultralytics.YOLO(checkpoint).export(format="onnx", imgsz=SIZE, **settings)
    bundle = trtbuild.build(exported, precision="fp32", calibration=PICTURES if full else None, verify=full)
    manifest, thresholds = bundle.manifest, {}
    assert [y.name for y in manifest.outputs] == ["output0", "output1"][: 1 + name.endswith("-seg")]
    assert manifest.verification.status == ("passed" if full else "skipped")
    if settings.get("nms"):
        thresholds = {key: settings[key] for key in ("conf", "iou", "max_det")}
        assert manifest.options.model_dump(include=set(thresholds)) == thresholds
        assert manifest.options.agnostic == settings.get("agnostic_nms", False)
    oracle = ultralytics.YOLO(exported)
    asked = {"imgsz": SIZE, "retina_masks": True, "verbose": False, "device": "cpu"}
    expected = [oracle.predict(np.ascontiguousarray(x[..., ::-1]), **asked)[0].numpy() for x in PICTURES]
    with trtbuild.load(bundle, "cpu") as model:
        assert_results_match(model.predict(PICTURES), expected, thresholds.get("conf", 0.25))


def test_an_rtdetr_export_gives_ultralytics_answers(ultralytics, tmp_path, full):
    if not full:
        pytest.skip("only with --full")
    exported = ultralytics.RTDETR(invent("rtdetr-l.yaml", tmp_path)).export(format="onnx", imgsz=160)
    image, asked = PICTURES[0], {"imgsz": 160, "verbose": False, "device": "cpu"}
    (expected,) = ultralytics.RTDETR(exported).predict(np.ascontiguousarray(image[..., ::-1]), **asked)
    expected = expected.boxes.data.numpy()
    expected[:, :4] = expected[:, :4].clip(0, image.shape[1::-1] * 2)  # it leaves RT-DETR's boxes unclipped
    with trtbuild.load(trtbuild.build(exported, precision="fp32", verify=False), "cpu") as model:
        found = rows(model.predict(image)[0])
    # Invented weights give boxes with no area, so they are not paired by overlap.
    gaps = (np.abs(found[:, None] - expected) / [0.1, 0.1, 0.1, 0.1, 2e-4, 0.5]).max(axis=2)
    assert len(found) == len(expected) > 0 and max(gaps.min(axis=0).max(), gaps.min(axis=1).max()) < 1
