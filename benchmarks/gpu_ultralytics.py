"""YOLOv8n in FP16, from a decoded image to detections, against Ultralytics with its own TensorRT engine."""

import functools
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import cv2

import trtbuild
from benchmarks.common import Ratio, medians_in_turn, photos, seconds, weights
from benchmarks.gpu_report.machine import is_simulated
from trtbuild.runtime.tensorrt.flavors import installed_flavors


def milliseconds(predict: Callable[[Any], object], images: list[Any]) -> float:
    return 1e3 * statistics.median(seconds(functools.partial(predict, image)) for image in images)


def measure() -> Iterator[Ratio]:
    from ultralytics import YOLO

    rehearses = is_simulated()  # torch cannot use that device, so the peer is then the checkpoint on the CPU
    if not rehearses and "tensorrt" not in installed_flavors():
        print("  Not run: Ultralytics' engines need the tensorrt flavour.")
        return
    side, count, rounds = (64, 2, 1) if rehearses else (640, 128, 7)
    images = [cv2.imread(str(path)) for path in photos()[:count]]
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copy(weights(), folder)
        if not rehearses:
            path = YOLO(path).export(format="engine", half=True, device=0)
        peer = functools.partial(YOLO(path, task="detect"), imgsz=side, verbose=False)
        with trtbuild.load(trtbuild.build(weights(), size=side, verify=False), "cuda") as model:
            sides: list[Callable[[Any], object]] = [functools.partial(model.predict, channels="bgr"), peer]
            ours, theirs = medians_in_turn(
                *(functools.partial(milliseconds, x, images) for x in sides), rounds=rounds
            )
    yield Ratio("decoded image to detections", "ms", ours, theirs, at_most=1 / 3)
