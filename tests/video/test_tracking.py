"""Ids, on objects whose paths are known."""

import types

import cv2
import numpy as np
import pytest

from trtbuild import Result
from trtbuild.runtime.tracking import Tracker


def result_of(boxes, scores=None, **more):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    scores = np.full(len(boxes), 0.9, np.float32) if scores is None else np.array(scores, np.float32)
    about = {"class_names": ["thing"], "width": 640, "height": 640, "device": "cpu"}
    return Result(boxes=boxes, scores=scores, labels=np.zeros(len(boxes), np.int32), **about, **more)


def crossing_pairs(seed, speed, bend, jitter, longest_gap):
    """For each frame, which objects were detected, and the result. Each pair meets, and each object has a gap."""
    random, count = np.random.default_rng(seed), 8
    sizes, headings = random.uniform(30, 70, (count, 2)), random.uniform(0, 2 * np.pi, (count, 1))
    places = random.uniform(200, 440, (count // 2, 2)).repeat(2, axis=0)
    meetings = random.integers(30, 90, (count // 2, 1)).repeat(2, axis=0)
    steps = np.hstack([np.cos(headings), np.sin(headings)]) * random.uniform(1, speed, (count, 1))
    gaps, lengths = random.integers(10, 100, count), random.integers(2, longest_gap, count)
    for frame in range(120):
        centres = (
            places + steps * (frame - meetings) + bend * np.sin((frame - meetings) / 12) * np.cos(headings)
        )
        boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]) + random.normal(0, jitter, (count, 4))
        seen = random.permutation(np.flatnonzero((frame < gaps) | (frame >= gaps + lengths)))
        yield seen, result_of(boxes[seen], random.uniform(0.3, 0.95, len(seen)))


def drawn_crossing(model, seed):
    """The detector's own boxes, as a circle passes over a square and is then hidden for five frames."""
    random = np.random.default_rng(seed)
    starts = np.array([(25, random.uniform(25, 60)), (135, random.uniform(25, 60))])
    ends = np.array([(135, random.uniform(100, 135)), (25, random.uniform(100, 135))])
    for frame, centres in enumerate(np.linspace(starts, ends, 40).round().astype(int)):
        picture = np.full((160, 160, 3), (120, 170, 120), np.uint8)
        cv2.rectangle(picture, centres[1] - 18, centres[1] + 18, (40, 60, 230), cv2.FILLED)
        if not 30 <= frame < 35:
            cv2.circle(picture, centres[0], 19, (230, 40, 40), cv2.FILLED, cv2.LINE_AA)
        (result,) = model.predict([picture], classes=["circle", "square"])
        objects = np.full(len(result), -1)  # where shapes overlap, the detector adds boxes that are neither
        for label, centre in enumerate(centres):
            if len(rows := np.flatnonzero(result.labels == label)):
                misses = np.abs(result.boxes[rows] - [*(centre - 18), *(centre + 18)]).sum(axis=1)
                objects[rows[misses.argmin()]] = label
        yield objects, result


def faults(scene, ids_of):
    """How often an object's id changed, and how many detections had none."""
    last, switches, untracked = {}, 0, 0
    for objects, result in scene:
        for which, number in zip(objects, ids_of(result), strict=True):
            untracked += which >= 0 > number
            if which >= 0 and number >= 0:
                switches += last.get(which, number) != number
                last[which] = number
    return np.array([switches, untracked])


def ours(manifest):
    tracker = Tracker(manifest)
    return lambda result: tracker.update(result).track_ids.tolist()


def theirs():
    from ultralytics.engine.results import Boxes
    from ultralytics.trackers.byte_tracker import BYTETracker
    from ultralytics.utils import ROOT, YAML

    tracker = BYTETracker(types.SimpleNamespace(**YAML.load(ROOT / "cfg/trackers/bytetrack.yaml")))

    def ids_of(result):
        rows = tracker.update(
            Boxes(np.column_stack([result.boxes, result.scores, result.labels]), (640, 640))
        )
        by_row = {int(row[-1]): int(row[4]) for row in rows}
        return [by_row.get(row, -1) for row in range(len(result))]

    return ids_of


@pytest.mark.models
@pytest.mark.parametrize("kind", ["gentle", "erratic", "drawn"])
def test_ids_survive_crossings_and_gaps_as_well_as_ultralytics(model, ultralytics, kind):
    pytest.importorskip("lap", reason="Ultralytics' tracker needs it")
    if kind == "drawn":
        scenes = [list(drawn_crossing(model, seed)) for seed in range(3)]
    else:
        motion = (7, 10, 1.2, 12) if kind == "gentle" else (10, 25, 2.5, 20)
        scenes = [list(crossing_pairs(seed, *motion)) for seed in range(100, 110)]
    own = sum(faults(scene, ours(model.manifest)) for scene in scenes)
    peer = sum(faults(scene, theirs()) for scene in scenes)
    print(f"{kind}: switches and detections with no id: ours {own}, Ultralytics {peer}")
    assert (own <= peer).all()


def test_a_newcomer_is_confirmed_when_it_is_seen_again(model):
    ids, first, second = ours(model.manifest), [0, 0, 40, 40], [100, 100, 140, 140]
    assert ids(result_of([first])) == [1]
    assert ids(result_of([second, first])) == [-1, 1]
    assert ids(result_of([second, first])) == [2, 1]


@pytest.mark.parametrize(("gap", "then"), [(29, [1]), (40, [-1])])
def test_an_object_is_remembered_for_30_frames(model, gap, then):
    ids, seen = ours(model.manifest), result_of([0, 0, 40, 40])
    assert [ids(x) for x in [seen, seen, *[result_of([])] * gap, seen]][-1] == then


def test_a_faint_detection_continues_a_track_and_starts_none(model):
    ids, boxes = ours(model.manifest), [[0, 0, 40, 40], [100, 100, 140, 140]]
    assert ids(result_of(boxes, [0.9, 0.15])) == ids(result_of(boxes, [0.15, 0.15])) == [1, -1]


def test_flat_boxes_get_no_id_and_rotated_boxes_do(model):
    ids, angles = ours(model.manifest), np.array([0, 1], np.float32)
    for _ in range(3):
        assert ids(result_of([[5, 5, 30, 5], [50, 50, 90, 70]], angles=angles)) == [-1, 1]
