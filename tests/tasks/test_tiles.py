"""Cutting a large image into tiles, and merging what they show."""

import json
import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest
from faster_coco_eval.core import mask as coco_mask
from PIL import Image
from typer.testing import CliRunner

import trtbuild
from tests.support import shapes
from tests.support.outputs import NAMES, manifest_for, model_for
from trtbuild import Result
from trtbuild.core.images.boxes import pairwise_iou
from trtbuild.core.images.decode import FIRST_FRAME
from trtbuild.core.images.polygons import convex_overlap
from trtbuild.core.images.tiles import Tiling
from trtbuild.core.tasks import merging
from trtbuild.core.tasks.thresholds import Thresholds
from trtbuild.runtime.runner import CpuRunner
from trtbuild_api.cli import app

SIDE = 64
# Inside one tile; where four overlap; longer than two tiles; in the image's corner; and two that touch.
BOXES = [
    (5, 5, 25, 20),
    (48, 46, 70, 68),
    (20, 110, 190, 124),
    (230, 170, 256, 192),
    (140, 20, 160, 40),
    (160, 20, 176, 40),
]


class Painted:
    """An executor that finds each shade of red, as far as its input shows it. It is blind in the whole image."""

    device = "cpu"

    def __init__(self, task):
        self.task = task

    def infer(self, inputs):
        found = [self.find((255 * image).round().astype(np.uint8)) for image in inputs["images"]]
        return {name: np.stack([x[name] for x in found]) for name in found[0]}

    def find(self, image):
        shades = [] if (image[1] == 114).any() else np.unique(image[0])[1:]  # only the whole image is padded
        sizes = {"bboxes": (4,), "scores": (), "angles": (), "keypoints": (2, 3)}
        outputs = {name: np.zeros((8, *size), np.float32) for name, size in sizes.items()}
        prototypes = np.full((8, SIDE, SIDE), -1, np.float32)
        for row, shade in enumerate(shades):
            prototypes[row][image[0] == shade] = 1
            pixels = np.argwhere(image[0] == shade)[:, ::-1].astype(np.float32)
            low, high = pixels.min(axis=0), pixels.max(axis=0) + 1
            outputs["keypoints"][row] = [(*low, 0.9), (*high, 0.9)]
            if self.task == "obb":
                centre, sides, degrees = cv2.minAreaRect(np.vstack([pixels, pixels + 1]))
                low, high = np.add(centre, np.outer((-0.5, 0.5), sides))
                outputs["angles"][row] = np.radians(degrees)
            outputs["bboxes"][row], outputs["scores"][row] = (*low, *high), shade / 255
        extras = {"prototypes": prototypes, "mask_coefficients": np.eye(8, dtype=np.float32)}
        return outputs | extras | {"num_dets": np.int32([len(shades)]), "labels": np.zeros(8, np.int32)}

    def close(self):
        pass


def painted(boxes=BOXES, height=192, width=256):
    picture = np.zeros((height, width, 3), np.uint8)
    for index, (left, top, right, bottom) in enumerate(boxes):
        picture[top:bottom, left:right, 0] = 250 - 10 * index
    return picture


def painter(task, bundle):
    return trtbuild.Model(CpuRunner(manifest_for(task, bundle, (SIDE, SIDE)), Painted(task).infer))


@pytest.mark.parametrize("overlap", [0, 0.2, 0.9])
@pytest.mark.parametrize(("height", "width"), [(65, 64), (128, 192), (10, 200), (191, 257)])
def test_tiles_have_one_size_and_cover_the_image(height, width, overlap):
    tiling, seen = Tiling.of("64x48", overlap), np.zeros((height, width), bool)
    whole, *tiles = tiling.windows(height, width)
    assert whole == (0, 0, width, height) and len(set(tiles)) + 1 == tiling.count(height, width)
    for tile in tiles:
        assert seen[tile.top : tile.bottom, tile.left : tile.right].shape == (min(height, 64), 48)
        seen[tile.top : tile.bottom, tile.left : tile.right] = True
    assert seen.all()


