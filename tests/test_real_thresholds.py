"""One default build gives Ultralytics' answer at any thresholds, and in a crowd."""

import numpy as np
import pytest
from PIL import Image

import trtbuild
from tests.support.invented import PICTURES, SIZE, invent
from tests.support.oracle import assert_results_match, oracle_results

THRESHOLDS = [
    {"conf": 0.05},
    {"conf": 0.5},
    {"conf": 0.05, "iou": 0.3},
    {"conf": 0.05, "iou": 0.9},
    {"conf": 0.05, "max_det": 3},
    {"conf": 0.05, "agnostic": True},
]


def assert_each_threshold_matches(path, pictures, size, requests):
    with trtbuild.load(trtbuild.build(path, size=size, verify=False), "cpu") as model:
        common = int(np.bincount(model.predict(pictures, conf=0.05)[0].labels).argmax())
        for request in [*requests, {"classes": [common]}]:
            theirs = {name.replace("agnostic", "agnostic_nms"): value for name, value in request.items()}
            expected = oracle_results(path, pictures, imgsz=size, **theirs)
            assert_results_match(model.predict(pictures, **request), expected, request.get("conf", 0.25))


def test_each_threshold_gives_ultralytics_answer(ultralytics, data, coco):
    assert_each_threshold_matches(data / "weights/yolov8n.pt", coco[9:11], 320, THRESHOLDS)


def test_an_end_to_end_head_takes_them_too(ultralytics, tmp_path):
    path = invent("yolo26n.yaml", tmp_path)
    assert_each_threshold_matches(path, PICTURES[:1], SIZE, [x for x in THRESHOLDS if "iou" not in x])


def test_a_crowd_is_found_whole(ultralytics, data):
    path, crowd, size = data / "weights/yolov8n.pt", [data / "crowds/189-people.png"], (1088, 1280)
    bundle, expected = trtbuild.build(path, size=size, verify=False), oracle_results(path, crowd, imgsz=size)
    self_contained = trtbuild.Bundle(bundle.manifest, bundle.plan, bundle.source)
    for each in (bundle, self_contained):
        with trtbuild.load(each, "cpu") as model:
            (result,) = model.predict(crowd)
        assert (len(result), result.names.count("person"), result.notes) == (len(expected[0]), 189, ())
        assert_results_match([result], expected)


def test_a_mosaic_at_full_size(ultralytics, data, coco, full):
    if not full:
        pytest.skip("it takes minutes: run with --full")
    mosaic = Image.new("RGB", (6000, 4000))
    for index, file in enumerate(coco[:100]):
        mosaic.paste(
            Image.open(file).convert("RGB").resize((600, 400)), (index % 10 * 600, index // 10 * 400)
        )
    path, pictures, size = data / "weights/yolov8n.pt", [np.asarray(mosaic)], (4000, 6016)
    for request in ({}, {"max_det": 1000}):
        expected = oracle_results(path, pictures, imgsz=size, **request)
        if not request:
            bundle = trtbuild.build(path, size=size, verify=False)
        with trtbuild.load(bundle, "cpu") as model:
            (result,) = model.predict(pictures, **request)
        print(len(result), len(expected[0]), assert_results_match([result], expected))
        assert len(result) == len(expected[0]) >= 300
