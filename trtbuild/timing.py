"""How long a bundle takes: the bare engine, `infer` and `predict`."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from trtbuild.core.bundle.files import Bundle
from trtbuild.core.errors import InputError
from trtbuild.core.images.decode import open_image
from trtbuild.core.tasks import gives_results
from trtbuild.model import Model, open_runner
from trtbuild.runtime.device.gpu import select_gpu
from trtbuild.runtime.tensors import noise_for

_WARM_UP_RUNS = 3


def time_stages(
    bundle: Bundle, device: str, batch: int, runs: int, image: Path | None
) -> tuple[str, dict[str, dict[str, float]]]:
    """The device that ran, and each stage's figures."""
    manifest, random = bundle.manifest, np.random.default_rng(0)
    if batch > (most := manifest.options.max_batch):
        raise InputError(f"--batch {batch} is above this engine's max_batch, {most}.")
    if image and not gives_results(manifest):
        raise InputError("--image is for predict, and this engine returns raw tensors. Leave it out.")
    planes = max(manifest.letterbox.planes if manifest.letterbox else 3, 3)
    pixels = open_image(image) if image else random.integers(0, 256, (480, 640, planes), np.uint8)
    inputs = {}
    for info in manifest.inputs:
        batched = info.name in manifest.batched_inputs and info.shape[:1] == (-1,)
        shape = (batch, *info.opt_shape[1:]) if batched else info.opt_shape
        inputs[info.name] = noise_for(info, shape)
    with Model(runner := open_runner(bundle, select_gpu(device))) as model:
        infer = _time(lambda: model.infer(inputs), runs)  # first: the engine is timed on what this leaves
        seconds = {"engine": runner.time_engine([x.shape for x in inputs.values()], runs), "infer": infer}
        if gives_results(manifest):
            seconds["predict"] = _time(lambda: model.predict([pixels] * batch), runs)
    return model.device, {
        stage: {
            "median_ms": 1e3 * float(np.median(times)),
            "p99_ms": 1e3 * float(np.percentile(times, 99)),
            "per_second": batch / float(np.mean(times)),
        }
        for stage, times in seconds.items()
        if times
    }


def _time(run: Callable[[], object], runs: int) -> list[float]:
    times = []
    for _ in range(_WARM_UP_RUNS + runs):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times[_WARM_UP_RUNS:]