@pytest.mark.parametrize("overlap", [0, 0.25, 0.6])
@pytest.mark.parametrize("task", ["detect", "segment", "pose"])
def test_each_object_comes_out_once_and_whole(task, overlap, bundle):
    picture = painted()
    (result,) = painter(task, bundle).predict(picture, tile=SIDE, overlap=overlap)
    assert (result.width, result.height) == (256, 192)
    assert result.boxes.tolist() == list(map(list, BOXES))
    np.testing.assert_allclose(result.scores * 255, range(250, 190, -10), atol=1e-3)
    if task == "segment":
        np.testing.assert_array_equal(result.masks, [picture[..., 0] == x for x in range(250, 190, -10)])
        np.testing.assert_array_equal(Result.from_dict(result.to_dict()).masks, result.masks)
    if task == "pose":
        np.testing.assert_array_equal(result.keypoints[..., :2].reshape(-1, 4), BOXES)


def test_long_slanted_neighbours_stay_two_rotated_boxes(bundle):
    picture = painted([])
    ships = [cv2.boxPoints(((x, 96), (170, 12), 40)) for x in (110, 135)]
    for ship, shade in zip(ships, (250, 240), strict=True):
        cv2.fillPoly(picture, [ship.round().astype(int)], (shade, 0, 0))
    (result,) = painter("obb", bundle).predict(picture, tile=SIDE, overlap=0.3)
    assert len(result) == 2
    for found, ship in zip(result.corners, ships, strict=True):
        assert convex_overlap(found.tolist(), ship.tolist()) > 0.7


def merge(*boxes_by_window, labels=None, **thresholds):
    """For a 112x64 image: the whole, and tiles from 0 to 64 and from 48 to 112. Boxes are in the image's pixels."""
    tiling, labels = Tiling.of(64, 0.25), iter(labels or [0] * 9)
    windows = tiling.windows(64, 112)
    parts = [
        Result(
            boxes=np.float32(boxes).reshape(-1, 4) - np.float32([window.left, 0] * 2),
            scores=np.full(len(boxes), 0.8, np.float32),
            labels=np.int32([next(labels) for _ in boxes]),
            class_names=NAMES,
            width=window.width,
            height=64,
            device="cpu",
        )
        for boxes, window in zip(boxes_by_window, windows, strict=True)
    ]
    return merging.merged(parts, windows, tiling, Thresholds(0.25, 0.7, 100, **thresholds))


def test_the_rules_of_merging(monkeypatch):
    whole, left, right, child = [10, 10, 100, 50], [12, 10, 64, 50], [48, 10, 98, 50], [20, 20, 30, 30]
    assert merge([whole], [left, child], [right]).boxes.tolist() == [whole, child]
    assert merge([whole], [[50, 40, 64, 50]], []).boxes.tolist() == [whole]  # a cut part of it
    assert merge([], [left], []).scores.tolist() == [pytest.approx(0.4)]  # the next tile saw no more of it
    assert len(merge([], [left], [right], labels=[0, 1])) == 2
    assert merge([], [left], [right], labels=[0, 1], agnostic=True).boxes.tolist() == [[12, 10, 98, 50]]
    assert len(merge([], [], [])) == 0
    monkeypatch.setattr(merging, "MOST_MERGED", 1)
    assert "only that many were merged" in merge([whole], [child], []).notes[0]


