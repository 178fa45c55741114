"""JPEG file to detections on the CPU, against Ultralytics' `predict`. Each runs in a process of its own."""

import functools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import torch

import trtbuild
from benchmarks.common import Ratio, medians_in_turn, photos, seconds, weights


@functools.cache
def predictor(side: str) -> Callable[[Path], object]:
    """It has run once, because Ultralytics sets its own thread counts on import and on the first call."""
    predict: Callable[[Path], object]
    if side == "ours":
        predict = trtbuild.load(trtbuild.build(weights(), verify=False, target="portable"), "cpu").predict
    else:
        from ultralytics import YOLO

        predict = functools.partial(YOLO(weights()).predict, verbose=False, device="cpu")
    predict(photos()[0])
    return predict


def milliseconds_an_image(side: str, threads: int, images: int) -> float:
    predict, paths = predictor(side), photos()[:images]
    torch.set_num_threads(threads)
    cv2.setNumThreads(threads)
    elapsed = seconds(lambda: list(map(predict, paths)))
    if (used := (torch.get_num_threads(), cv2.getNumThreads())) != (threads, threads):
        raise RuntimeError(f"{side} changed torch's and OpenCV's threads from {threads} to {used}")
    return 1e3 * elapsed / len(paths)


def measure(rounds: int = 5, images: int = 32) -> Iterator[Ratio]:
    print(
        f"  Both: FP32 in torch with no options, {images} JPEG files one at a time, and the same threads for torch"
    )
    print(f"  and OpenCV. Medians of {rounds} turns, after one to warm up.")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as our_process, ProcessPoolExecutor(1, spawn) as their_process:

        def turn(side: str, threads: int) -> float:
            process = our_process if side == "ours" else their_process
            return process.submit(milliseconds_an_image, side, threads, images).result()

        for threads in (1, 2):
            turns = [functools.partial(turn, side, threads) for side in ("ours", "peer")]
            ours, peer = medians_in_turn(*turns, rounds=rounds)
            yield Ratio(f"an image, {threads} thread(s) each", "ms", ours, peer, at_most=0.8)
