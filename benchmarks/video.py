"""H.264 to detections: against Ultralytics' `predict` and `track`, and on an idle device against bare decoding."""

import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest.mock import patch

import av
import cv2
import numpy as np
import torch

import trtbuild
from benchmarks.common import Ratio, medians_in_turn, photos, seconds, weights
from tests.simulated.machine import Machine
from tests.simulated.switch import plugged_in
from trtbuild.core.images.decode import read_image
from trtbuild.runtime.video.addresses import Address
from trtbuild.runtime.video.sources import VideoSource
from trtbuild.runtime.video.writing import VideoWriter

Streamer = Callable[[Path, bool], Iterable[object]]
_CASES = (
    ("with the network", True, False),
    ("without the network", False, False),
    ("tracked, without the network", False, True),
)


def write_clip(path: Path, frames: int, height: int = 720, grain: int = 0) -> Path:
    """A slow pan over one photograph. `grain` is a sensor's noise in grey levels, without which it has few bits."""
    width = height * 16 // 9
    photo = cv2.resize(read_image(photos()[2]), (width + 2 * frames, height))
    random = np.random.default_rng(0)
    noise = random.normal(0, grain, (height, width, 1)).round().astype(np.int8).repeat(3, axis=2)
    with closing(VideoWriter(path)) as writer:
        for number in range(frames):
            part = photo[:, 2 * number : 2 * number + width]
            noisy = cv2.add(part, np.roll(noise, random.integers(noise.size // 3) * 3), dtype=cv2.CV_8U)
            writer.write(np.asarray(noisy), number / 30)
    return path


def answering_once(network: Callable[..., Any]) -> Callable[..., Any]:
    """It runs once, and then repeats that answer."""
    answers: list[Any] = []

    def answer(*inputs: Any, **keywords: Any) -> Any:
        if not answers:
            answers.append(network(*inputs, **keywords))
        return answers[0]

    return answer


def ours(device: str, has_network: bool, clip: Path) -> Streamer:
    on_cpu = device == "cpu"
    options: dict[str, Any] = {"target": "portable"} if on_cpu else {"max_batch": 8}
    model = trtbuild.load(trtbuild.build(weights(), verify=False, **options), device)
    if not has_network:
        runner: Any = model._session.runner
        runner.network = answering_once(runner.network)
        model.predict([cv2.VideoCapture(str(clip)).read()[1][..., ::-1]])
    return lambda path, track: model.stream(path, track=track)


def peer(device: str, has_network: bool, clip: Path) -> Streamer:
    from ultralytics import YOLO

    model = YOLO(weights())
    settings: dict[str, Any] = {"rect": False, "verbose": False, "device": device, "conf": 0.25}
    settings["tracker"] = "bytetrack.yaml"  # from the start: a change would make it build a new predictor
    settings |= {} if device == "cpu" else {"half": True, "batch": 8}
    if not has_network:
        first = cv2.VideoCapture(str(clip)).read()[1]
        model.predict(first, **settings)
        once = answering_once(model.predictor.inference)
        # Its NMS changes the tensor in place.
        model.predictor.inference = lambda *x, **keywords: once(*x, **keywords)[0].clone()
        model.predict(first, **settings)

    def stream(path: Path, track: bool) -> Any:
        results = (model.track if track else model.predict)(str(path), stream=True, **settings)
        if not has_network and "inference" not in vars(model.predictor):
            raise RuntimeError("Ultralytics has built a new predictor, which would run the network")
        return results

    return stream


@functools.cache
def streamer(side: str, device: str, has_network: bool, track: bool, clip: Path) -> Streamer:
    """One for each case, because Ultralytics' model keeps tracking once it has."""
    return (ours if side == "ours" else peer)(device, has_network, clip)


def milliseconds_a_frame(
    side: str, device: str, has_network: bool, track: bool, clip: Path, threads: int
) -> float:
    stream, counts = streamer(side, device, has_network, track, clip), list[int]()
    torch.set_num_threads(threads)
    cv2.setNumThreads(threads)
    elapsed = seconds(lambda: counts.extend(len(x) for x in stream(clip, track)))  # type: ignore[arg-type]
    if not counts[0]:
        raise RuntimeError(f"{side} found nothing in the first frame")
    return 1e3 * elapsed / len(counts)


def compare(
    device: str, cases: Iterable[tuple[str, bool, bool, int]], rounds: int, threads: int
) -> Iterator[Ratio]:
    """Each case is its name, whether the network runs, whether to track, and how many frames."""
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn) as our_process,
        ProcessPoolExecutor(1, spawn) as their_process,
    ):
        clip_of = functools.cache(lambda frames: write_clip(Path(folder, f"{frames}.mp4"), frames))

        def turn(side: str, *case: Any) -> float:
            process = our_process if side == "ours" else their_process
            return process.submit(milliseconds_a_frame, side, device, *case).result()

        for name, has_network, track, frames in cases:
            case = has_network, track, clip_of(frames), threads
            turns = [functools.partial(turn, side, *case) for side in ("ours", "peer")]
            own, theirs = medians_in_turn(*turns, rounds=rounds)
            yield Ratio(f"a frame, {name}", "ms", own, theirs, at_most=1.0)


def decode_only(clip: Path, threads: int) -> Iterator[object]:
    with av.open(str(clip)) as container:
        stream = container.streams.video[0]
        stream.thread_type, stream.thread_count = "AUTO", threads
        yield from container.decode(stream)


def on_an_idle_device(rounds: int = 9, threads: int = 2, frames: int = 300) -> Iterator[Ratio]:
    """The simulated device does no work, which leaves the host's. Its NVDEC is FFmpeg's decoder on one thread."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, TRTBUILD_SELF_CHECK="off"):
        machine: Any = Machine(folder)  # type: ignore[no-untyped-call]
        clip = write_clip(Path(folder, "clip.mp4"), frames, 1080)
        with (
            plugged_in(machine),
            trtbuild.load(trtbuild.build(weights(), verify=False, max_batch=8), "cuda") as model,
        ):
            for _ in zip(range(4), VideoSource(Address.of(clip)).frames(model._session.runner), strict=False):
                pass  # NVDEC's trial, which an idle device would fail
            machine.change(idle=True)
            for nvdec, own_threads in (("off", threads), ("on", 1)):
                os.environ["TRTBUILD_NVDEC"] = nvdec
                cv2.setNumThreads(own_threads)
                sides = (
                    functools.partial(model.stream, clip),
                    functools.partial(decode_only, clip, own_threads),
                )
                for unit, clock in (("ms", time.perf_counter), ("ms of CPU", time.process_time)):
                    turns = [functools.partial(_milliseconds, side, clock) for side in sides]
                    figures = medians_in_turn(*turns, rounds=rounds)
                    yield Ratio(
                        f"a 1080p frame with NVDEC {nvdec}, to bare decoding", unit, *figures, at_most=1.15
                    )


def _milliseconds(frames: Callable[[], Iterable[object]], clock: Callable[[], float]) -> float:
    start, count = clock(), sum(1 for _ in frames())
    return 1e3 * (clock() - start) / count


def measure(rounds: int = 3, threads: int = 2) -> Iterator[Ratio]:
    print(f"  Both: YOLOv8n in FP32 at 640x640, one frame at a time, {threads} threads for torch and OpenCV.")
    print(f"  Without the network, each side repeats its first raw output. Medians of {rounds} turns.")
    cases = [(name, has_network, track, 16 if has_network else 60) for name, has_network, track in _CASES]
    yield from compare("cpu", cases, rounds, threads)
    yield from on_an_idle_device(threads=threads)