def test_max_det_limits_the_whole_image_only_when_it_is_given(bundle):
    scenes = [shapes.scene(seed, 128, 128) for seed in range(9)]
    mosaic = np.vstack([np.hstack([x[0] for x in scenes[row : row + 3]]) for row in (0, 3, 6)])
    options = bundle.manifest.options.model_copy(update={"max_det": 8})
    with trtbuild.load(
        replace(bundle, manifest=bundle.manifest.model_copy(update={"options": options})), "cpu"
    ) as model:
        (result,) = model.predict(mosaic, tile=128)
        (few,) = model.predict(mosaic, tile=128, max_det=10)
        small, plain = (model.predict(scenes[0][0], **x)[0].to_dict() for x in ({"tile": 128}, {}))
    truth = np.vstack([np.add(x[1], [128 * (i % 3), 128 * (i // 3)] * 2) for i, x in enumerate(scenes)])
    sure = pairwise_iou(truth, result.filter(conf=0.9).boxes) > 0.8
    assert len(few) == 10 < len(truth)
    assert (sure.sum(axis=0) == 1).all() and (sure.sum(axis=1) == 1).all()
    assert small == plain


def test_masks_of_a_large_image_take_neither_its_pixels_nor_every_tiles_prototypes(bundle):
    outputs = {
        "num_dets": np.int32([[1]]),
        "bboxes": np.float32([[[24, 24, 40, 40]]]),
        "scores": np.float32([[0.9]]),
        "labels": np.int32([[0]]),
        "mask_coefficients": np.ones((1, 1, 512), np.float32),
        "prototypes": np.ones((1, 512, 16, 16), np.float32),  # 50 MB for the 96 tiles
    }
    model, picture = model_for("segment", bundle, outputs, (SIDE, SIDE)), np.zeros((4000, 6000, 3), np.uint8)
    model.predict(picture[:700, :640], tile=640)[0].to_dict()  # for the imports
    tracemalloc.start()
    try:
        masks = [x["mask"] for x in model.predict(picture, tile=640)[0].to_dict()["detections"]]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sorted(coco_mask.area(masks)) == [160 * 160] * 96 + [pytest.approx(1500**2, rel=0.02)]
    assert peak < 12_000_000


def test_an_animation_is_still_noted(bundle):
    pages = shapes.encode(painted(), "TIFF", save_all=True, append_images=[Image.fromarray(painted())])
    assert painter("detect", bundle).predict(pages, tile=SIDE)[0].notes == (FIRST_FRAME,)


@pytest.mark.parametrize(
    ("task", "keywords", "phrase"),
    [
        *(("detect", {"tile": x}, "tile must be") for x in (0, 8, -640, True, 64.5, "big")),
        *(("detect", {"tile": 64, "overlap": x}, "from 0 to 0.9") for x in (-0.1, 1, 20, "0.2", np.nan)),
        ("detect", {"overlap": 0.2}, "Give tile too"),
        ("detect", {"tile": 16, "overlap": 0.9}, "over the limit of 10,000"),
        ("classify", {"tile": 64}, "this one is for classify"),
    ],
)
def test_bad_tiles_are_refused(task, keywords, phrase, bundle):
    with pytest.raises(trtbuild.InputError, match=phrase):
        model_for(task, bundle).predict(painted(), **keywords)


def test_the_commands_tile_and_eval_reads_what_predict_wrote(bundle, tmp_path, monkeypatch):
    def run(command):
        return CliRunner().invoke(app, command.split())

    monkeypatch.setattr(trtbuild, "load", lambda *_: painter("detect", bundle))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images/day").mkdir(parents=True)
    (tmp_path / "images/day/a.png").write_bytes(shapes.encode(painted()))
    saving = "predict . images --tile 64 --json --save-yolo labels --save-coco found.json --save-crops crops"
    assert len(json.loads(run(saving).stdout)["results"][0]["detections"]) == len(BOXES)
    assert Image.open("crops/cat/a-2.jpg").size == (170, 14)
    assert "labels are never replaced" in str(run(saving).exception or run(saving).stderr)
    (tmp_path / "labels/classes.txt").write_text("\n".join(bundle.manifest.names))
    bundle.save(tmp_path / "a.trt")
    for flags, expected in (("--tile 64 --overlap 0.3", 1), ("", 0)):
        report = json.loads(run(f"eval a.trt images --json --conf 0.25 {flags}").stdout)
        assert report["metrics"]["box"]["map50_95"] == pytest.approx(expected)
    assert len(json.loads((tmp_path / "found.json").read_text())["annotations"]) == len(BOXES)
    (tmp_path / "images/day/a.bmp").touch()
    clash = run("predict . images --save-yolo other")
    assert "would share other/day/a.txt" in f"{clash.exception} {clash.stderr}"


def test_a_stream_takes_tiles(bundle):
    frames = painter("detect", bundle).stream(iter([painted(), painted(BOXES[:2])]), tile=SIDE)
    assert [(x.frame, len(x)) for x in frames] == [(0, len(BOXES)), (1, 2)]
