"""With no options but FP32, each real checkpoint gives what `YOLO(weights)(photo)` gives. `--full` uses all 128."""

import numpy as np
import pytest

import trtbuild
from tests.architectures.test_families import forked_attention
from tests.support.detections import count_unmatched, rows

# Photos of several shapes, in which each detector finds something.
CHECKPOINTS = {
    "yolov8n.pt": [0, 3, 6],
    "yolov8n-seg.pt": [0, 3, 6],
    "yolov8n-10class.pt": [0, 7, 5],
    "yolo11n-5class.pt": [0, 3, 5],
    "yolo26n-1class.pt": [3, 23, 33],
    "yolov12n-fork-2class.pt": [0, 3],
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_no_detection_differs(name, ultralytics, data, coco, full, pytestconfig, monkeypatch):
    if "fork" in name:
        monkeypatch.setattr(ultralytics.nn.modules.block.AAttn, "forward", forked_attention)
    path, photos = data / "weights" / name, coco if full else [coco[x] for x in CHECKPOINTS[name]]
    theirs = ultralytics.YOLO(path)
    expected = [theirs(photo, verbose=False, device="cpu")[0].boxes.data.numpy() for photo in photos]
    assert sum(map(len, expected))
    bundle = trtbuild.build(path, precision="fp32", max_batch=4 if full else 2, verify=False)
    monkeypatch.setenv("TRTBUILD_SELF_CHECK", "off")
    # A real GPU may run FP32 as TF32. tests/test_real_checkpoints.py holds it to that.
    for device in ["cpu"] if pytestconfig.getoption("--gpu") else ["cpu", "cuda"]:
        with trtbuild.load(bundle, device) as model:
            for found in ([model.predict(photo)[0] for photo in photos], model.predict(photos)):
                pairs = list(zip(map(rows, found), expected, strict=True))
                assert [len(ours) for ours, _ in pairs] == [*map(len, expected)]
                assert not any(count_unmatched(*pair, score=1e-4) for pair in pairs)
    print(f"{name}: all {len(np.vstack(expected))} detections, in {len(photos)} photos")
