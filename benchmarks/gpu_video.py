"""Video on a GPU: eight streams against NVDEC and the engine alone, and one against Ultralytics' FP16 torch model."""

import functools
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import av
from av.codec.hwaccel import HWAccel

import trtbuild
from benchmarks.common import Ratio, medians_in_turn, seconds, weights
from benchmarks.gpu_report.machine import is_simulated
from benchmarks.video import compare, write_clip
from trtbuild.core.images.placement import padded_sizes
from trtbuild.runtime.device.gpu import Gpu, call
from trtbuild.runtime.video.addresses import Address
from trtbuild.runtime.video.sources import VideoSource

STREAMS = 8


def bare_nvdec(clip: Path, gpu: Gpu) -> None:
    options: dict[str, Any] = {"primary_ctx": "0", "current_ctx": "1"}
    with av.open(str(clip)) as container, gpu.current():
        decoder: Any = av.CodecContext.create(
            "h264", "r", HWAccel("cuda", str(gpu.index), True, options, None, True)
        )
        decoder.extradata, decoder.thread_count = container.streams.video[0].codec_context.extradata, 1
        for packet in container.demux(video=0):
            if not all(frame.sw_format for frame in decoder.decode(packet)):
                raise RuntimeError("NVDEC did not decode the clip. See `trtbuild doctor`.")
        call("cuCtxSynchronize")


def eight_streams(rounds: int, frames: int, size: int) -> Iterator[Ratio]:
    bundle = trtbuild.build(weights(), size=size, max_batch=STREAMS, verify=False)
    with tempfile.TemporaryDirectory() as folder, trtbuild.load(bundle, "cuda") as model:
        clip, runner = write_clip(Path(folder, "clip.mp4"), frames, 1080, 5), vars(model._session)["runner"]
        with closing(VideoSource(Address.of(clip)).frames(runner)) as decoded:
            if not all(getattr(frame.image, "gpu", None) for frame in decoded):
                raise RuntimeError("The clip was decoded on the CPU. The log says why.")
        assert bundle.manifest.letterbox
        (padded,) = padded_sizes(bundle.manifest.letterbox, [(1080, 1920)])

        def ours() -> float:
            return STREAMS * frames / seconds(lambda: sum(1 for _ in model.stream([clip] * STREAMS)))

        def nvdec() -> float:
            with ThreadPoolExecutor(STREAMS) as pool:
                decode = functools.partial(bare_nvdec, gpu=runner.gpu)
                return STREAMS * frames / seconds(lambda: list(pool.map(decode, [clip] * STREAMS)))

        def engine() -> float:
            return float(STREAMS / runner.engine.time_engine([(STREAMS, 3, *padded)], min(frames, 50)))

        own, *bounds = medians_in_turn(ours, nvdec, engine, rounds=rounds)
    if not is_simulated():
        print("  NVDEC alone gives {:.0f} frames a second, and the engine alone {:.0f}.".format(*bounds))
    yield Ratio(
        "eight 1080p streams, to the slower of NVDEC and the engine",
        "frames/s",
        own,
        min(bounds),
        at_least=0.8,
    )


def measure(rounds: int = 3, frames: int = 240, threads: int = 2) -> Iterator[Ratio]:
    if is_simulated():  # a rehearsal only shows that it runs, and torch cannot use that device
        yield from eight_streams(1, 4, 128)
        return
    yield from eight_streams(rounds, 900, 640)
    print(f"  Both: YOLOv8n at 640x640 on {frames} frames of 720p H.264, in batches of 8.")
    cases = [("detected", True, False, frames), ("tracked", True, True, frames)]
    yield from compare("cuda:0", cases, rounds, threads)
