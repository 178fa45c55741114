"""Indexing a result, and its way to and from other formats."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
from faster_coco_eval import COCO
from faster_coco_eval.core import mask as coco_mask
from PIL import Image

import trtbuild
from tests.support.outputs import NAMES, PICTURE, model_for, outputs_for
from tests.vision.test_results import TASKS, blobs
from trtbuild import Result
from trtbuild.evaluation.dataset import ModelInfo
from trtbuild.evaluation.formats import read_dataset
from trtbuild.evaluation.scoring import score
from trtbuild_api.cli.saving import CocoFile, YoloLabels

VIDEO = {"source": "door", "frame": 0, "time": 0.0, "dropped": 0, "track_ids": np.int64([7, -1])}


@pytest.fixture(scope="module")
def results(bundle):
    found = {task: model_for(task, bundle).predict(PICTURE)[0] for task in TASKS}
    (ragged,) = model_for("segment", bundle, blobs((64, 96), 12)).predict(np.zeros((97, 211, 3), np.uint8))
    return found | {"ragged": ragged, "video": replace(found["detect"], **VIDEO)}


@pytest.mark.parametrize("task", [*TASKS[:-1], "video"])
def test_every_kind_of_index_keeps_a_row_together(task, results):
    result = results[task]
    record = result.to_dict()
    cat, dog = record["detections"]
    for index, rows in [
        (0, [cat]),
        (np.int64(-1), [dog]),
        (slice(None, None, -1), [dog, cat]),
        ([1, 1], [dog, dog]),
        (result.scores > 0.5, [cat]),
        ([], []),
    ]:
        assert result[index].to_dict() == record | {"detections": rows}
    assert [row.to_dict()["detections"] for row in result] == [[cat], [dog]]
    for index in (2, "cat", 0.5, [True], [[0]]):
        with pytest.raises(IndexError):
            result[index]


def test_the_fields_of_video_show_only_when_set(results):
    plain, tracked = results["detect"], results["video"]
    assert set(plain.to_dict()) == {"width", "height", "detections"}
    assert set(tracked.to_dict()) - set(plain.to_dict()) == set(VIDEO) - {"track_ids"}
    assert [row["track_id"] for row in tracked.filter(labels="dog").to_dict()["detections"]] == [-1]
    assert (tracked[0].draw(PICTURE) != plain[0].draw(PICTURE)).any()
    assert (tracked[1].draw(PICTURE) == plain[1].draw(PICTURE)).all()


@pytest.mark.parametrize("task", [*TASKS, "ragged", "video"])
def test_a_result_comes_back_from_its_json(task, results):
    result = replace(results[task], notes=("A note.",))
    record = json.loads(json.dumps(result.to_dict()))
    back = Result.from_dict(record)
    assert back.to_dict() == record
    np.testing.assert_array_equal(back.masks, result.masks, strict=True)
    if task == "segment":
        np.testing.assert_array_equal(back.draw(PICTURE), result.draw(PICTURE))
    assert Result.from_dict(record, NAMES).class_names == NAMES
    assert len(Result.from_dict(result[:0].to_dict())) == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"box": [1, 2]}, "detections.0.box"),
        ({"label": -1}, "detections.0.label"),
        ({"mask": None}, "only some detections have `mask`"),
        ({"mask": {"size": [300, 100], "counts": "0"}}, "size is not the image's"),
        ({"mask": {"size": [100, 300], "counts": "12"}}, "do not fill 300x100"),
        ({"mask": {"size": [100, 300], "counts": "é"}}, "not COCO's compressed RLE"),
    ],
)
def test_a_damaged_record_is_refused_with_its_cause(change, cause, results):
    record = results["segment"].to_dict()
    record["detections"][0] |= change
    with pytest.raises(trtbuild.InputError, match=cause):
        Result.from_dict(record)


@pytest.mark.parametrize("form", ["yolo", "coco"])
@pytest.mark.parametrize("task", TASKS[:-1])
def test_our_evaluator_reads_the_files_back_as_a_perfect_match(task, form, results, tmp_path):
    result, image = results[task], tmp_path / "images/a.png"
    image.parent.mkdir()
    Image.fromarray(PICTURE).save(image)
    images, data = {image: image.relative_to(image.parent)}, tmp_path
    if form == "yolo":
        YoloLabels(tmp_path / "labels", images, NAMES).save(image, result)
    else:
        coco = CocoFile(data := tmp_path / "found.json", images, NAMES)
        coco.add(image, result)
        coco.save()
        assert len(COCO(data).loadRes(result.to_coco(1)).anns) == 2
    under_test = ModelInfo(task, NAMES, 17 * (task == "pose"))
    report = score(lambda _: [result], read_dataset(data, under_test), under_test)
    assert report.notes == [] and len(report.scores) == 1 + (task != "detect")
    assert [x.map50_95 for x in report.scores.values()][-1] == pytest.approx(1)


def test_the_formats_own_numbers(results):
    cat = results["detect"][0]
    assert cat.to_yolo(scores=True) == "0 0.25 0.5 0.333333 0.5 0.9\n"
    assert cat.to_coco("a", {0: 17}) == [
        {
            "image_id": "a",
            "category_id": 17,
            "bbox": [25, 25, 100, 50],
            "score": 0.9,
            "area": 5000,
            "iscrowd": 0,
        }
    ]
    with pytest.raises(trtbuild.InputError, match="an id for each"):
        results["detect"].to_coco(1, [17])


def test_a_yolo_polygon_keeps_a_masks_holes_and_islands(results):
    result = results["ragged"]
    for line, mask in zip(result.to_yolo().splitlines(), result.masks, strict=True):
        if mask.any():
            polygon = (np.array(line.split()[1:], float).reshape(-1, 2) * (211, 97)).round()
            filled = coco_mask.decode(coco_mask.frPyObjects([polygon.ravel().tolist()], 97, 211))[..., 0]
            np.testing.assert_array_equal(filled, mask)


def test_crops_hold_the_boxes_pixels_and_level_rotated_ones(results):
    picture = np.random.default_rng(0).integers(0, 255, PICTURE.shape, np.uint8)
    cat, dog = results["detect"].crops(picture)
    np.testing.assert_array_equal(cat, picture[25:75, 25:125])
    assert dog.shape == (50, 100, 3) and not np.shares_memory(dog, picture)
    (upright,) = replace(results["obb"][0], angles=np.float32([np.pi / 2])).crops(picture)
    np.testing.assert_array_equal(upright, np.rot90(picture[:100, 50:100]))
    with pytest.raises(trtbuild.InputError, match="is 300x50, and the result is for 300x100"):
        results["detect"].crops(picture[:50])


@pytest.mark.parametrize("task", TASKS[:-1])
def test_nothing_found_exports_as_nothing(task, bundle):
    (result,) = model_for(task, bundle, outputs_for(task) | {"num_dets": np.int32([[0]])}).predict(PICTURE)
    assert (result.to_coco(1), result.to_yolo(), result.crops(PICTURE), list(result)) == ([], "", [], [])


def test_a_classifier_has_no_boxes_to_export(results):
    result = results["classify"]
    assert result[0].names == ["dog"]
    for export in (
        result.to_yolo,
        result.to_supervision,
        lambda: result.to_coco(1),
        lambda: result.crops(PICTURE),
    ):
        with pytest.raises(trtbuild.InputError, match="a classifier gives none"):
            export()


def test_supervision_takes_every_task(results):
    supervision = pytest.importorskip("supervision")
    found = {task: results[task].to_supervision() for task in (*TASKS[:-1], "video")}
    assert found["detect"].xyxy.tolist() == results["detect"].boxes.tolist()
    assert found["detect"]["class_name"].tolist() == ["cat", "dog"]
    assert found["video"].tracker_id.tolist() == [7, -1]
    assert found["segment"].area.tolist() == [2500, 5000]
    assert found["pose"][1]["keypoints"].shape == (1, 17, 3)
    assert (
        supervision.OrientedBoxAnnotator().annotate(PICTURE.copy(), found["obb"])[70, 60].tolist() != [40] * 3
    )
    assert results["segment"][:0].to_supervision().is_empty()


def test_without_supervision_the_error_says_how_to_get_it(results, monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(trtbuild.InputError, match="pip install supervision"):
        results["detect"].to_supervision()
