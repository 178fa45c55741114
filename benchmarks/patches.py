"""What patches save and cost, by the liveness analysis, and by TensorRT where there is a GPU."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import trtbuild
from benchmarks.common import Ratio, weights
from examples.mobilenet import mobilenet_v2
from trtbuild.builder.compiler import resolve_toolchain
from trtbuild.runtime.device.gpu import gpus


def measure() -> Iterator[Ratio]:
    document, tensors = mobilenet_v2()
    yield from _compare("MobileNetV2 224", document, {"weights": tensors}, "4x4", has_target=True)
    for grid in ("4x4", "2x2"):
        yield from _compare("YOLOv8n 2560", weights(), {"size": 2560}, grid)


def _compare(
    name: str, model: Any, options: dict[str, Any], grid: str, *, has_target: bool = False
) -> Iterator[Ratio]:
    options = options | {"verify": False, "target": "auto" if gpus() else "sm89"}
    whole, patched = trtbuild.build(model, **options), trtbuild.build(model, **options, patches=grid)
    manifest, found = patched.manifest, patched.manifest.patches
    assert found
    name = f"{name}, {grid} over {found.layers} layers"
    peaks = found.whole_peak_bytes / 1e6, found.peak_bytes / 1e6
    yield Ratio(f"{name}, peak without and with (analysis)", "MB", *peaks, at_least=4 if has_target else None)
    ends = sum(
        math.prod(x.opt_shape) * np.dtype(x.dtype).itemsize for x in manifest.inputs + manifest.outputs
    )
    yield Ratio(
        f"{name}, the same plus inputs and outputs", "MB", peaks[0] + ends / 1e6, peaks[1] + ends / 1e6
    )
    work = found.multiply_adds / 1e6, found.whole_multiply_adds / 1e6
    yield Ratio(f"{name}, multiply-adds with and without", "million", *work, 1.17 if has_target else None)
    yield Ratio(f"{name}, plan with and without", "MB", len(patched.plan) / 1e6, len(whole.plan) / 1e6)
    if gpus():
        own = _tensorrt_bytes(whole) / 1e6, _tensorrt_bytes(patched) / 1e6
        yield Ratio(f"{name}, peak without and with (TensorRT on {gpus()[0].name})", "MB", *own)


def _tensorrt_bytes(bundle: trtbuild.Bundle) -> int:
    toolchain = resolve_toolchain(bundle.manifest.options)
    assert toolchain.gpu
    with toolchain.gpu.current():
        runtime = toolchain.kit.trt.Runtime(toolchain.kit.logger)
        return int(runtime.deserialize_cuda_engine(bundle.plan).device_memory_size_v2)
