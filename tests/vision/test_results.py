"""From an engine's outputs to results, JSON and drawings, for each task."""

import json
import tracemalloc

import cv2
import numpy as np
import pytest
import torch
from faster_coco_eval.core import mask as coco_mask

import trtbuild
from tests.support.outputs import PICTURE, PROBABILITIES, model_for, outputs_for
from trtbuild.core.tasks.records import ImageResult

TASKS = ["detect", "segment", "pose", "obb", "classify"]
EXTRAS = {"masks": "segment", "keypoints": "pose", "angles": "obb", "corners": "obb"}


@pytest.fixture(scope="module")
def results(bundle):
    return {task: model_for(task, bundle).predict(PICTURE)[0] for task in TASKS}


def blobs(size, count, seed=0):
    """Segmentation outputs whose masks have holes and islands, and reach past every edge of the image."""
    random = np.random.default_rng(seed)
    smooth = cv2.resize(random.normal(size=(6, 6, 8)), (size[1] // 4, size[0] // 4))
    corners = np.sort(random.uniform(-0.2, 1.2, (count, 2, 2)), axis=1) * size[::-1]
    corners[0] = (0, 0), size[::-1]
    return {
        "num_dets": np.int32([[count]]),
        "bboxes": np.float32(corners.reshape(1, count, 4)),
        "scores": np.linspace(0.9, 0.3, count, dtype=np.float32)[None],
        "labels": np.zeros((1, count), np.int32),
        "mask_coefficients": np.float32(random.normal(size=(1, count, 8))),
        "prototypes": np.float32(smooth.transpose(2, 0, 1)[None]),
    }


def decoded(result):
    return np.stack([coco_mask.decode(found["mask"]) for found in result.to_dict()["detections"]]) > 0


@pytest.mark.parametrize("task", TASKS)
def test_a_result_has_only_its_own_extras_and_its_json_fits_the_schema(task, results):
    result = results[task]
    for name, owner in (EXTRAS | {"probabilities": "classify"}).items():
        assert (getattr(result, name) is not None) == (task == owner)
    record = json.loads(json.dumps(result.to_dict()))
    assert ImageResult.model_validate(record).model_dump(mode="json", exclude_unset=True) == record


@pytest.mark.parametrize(("name", "task"), EXTRAS.items())
def test_filtering_keeps_each_extra_with_its_box(name, task, results):
    result, dog = results[task], results[task].filter(labels=[1])
    np.testing.assert_array_equal(getattr(dog, name), getattr(result, name)[1:], strict=True)
    assert dog.to_dict()["detections"] == result.to_dict()["detections"][1:]
    assert getattr(result.filter(conf=1), name).shape == (0, *getattr(result, name).shape[1:])


@pytest.mark.parametrize("task", TASKS[:-1])
def test_a_picture_with_nothing_in_it(task, bundle):
    (result,) = model_for(task, bundle, outputs_for(task) | {"num_dets": np.int32([[0]])}).predict(PICTURE)
    assert result.to_dict() == {"width": 300, "height": 100, "detections": []}
    np.testing.assert_array_equal(result.draw(PICTURE), PICTURE)


def test_masks_are_in_the_pictures_pixels_and_inside_their_boxes(results):
    expected = np.zeros((2, 100, 300), bool)
    expected[0, 25:75, 25:75] = expected[1, :50, 200:] = True
    np.testing.assert_array_equal(results["segment"].masks, expected, strict=True)
    np.testing.assert_array_equal(decoded(results["segment"]), expected)


@pytest.mark.parametrize(
    "shape", [(64, 96), (1, 1), (8, 4000), (4000, 8), (427, 640), (640, 427), (97, 211), (30, 48), (13, 17)]
)
def test_masks_and_their_rle_equal_ultralytics_native_masks(shape, bundle, ultralytics):
    outputs = blobs((64, 96), 60)
    (result,) = model_for("segment", bundle, outputs).predict(np.zeros((*shape, 3), np.uint8))
    prototypes, weights, boxes = (
        torch.tensor(outputs[x][0]) for x in ("prototypes", "mask_coefficients", "bboxes")
    )
    kept = (
        ultralytics.utils.ops.process_mask(prototypes, weights, boxes, (64, 96), upsample=True).amax((1, 2))
        > 0
    )
    assert not kept.all() and result.scores.tolist() == outputs["scores"][0, kept.numpy()].tolist()
    tensors = prototypes, weights[kept], torch.tensor(result.boxes)
    expected = ultralytics.utils.ops.process_mask_native(*tensors, shape).numpy() > 0
    assert expected.any()
    assert (result.masks != expected).sum() <= 1e-4 * expected.sum()
    np.testing.assert_array_equal(decoded(result), result.masks)


def test_masks_of_a_large_picture_are_encoded_without_their_pixels(bundle):
    (result,) = model_for("segment", bundle, blobs((64, 96), 20)).predict(np.zeros((4000, 6000, 3), np.uint8))
    tracemalloc.start()
    try:
        masks = [found["mask"] for found in result.to_dict()["detections"]]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert coco_mask.area(masks).sum() > 24_000_000 > peak


def test_masks_are_tinted_and_only_on_the_picture_that_was_predicted(results):
    drawn = results["segment"].draw(PICTURE)
    assert drawn[50, 50].tolist() == [148, 64, 64]  # halfway to the cat's red
    assert drawn[35, 250, 2] == 148
    assert drawn[50, 100].tolist() == drawn[90, 250].tolist() == [40, 40, 40]
    assert (PICTURE == 40).all()
    with pytest.raises(trtbuild.InputError, match="is 100x300, and the masks are 300x100"):
        results["segment"].draw(PICTURE.transpose(1, 0, 2))


@pytest.mark.parametrize("values", [2, 3])
def test_keypoints_are_moved_into_the_picture_and_hidden_ones_are_not_drawn(values, bundle):
    outputs = outputs_for("pose")
    outputs["keypoints"] = outputs["keypoints"][..., :values]
    (result,) = model_for("pose", bundle, outputs).predict(PICTURE)
    expected = np.float32([[150, 100, 0.25], [50, 50, 1], [100, 50, 0.75]])[:, :values]
    np.testing.assert_array_equal(result.keypoints[0, [0, 5, 7]], expected, strict=True)
    drawn = result.draw(PICTURE)
    assert drawn[50, 50].tolist() == [255, 255, 255]
    assert (drawn[50, 75] != 40).all()  # the upper arm
    assert (drawn[99, 150] == 40).all() == (values == 3)


def test_turned_boxes_are_not_clipped_and_turn_clockwise(results):
    result = results["obb"]
    assert result.boxes.tolist() == [[25, 25, 125, 75], [200, 0, 325, 50]]
    np.testing.assert_allclose(result.corners[0], [[100, 100], [130, 60], [50, 0], [20, 40]], atol=1e-4)
    drawn = result.draw(PICTURE)
    assert (drawn[70, 60] != 40).all()  # on a turned side
    assert (drawn[74, 26] == 40).all()  # a corner before the turn


def test_a_classifier_ranks_every_class_and_lists_the_best_five(results):
    result = results["classify"]
    assert result.labels.tolist() == [1, 2, 4, 5, 6, 0, 3]
    assert result.boxes.shape == (0, 4)
    record = result.to_dict()
    assert [found["name"] for found in record["classes"]] == ["dog", "<b>owl", "elk", "bee", "yak"]
    assert (record["detections"], record["probabilities"]) == ([], PROBABILITIES)
    few = result.filter(conf=0.015, labels=[0, 2, 3]).to_dict()
    assert ([found["score"] for found in few["classes"]], few["probabilities"]) == (
        [0.3, 0.02],
        PROBABILITIES,
    )
    captioned = (result.draw(PICTURE)[:, 0] != 40).any(axis=1)
    assert captioned[:90].all() and not captioned[91:].any()


@pytest.mark.parametrize("labels", [["dog"], "dog", ["dog", 3], 1, ["1"], np.float32([1])], ids=str)
def test_filter_takes_names_and_labels(labels, results):
    assert results["segment"].filter(labels=labels).names == ["dog"]


@pytest.mark.parametrize("label", ["Dog", "", 7, -1, 0.5, None], ids=repr)
def test_filter_refuses_an_unknown_class(label, results):
    with pytest.raises(
        trtbuild.InputError, match="not one of the model's class names, or a label from 0 to 6"
    ):
        results["segment"].filter(labels=[label])
