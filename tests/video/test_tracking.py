"""Ids, on objects whose paths are known."""

import itertools
import tracemalloc

import cv2
import lap
import numpy as np
import pytest

from tests.support.tracks import KINDS, coming_and_going, drawn, idf1, ours, result_of, theirs, walkers
from trtbuild.runtime.tracking.association import best_pairs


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


@pytest.mark.models
@pytest.mark.parametrize("kind", ["gentle", "erratic", "drawn"])
def test_ids_survive_crossings_and_gaps_as_well_as_ultralytics(model, ultralytics, kind):
    if kind == "drawn":
        scenes = [list(drawn_crossing(model, seed)) for seed in range(3)]
    else:
        motion = (7, 10, 1.2, 12) if kind == "gentle" else (10, 25, 2.5, 20)
        scenes = [list(crossing_pairs(seed, *motion)) for seed in range(100, 110)]
    own = sum(faults(scene, ours()) for scene in scenes)
    peer = sum(faults(scene, theirs()) for scene in scenes)
    print(f"{kind}: switches and detections with no id: ours {own}, Ultralytics {peer}")
    assert (own <= peer).all()


def test_a_newcomer_is_confirmed_when_it_is_seen_again():
    ids, first, second = ours(), [0, 0, 40, 40], [100, 100, 140, 140]
    assert ids(result_of([first])) == [1]
    assert ids(result_of([second, first])) == [-1, 1]
    assert ids(result_of([second, first])) == [2, 1]


@pytest.mark.parametrize(("gap", "then"), [(30, [1]), (31, [-1])])
def test_an_object_is_remembered_for_30_frames(gap, then):
    ids, seen = ours(), result_of([0, 0, 40, 40])
    assert [ids(x) for x in [seen, seen, *[result_of([])] * gap, seen]][-1] == then


def test_a_faint_detection_continues_a_track_and_starts_none():
    ids, boxes = ours(), [[0, 0, 40, 40], [100, 100, 140, 140]]
    assert ids(result_of(boxes, [0.9, 0.15])) == ids(result_of(boxes, [0.15, 0.15])) == [1, -1]


def test_flat_boxes_get_no_id_and_rotated_boxes_do():
    ids, angles = ours(), np.array([0, 1], np.float32)
    for _ in range(3):
        assert ids(result_of([[5, 5, 30, 5], [50, 50, 90, 70]], angles=angles)) == [-1, 1]


@pytest.mark.models
@pytest.mark.parametrize("step", [1, 3, 5, 8])
def test_walkers_keep_their_ids_as_well_as_with_ultralytics(data, ultralytics, step):
    clip = list(walkers(data / "tracks/tud-campus.txt", step))
    own, peer = idf1(clip, ours()), idf1(clip, theirs())
    print(f"every {step}: IDF1 {own:.3f} against {peer:.3f}")
    assert own >= peer - 0.02


@pytest.mark.models
@pytest.mark.parametrize("kind", KINDS)
def test_drawn_objects_keep_their_ids_as_well_as_with_ultralytics(ultralytics, full, kind):
    clips = [list(drawn(seed, **KINDS[kind])) for seed in range(100, 120 if full else 101)]
    own, peer = (np.array([idf1(clip, tracker()) for clip in clips]) for tracker in (ours, theirs))
    print(f"{kind}: IDF1 {own.mean():.3f} against {peer.mean():.3f}, at worst {(own - peer).min():+.3f}")
    assert own.mean() >= peer.mean() - 0.02


@pytest.mark.parametrize("side", [4, 40])
@pytest.mark.parametrize("widths", [0.5, 1])
def test_a_fast_object_has_one_id(side, widths):
    ids, box, step = ours(), np.array([0, 0, side, side]), np.array([1, 0, 1, 0]) * side * widths
    assert [ids(result_of(box + frame * step)) for frame in range(22)] == [[1]] * 22


@pytest.mark.parametrize("weak", [0.15, 0.3, 0.6])
def test_a_car_keeps_its_id_from_a_weaker_truck_in_its_place(weak):
    for seed in range(10):
        ids, random = ours(), np.random.default_rng(seed)
        for frame in range(30):
            boxes = np.add([0, 0, 80, 50], [4 * frame, 0] * 2) + random.normal(0, 2, (2, 4))
            rows = random.permutation(2) if frame and random.random() < 0.5 else np.array([0])
            assert ids(result_of(boxes, [0.8, weak], [0, 1])[rows])[rows.argmin()] == 1


def test_an_object_keeps_its_id_when_its_class_changes():
    ids = ours()
    assert [ids(result_of([0, 0, 80, 50], 0.6, label)) for label in (0, 0, 1, 0, 1, 1)] == [[1]] * 6


def test_thin_rotated_boxes_are_told_apart_by_their_angles():
    """They make an X, so the upright boxes around them are the same."""
    ids, angles = ours(), np.float32([np.pi / 4, 3 * np.pi / 4])
    cross = result_of([[0, 45, 100, 55]] * 2, angles=angles)
    assert [ids(x) for x in (cross, cross[::-1], cross)] == [[1, 2], [2, 1], [1, 2]]


def test_a_box_that_is_not_finite_gets_no_id_and_harms_no_other():
    ids = ours()
    for _ in range(3):
        assert ids(result_of([[0, 0, np.nan, 9], [0, 0, np.inf, 9], [0, 0, 9, 9]])) == [-1, -1, 1]


def test_1000_objects_that_come_and_go_take_little_memory():
    ids, frames = ours(), list(coming_and_going(1000, frames=40, stay=3))
    tracemalloc.start()
    last_id = max(max(ids(result)) for result in frames)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert last_id > 3000 and peak < 32 << 20


def test_the_sparse_assignment_gains_as_much_as_a_dense_one():
    random = np.random.default_rng(0)
    for shape, share in itertools.product(random.integers(1, 30, (40, 2)), (0, 0.05, 0.3, 1)):
        gains = random.choice([0.25, 0.5, *random.random(3)], shape) * (random.random(shape) < share)
        rows, others = best_pairs(*gains.nonzero(), gains[gains > 0])
        assert len(set(rows)) == len(set(others)) == np.count_nonzero(gains[rows, others]) == len(rows)
        assert gains[rows, others].sum() == pytest.approx(-lap.lapjv(-gains, extend_cost=True)[0])
