"""Tiles on a GPU, against SAHI's. Both take batches of 8. Our engine is FP16, and SAHI's model FP32 in torch."""

import os
from collections.abc import Iterator
from unittest.mock import patch

from benchmarks.common import Ratio
from benchmarks.gpu_report.machine import is_simulated
from benchmarks.mosaics import mosaics
from benchmarks.tiles import OVERLAP, TILE, Sahi, accuracy, loaded, timings
from trtbuild.core.images.tiles import Tiling
from trtbuild.runtime.tensorrt.runner import TensorRtRunner

BATCH = 8


def measure() -> Iterator[Ratio]:
    rehearses = is_simulated()  # torch cannot use that device
    with loaded("cuda", BATCH) as model:
        runner = model._session.runner
        assert isinstance(runner, TensorRtRunner)
        mosaic, _ = next(mosaics(4))
        image = mosaic[: TILE + 1, :TILE] if rehearses else mosaic  # a rehearsal only shows that it runs
        with patch.dict(os.environ):  # on the CPU, SAHI and Ultralytics hide the GPUs from the process
            sahi = Sahi("cpu" if rehearses else "cuda:0", BATCH)
            sahi(image[:TILE, :TILE])
        count = Tiling((TILE, TILE), OVERLAP).count(image.shape[0], image.shape[1])
        batches = [min(BATCH, count - start) for start in range(0, count, BATCH)]

        def in_the_engine() -> float:
            """Slots overlap, so this is the bare engine's time for the same batches."""
            return sum(runner.engine.time_engine([(rows, 3, TILE, TILE)], 1) for rows in batches)

        yield from timings(model, sahi, image, in_the_engine, rounds=1 if rehearses else 9)
        if not rehearses:
            yield from (accuracy(model, sahi, across) for across in (4, 8))
