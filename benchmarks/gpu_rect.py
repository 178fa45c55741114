"""YOLOv8n in FP16, from a decoded image to detections: the default build against one with `rect=False`."""

import functools
import statistics
from collections.abc import Iterator

import cv2
import numpy as np

import trtbuild
from benchmarks.common import Ratio, medians_in_turn, photos, seconds, weights
from benchmarks.gpu_report.machine import is_simulated
from trtbuild.core.images.decode import Pixels, read_image


def milliseconds(model: trtbuild.Model, image: Pixels, runs: int) -> float:
    return 1e3 * statistics.median(seconds(functools.partial(model.predict, image)) for _ in range(runs))


def measure() -> Iterator[Ratio]:
    side, runs, rounds = (128, 2, 1) if is_simulated() else (640, 300, 7)
    default, square = (trtbuild.build(weights(), size=side, rect=x, verify=False) for x in (None, False))
    with trtbuild.load(default, "cuda") as ours, trtbuild.load(square, "cuda") as peer:
        for what, height, most in (("a square image", side, 1.03), ("a 16:9 image", side * 9 // 16, 0.8)):
            image = np.asarray(cv2.resize(read_image(photos()[0]), (side, height)), np.uint8)
            turns = [functools.partial(milliseconds, model, image, runs) for model in (ours, peer)]
            trimmed, whole = medians_in_turn(*turns, rounds=rounds)
            yield Ratio(f"{what}, to a square plan", "ms", trimmed, whole, at_most=most)
