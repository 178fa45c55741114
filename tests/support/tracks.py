"""Clips whose true paths are known, Ultralytics' ByteTrack, and IDF1.

A clip has, for each frame: the objects in view, the object behind each detection (-1 for none), and the `Result`.
"""

import types

import lap
import numpy as np

from trtbuild import Result
from trtbuild.runtime.tracking import Tracker

KINDS = {
    "crossings": {"meet": True},
    "occlusion": {"meet": True, "hidden": 25},
    "misses": {"missed": 0.25},
    "jitter": {"jitter": 0.08},
    "weak scores": {"scores": (0.1, 0.6)},
    "false alarms": {"alarms": 3, "missed": 0.1},
    "turns": {"turn": 0.25, "speed": 0.25},
    "fast": {"speed": 0.7},
    "small": {"sides": (6, 16), "speed": 0.4, "jitter": 0.06},
    "crowd": {"count": 60, "missed": 0.1},
    "shaky camera": {"shake": 5},
    "approaching": {"growth": 0.04, "missed": 0.2, "hidden": 10},
    "rotated": {"rotated": True, "meet": True, "speed": 0.3},
}


def result_of(boxes, scores=0.9, labels=0, **more):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    scores, labels = np.full(len(boxes), scores, np.float32), np.full(len(boxes), labels, np.int32)
    about = {"class_names": ["car", "truck"], "width": 640, "height": 640, "device": "cpu"}
    return Result(boxes=boxes, scores=scores, labels=labels, **about, **more)


def walkers(path, step, first=0):
    """Every `step`th frame of a file of MOTChallenge's labels."""
    table = np.loadtxt(path, delimiter=",")
    for frame in np.unique(table[:, 0])[first::step]:
        rows = table[table[:, 0] == frame]
        objects = rows[:, 1].astype(int)
        yield len(rows), objects, result_of(np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]]))


def drawn(seed, *, count=12, frames=80, stay=(30, 80), field=640, sides=(30, 90), speed=0.15, turn=0.02,
          jitter=0.025, scores=(0.5, 0.95), missed=0.0, hidden=1, alarms=0, shake=0, meet=False,
          growth=0.0, rotated=False):  # fmt: skip
    """Objects that come and go. `speed` and `jitter` are shares of a side, and those that `meet` do so in pairs."""
    random = np.random.default_rng(seed)
    sizes, stays = random.uniform(*sides, (count, 2)), random.integers(*stay, count)
    middles, places = random.integers(0, frames, count), random.uniform(0, field, (count, 2))
    if meet:
        middles[1::2], places[1::2] = middles[::2], places[::2]
    headings = random.uniform(0, 2 * np.pi, count) + random.normal(0, turn, (frames, count)).cumsum(axis=0)
    paces = random.uniform(0.3, 1, (count, 1)) * speed * sizes.min(axis=1, keepdims=True)
    paths = (np.stack([np.cos(headings), np.sin(headings)], axis=2) * paces).cumsum(axis=0)
    paths += places - paths[middles, np.arange(count)] + random.normal(0, shake, (frames, 1, 2))
    gaps = random.integers(0, hidden, count) / 2
    for frame, centres in enumerate(paths):
        there = abs(frame - middles) <= stays / 2
        seen = there & (abs(frame - middles) >= gaps) & (random.random(count) >= missed)
        objects = random.permutation(np.append(np.flatnonzero(seen), [-1] * random.poisson(alarms))).astype(
            int
        )
        middle = np.where(objects[:, None] < 0, random.uniform(0, field, (len(objects), 2)), centres[objects])
        size, more = sizes[objects] * (1 + growth) ** (frame - middles[objects, None]), {}
        if rotated:  # as models give them: under a right angle, so that the sides change places
            quarters, angles = np.divmod(
                headings[frame, objects] + random.normal(0, jitter, len(size)), np.pi / 2
            )
            size, more = np.where(quarters[:, None] % 2, size[:, ::-1], size), {"angles": np.float32(angles)}
        boxes = np.hstack([middle - size / 2, middle + size / 2])
        boxes += random.normal(0, jitter, boxes.shape) * np.tile(size, 2)
        yield there.sum(), objects, result_of(boxes, random.uniform(*scores, len(boxes)), **more)


def coming_and_going(count, *, frames, stay):
    """Results with `count` boxes in a 1080p frame. Each object stays so many frames, and another then appears."""
    random = np.random.default_rng(0)
    places, steps, sizes = np.zeros((3, count, 2))
    for frame in range(frames):
        new = np.flatnonzero((np.arange(count) % stay == frame % stay) | (frame == 0))
        places[new] = random.uniform(0, (1920, 1080), (len(new), 2))
        steps[new], sizes[new] = random.normal(0, 2, (len(new), 2)), random.uniform(20, 60, (len(new), 2))
        places += steps
        boxes = np.hstack([places, places + sizes]) + random.normal(0, 1, (count, 4))
        yield result_of(boxes, random.uniform(0.2, 0.95, count))


def ours():
    tracker = Tracker(types.SimpleNamespace(task="detect"))
    return lambda result: tracker.update(result).track_ids.tolist()


def theirs():
    from ultralytics.engine.results import OBB, Boxes
    from ultralytics.trackers.byte_tracker import BYTETracker
    from ultralytics.utils import ROOT, YAML

    tracker = BYTETracker(types.SimpleNamespace(**YAML.load(ROOT / "cfg/trackers/bytetrack.yaml")))

    def ids_of(result):
        low, high = result.boxes[:, :2], result.boxes[:, 2:]
        is_upright = result.angles is None
        kind, shape = (
            (Boxes, [low, high]) if is_upright else (OBB, [(low + high) / 2, high - low, result.angles])
        )
        rows = tracker.update(kind(np.column_stack([*shape, result.scores, result.labels]), (640, 640)))
        by_row = {int(row[-1]): int(row[-4]) for row in rows}
        return [by_row.get(row, -1) for row in range(len(result))]

    return ids_of


def idf1(clip, ids_of):
    """Each object is paired with at most one id. This is the F1 score of the detections that have that id."""
    pairs = np.array([x for _, objects, result in clip for x in zip(objects, ids_of(result), strict=True)])
    tracked = pairs[pairs[:, 1] >= 0]
    together = np.zeros(pairs.max(axis=0) + 1)
    np.add.at(together, tuple(tracked[tracked[:, 0] >= 0].T), 1)
    right = -lap.lapjv(-together, extend_cost=True)[0]
    return 2 * right / (len(tracked) + sum(in_view for in_view, _, _ in clip))
