"""H.264 to detections: against Ultralytics' `predict` and `track`, and on an idle device against bare decoding."""

import functools
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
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
    settings: dict[str, Any] = {"verbose": False, "device": device}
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


def on_an_idle_device(rounds: int = 7, threads: int = 2, max_batch: int = 1) -> Iterator[Ratio]:
    """The simulated device does no work, which leaves the host's. Its NVDEC is FFmpeg's decoder on one thread."""
    frames = 150
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(patch.dict(os.environ, TRTBUILD_SELF_CHECK="off", TRTBUILD_NVDEC="on"))
        machine: Any = stack.enter_context(plugged_in(Machine(folder)))  # type: ignore[no-untyped-call]
        bundle = trtbuild.build(weights(), verify=False, max_batch=max_batch)
        model = stack.enter_context(trtbuild.load(bundle, "cuda"))
        # A camera's bit rate, and then hardly any: that is decoded so fast that our own work shows most.
        clips = {write_clip(folder / f"{x}.mp4", frames, 1080, x): most for x, most in ((5, 1.15), (0, None))}
        for clip in clips:  # NVDEC's trial, which an idle device would fail
            list(itertools.islice(VideoSource(Address.of(clip)).frames(model._session.runner), 4))
        machine.change(idle=True)
        for (clip, most), (nvdec, count) in itertools.product(clips.items(), (("off", threads), ("on", 1))):
            os.environ["TRTBUILD_NVDEC"] = nvdec
            cv2.setNumThreads(count)
            sides = functools.partial(model.stream, clip), functools.partial(decode_only, clip, count)
            what = f"1080p at {clip.stat().st_size * 240e-6 / frames:.1f} Mbit/s, NVDEC {nvdec}, to bare decoding"
            for unit, clock in (("ms", time.perf_counter), ("ms of CPU", time.process_time)):
                turns = [functools.partial(_milliseconds, side, clock) for side in sides]
                own, bare = medians_in_turn(*turns, rounds=rounds)
                yield Ratio(what, unit, own, bare, at_most=most)


def _milliseconds(frames: Callable[[], Iterable[object]], clock: Callable[[], float]) -> float:
    start, count = clock(), sum(1 for _ in frames())
    return 1e3 * (clock() - start) / count


def measure(rounds: int = 3, threads: int = 2) -> Iterator[Ratio]:
    print(f"  Both: YOLOv8n in FP32 at 640x640, one frame at a time, {threads} threads for torch and OpenCV.")
    print(f"  Without the network, each side repeats its first raw output. Medians of {rounds} turns.")
    cases = [(name, has_network, track, 16 if has_network else 60) for name, has_network, track in _CASES]
    yield from compare("cpu", cases, rounds, threads)
    yield from on_an_idle_device(threads=threads)
