"""The video benchmark on a GPU: our engine against Ultralytics' FP16 torch model, both in batches of 8."""

from collections.abc import Iterator

from benchmarks.common import Ratio
from benchmarks.video import compare


def measure(rounds: int = 3, frames: int = 240, threads: int = 2) -> Iterator[Ratio]:
    print(f"  Both: YOLOv8n at 640x640 on {frames} frames of 720p H.264, decoded on the CPU.")
    return compare(
        "cuda:0", [("detected", True, False, frames), ("tracked", True, True, frames)], rounds, threads
    )
