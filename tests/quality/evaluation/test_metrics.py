"""Each task's metric, on results whose score can be worked out on paper."""

import json
import tracemalloc

import cv2
import numpy as np
import pytest

from tests.support import shapes
from trtbuild import Result
from trtbuild.core.average_precision import box_map
from trtbuild.core.images.masks import Cut, Masks
from trtbuild.core.images.placement import Placement
from trtbuild.core.images.polygons import convex_overlap
from trtbuild.evaluation.dataset import ModelInfo
from trtbuild.evaluation.formats import read_dataset
from trtbuild.evaluation.scoring import score

HEIGHT, WIDTH = 200, 400
BLANK = shapes.encode(np.zeros((HEIGHT, WIDTH, 3), np.uint8))
SQUARE = [0, 0, 10, 10]


def result(boxes, scores=(0.9,), **extras):
    return Result(
        boxes=np.array(boxes, np.float32).reshape(-1, 4),
        scores=np.array(scores, np.float32),
        labels=np.zeros(len(scores), np.int32),
        class_names=["thing"],
        width=WIDTH,
        height=HEIGHT,
        device="cpu",
        **extras,
    )


def filling(box):
    """A segmenter's result whose mask is its whole box."""
    at = Placement.unscaled((HEIGHT, WIDTH))
    prototypes = np.ones((1, HEIGHT // 4, WIDTH // 4), np.float32)
    return result([box], _masks=Masks([lambda: Cut(0, 0, prototypes[0], 4)], np.float32([box]), at))


def scored(folder, task, labels, found, keypoints=0, pictures=1):
    """`labels` is a YOLO label file's text, or COCO annotations."""
    data = folder
    for index in range(pictures):
        (folder / f"{index}.png").write_bytes(BLANK)
        if isinstance(labels, str):
            (folder / f"{index}.txt").write_text(labels)
    if not isinstance(labels, str):
        data = folder / "labels.json"
        annotations = [{"image_id": 0, "category_id": 5} | x for x in labels]
        images, categories = [{"id": 0, "file_name": "0.png"}], [{"id": 5, "name": "thing"}]
        data.write_text(json.dumps({"images": images, "categories": categories, "annotations": annotations}))
    model_info = ModelInfo(task, ["thing"], keypoints)
    return score(
        lambda _: [found() if callable(found) else found], read_dataset(data, model_info), model_info
    )


@pytest.mark.parametrize(
    "truth, found, map50_95, map50",
    [
        ([], [], 0, 0),
        ([([], [])], [([SQUARE], [0.5], [0])], 0, 0),
        ([([SQUARE], [0])], [([], [], [])], 0, 0),
        ([([SQUARE], [0])], [([SQUARE], [0.5], [1])], 0, 0),
        ([([SQUARE], [3])], [([[0, 0, 10, 8.2]], [0.5], [3])], 0.7, 1),  # passes 7 of the 10 thresholds
        ([([SQUARE], [0]), ([], [])], [([SQUARE], [0.5], [0]), ([SQUARE], [0.6], [0])], 0.5, 0.5),
        ([([SQUARE, SQUARE], [0, 1])], [([SQUARE, SQUARE], [0.5, 0.5], [0, 2])], 0.5, 0.5),
    ],
)
def test_box_map(truth, found, map50_95, map50, capfd):
    scores = box_map(truth, found)
    assert (scores.map50_95, scores.map50) == pytest.approx((map50_95, map50))
    assert capfd.readouterr() == ("", "")


def test_every_detection_of_a_dense_scene_counts():
    boxes = np.add(SQUARE, 20 * np.arange(250)[:, None])
    assert box_map([(boxes, [0] * 250)], [(boxes, [0.5] * 250, [0] * 250)]).map50_95 == pytest.approx(1)


@pytest.mark.parametrize("crowd, expected", [(1, 1), (0, 51 / 101 / 2)])
def test_a_detection_in_a_crowd_is_no_mistake(tmp_path, crowd, expected):
    labels = [{"bbox": SQUARE}, {"bbox": [100, 100, 90, 90], "iscrowd": crowd}]
    found = result([[110, 110, 120, 120], SQUARE], [0.9, 0.8])
    assert scored(tmp_path, "detect", labels, found).scores["box"].map50_95 == pytest.approx(expected)


@pytest.mark.parametrize(
    "labels",
    [
        "0 0 0  .25 0  .25 .22  .125 .22  .125 .5  0 .5",
        [
            {
                "bbox": [0, 0, 100, 100],
                "segmentation": [[0, 0, 50, 0, 50, 100, 0, 100], [50, 0, 100, 0, 100, 44, 50, 44]],
            }
        ],
        [
            {
                "bbox": [0, 0, 100, 100],
                "segmentation": {
                    "size": [200, 400],
                    "counts": [0, *[100, 100] * 50, *[44, 156] * 49, 44, 60156],
                },
            }
        ],
    ],
    ids=["yolo", "polygons", "runs"],
)
def test_masks_are_compared_by_their_pixels(tmp_path, labels):
    scores = scored(tmp_path, "segment", labels, filling([0, 0, 100, 100])).scores  # the L covers 72%
    assert (scores["box"].map50_95, scores["mask"].map50_95) == pytest.approx((1, 0.5))


@pytest.mark.parametrize("task, keypoints", [("segment", 0), ("obb", 0), ("pose", 2)])
def test_plain_boxes_score_only_boxes_and_say_so(tmp_path, task, keypoints):
    report = scored(tmp_path, task, "0 .125 .25 .25 .5", result([0, 0, 100, 100]), keypoints)
    assert {kind: x.map50_95 for kind, x in report.scores.items()} == pytest.approx({"box": 1})
    assert "only upright boxes" in report.notes[-1]


def test_memory_does_not_grow_with_the_pixels(tmp_path):
    def peak(pictures):
        tracemalloc.start()
        scored(tmp_path, "segment", "0 0 0 1 0 1 1", lambda: filling([0, 0, 400, 200]), pictures=pictures)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3) + 20 * HEIGHT * WIDTH / 4 > peak(23)


@pytest.mark.parametrize("points", [".1 .1 2 .2 .2 0", ".1 .1 -1 -1", ".1 .1 2 0 0 0 0.9"])
def test_keypoints_are_compared_by_oks_where_they_are_labelled(tmp_path, points):
    miss = np.sqrt(-np.log(0.72) * 2 * 0.53 * 100 * 100)  # with 2 points, each tolerance is 1/2
    found = result([0, 0, 100, 100], keypoints=np.float32([[[40 + miss, 20], [399, 199]]]))
    scores = scored(tmp_path, "pose", f"0 .125 .25 .25 .5 {points}", found, keypoints=2).scores
    assert (scores["box"].map50_95, scores["keypoint"].map50_95) == pytest.approx((1, 0.5))


def test_people_use_cocos_tolerances_and_areas(tmp_path):
    nose_only = {"bbox": [0, 0, 100, 100], "area": 900, "keypoints": [50, 50, 2] + [0] * 48}
    miss = np.sqrt(-np.log(0.72) * 2 * 900) * 2 * 0.026
    found = result([0, 0, 100, 100], keypoints=np.full((1, 17, 3), [50, 50 + miss, 0.1], np.float32))
    report = scored(tmp_path, "pose", [nose_only, {"bbox": [200, 0, 9, 9]}], found, keypoints=17)
    assert (report.scores["keypoint"].objects, report.scores["keypoint"].map50_95) == (1, pytest.approx(0.5))


@pytest.mark.parametrize("thickness, degrees, expected", [(2, 45, 1), (1.44, 45, 0.5), (2, -45, 0)])
def test_rotated_boxes_are_compared_by_geometry_however_thin(tmp_path, thickness, degrees, expected):
    corners = cv2.boxPoints(((100, 100), (40, 2), 45)) / [WIDTH, HEIGHT]
    boxes = [[300, 0, 310, 10], [80, 100 - thickness / 2, 120, 100 + thickness / 2]]
    found = result(boxes, [0.1, 0.9], angles=np.radians([0, degrees], dtype=np.float32))
    scores = scored(tmp_path, "obb", " ".join(map(str, [0, *corners.ravel()])), found).scores
    assert scores["rotated_box"].map50_95 == pytest.approx(expected)
    assert scores["box"].map50 == pytest.approx(1)


def test_overlap_holds_where_edges_nearly_coincide():
    random = np.random.default_rng(0)
    for _ in range(2000):
        centre, size, angle = random.uniform(0, 4000, 2), random.uniform(5, 500, 2), random.uniform(0, 180)
        share, winding = random.choice([1, 0.8]), random.choice([1, -1])
        outer = cv2.boxPoints((centre, size, angle))[::winding].tolist()
        inner = cv2.boxPoints((centre + random.normal(0, 1e-4, 2), size * [1, share], angle)).tolist()
        assert abs(convex_overlap(inner, outer) - share) < 1e-3
        assert abs(convex_overlap(inner, outer, crowd=True) - 1) < 1e-3


def test_a_classifier_gets_top_1_and_top_5(tmp_path):
    for name in ("train/a", "val/G", "val/f", "val/c", "val/b", "val/unknown"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "0.png").write_bytes(BLANK)
    model_info = ModelInfo("classify", list("abcdefg"))
    found = result([], [], probabilities=np.arange(7, dtype=np.float32) / 21)
    report = score(
        lambda pictures: [found] * len(pictures), read_dataset(tmp_path, model_info), model_info, batch=3
    )
    accuracy = report.metrics()["accuracy"]
    assert (accuracy["images"], accuracy["top1"], accuracy["top5"]) == (4, 0.25, 0.75)
    assert [(x["name"], x["top5"]) for x in accuracy["classes"]] == [("b", 0), ("c", 1), ("f", 1), ("g", 1)]
    assert "'unknown'" in report.notes[0]
