"""Real detectors, from each kind of source, as DeepStream's config and parser would use them."""

import cv2
import numpy as np
import pytest

import trtbuild
from tests.exports import support
from tests.support.detections import rows
from tests.support.invented import PICTURES, SIZE, invent

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize(
    ("config", "as_onnx", "options"),
    [
        ("yolov8n", True, {"iou": 0.4, "agnostic": True}),
        ("yolov10n", False, {"head": "one2one", "max_det": 20}),
    ],
)
def test_the_boxes_of_predict(ultralytics, simulated, tmp_path, config, as_onnx, options):
    simulated.change(tensorrt=True)
    source = invent(f"{config}.yaml", tmp_path)
    if as_onnx:
        source = ultralytics.YOLO(source).export(format="onnx", imgsz=SIZE, dynamic=True)
    bundle = trtbuild.build(source, size=SIZE, precision="fp32", conf=0.15, verify=False, **options)
    support.invoke("export-deepstream", bundle.save(tmp_path / "best.trt"), folder := tmp_path / "out")
    config, frame = support.nvinfer_config(folder), cv2.resize(PICTURES[0], SIZE[::-1])
    found = support.parsed_rows(
        config, support.nvinfer_outputs(folder, [support.nvinfer_input(config, frame)[0]])
    )
    found[:, :4] = found[:, :4].clip(0, SIZE[::-1] * 2)
    with trtbuild.load(bundle, "cpu") as model:
        expected = rows(model.predict(frame)[0])
    assert len(expected)
    np.testing.assert_allclose(found, expected, atol=0.01)
