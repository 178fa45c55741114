"""YOLOv8n in FP16 after `tune`, against the ONNX route. Ours is the head plan, which is what `predict` runs."""

import functools
from collections.abc import Iterator
from contextlib import closing

import trtbuild
from benchmarks.common import Ratio, medians_in_turn, photos, weights
from benchmarks.gpu_engine import onnx_route
from benchmarks.gpu_report.machine import is_simulated
from trtbuild.builder.compiler import resolve_toolchain
from trtbuild.core.images.decode import read_image
from trtbuild.core.images.preprocessing import preprocessed
from trtbuild.runtime.tensorrt.runner import TensorRtRunner
from trtbuild_api.cli.reports import tuning_table


def measure() -> Iterator[Ratio]:
    side, runs, rounds = (64, 2, 1) if is_simulated() else (640, 200, 7)
    toolchain = resolve_toolchain(trtbuild.BuildOptions())
    usual = trtbuild.build(weights(), size=side, verify=False)
    tuned = trtbuild.tune(usual, calibration=photos()[: min(runs, 8)], minutes=10)
    assert toolchain.gpu and tuned.manifest.letterbox and tuned.manifest.tuning
    if is_simulated():
        print(f"  tried: {', '.join(trial.name for trial in tuned.manifest.tuning.trials)}")
    else:
        print(*(f"  {line}" for line in tuning_table(tuned.manifest)), sep="\n")
    batch, _ = preprocessed([read_image(photos()[0])], tuned.manifest.letterbox)
    with (
        closing(TensorRtRunner(tuned, toolchain.gpu)) as runner,
        closing(onnx_route(toolchain, side)) as route,
    ):
        for engine in (engines := (runner.engine, route)):
            engine.infer({"images": batch})
        timers = [functools.partial(engine.time_engine, [batch.shape], runs) for engine in engines]
        ours, peer = medians_in_turn(*timers, rounds=rounds)
    yield Ratio("the tuned network, to the ONNX route", "ms", 1e3 * ours, 1e3 * peer, at_most=0.85)
