"""Fit the user's calibration images or tensors to what a model takes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from trtbuild.builder.graph import Shape
from trtbuild.builder.samples import (
    MAX_CALIBRATION_IMAGES,
    MAX_SAMPLES,
    UNNAMED,
    Samples,
    TensorLoader,
    check_enough,
    spread,
)
from trtbuild.core.bundle.manifest import TensorInfo
from trtbuild.core.errors import InputError
from trtbuild.core.images.decode import Pixels
from trtbuild.runtime.selfcheck.compare import Outputs
from trtbuild.runtime.tensors import check_inputs

# What a pixel is multiplied by, and what is then added. The last is near to ImageNet's mean and deviation.
PIXEL_RANGES = {"0 to 255": (1.0, 0.0), "0 to 1": (1 / 255, 0.0), "-2 to 2": (4 / 255, -2.0)}
_FROM_RGB = {1: cv2.COLOR_RGB2GRAY, 4: cv2.COLOR_RGB2RGBA}


def image_layout(x: TensorInfo) -> str | None:
    """NCHW or NHWC, if the input could be an image."""
    if len(x.shape) != 4 or x.dtype not in ("float32", "float16", "uint8"):
        return None
    places = (("NCHW", 1), ("NHWC", 3))
    return next((name for count in (3, 1, 4) for name, axis in places if x.shape[axis] == count), None)


def image_tensor(images: Sequence[Pixels], x: TensorInfo, shape: Shape, pixel_range: str) -> NDArray[Any]:
    planar = image_layout(x) == "NCHW"
    channels, height, width = shape[1:] if planar else (shape[3], *shape[1:3])
    rows = [cv2.resize(image, (width, height)) for image in images]
    if channels in _FROM_RGB:
        rows = [cv2.cvtColor(row, _FROM_RGB[channels]).reshape(height, width, channels) for row in rows]
    scale, offset = PIXEL_RANGES[pixel_range]
    batch = np.stack(rows).astype(np.float32) * scale + offset
    return np.ascontiguousarray(batch.transpose(0, 3, 1, 2) if planar else batch, x.dtype)


def fit_samples(samples: Samples, inputs: Sequence[TensorInfo], batched: Sequence[str]) -> Samples:
    """For a model that takes tensors. Raises `InputError` for samples that it cannot take."""
    if not samples.tensors:
        if len(inputs) > 1 or not image_layout(inputs[0]):
            described = ", ".join(f"{x.name} {x.dtype} {list(x.shape)}" for x in inputs)
            raise InputError(
                f"calibration holds images, and this model takes {described}, not one image. Give tensors: "
                "an .npy file, or an .npz file or a dict with an array for each input."
            )
        return samples
    fitted = [case for sample in samples.tensors for case in _cases(sample, inputs, _first_runs)]
    loaders = _to_calibrate(samples.tensor_loaders, inputs, batched)
    return dataclasses.replace(samples, tensors=fitted[:MAX_SAMPLES], tensor_loaders=loaders)


def _first_runs(runs: range) -> Sequence[int]:
    return runs[:MAX_SAMPLES]


def _to_calibrate(
    files: Sequence[TensorLoader], inputs: Sequence[TensorInfo], batched: Sequence[str]
) -> list[TensorLoader]:
    """A loader for each row, or each smallest batch. Only one file is in memory at a time."""
    smallest = [
        TensorInfo.spanning(x.name, x.dtype, *((x.min_shape[0], *shape[1:]) for shape in x.profile))
        if x.name in batched
        else x
        for x in inputs
    ]

    @functools.lru_cache(1)
    def cases(load: TensorLoader) -> list[Outputs]:
        found = list(_cases(load(), smallest, lambda runs: spread(runs, MAX_CALIBRATION_IMAGES)))
        if not all(np.isfinite(x).all() for case in found for x in case.values()):
            raise InputError("calibration: a tensor holds NaN or infinity.")
        return found

    def case(load: TensorLoader, index: int) -> Outputs:
        return cases(load)[index]

    loaders = [functools.partial(case, load, index) for load in files for index in range(len(cases(load)))]
    check_enough(loaders, "sample")
    return [*spread(loaders, MAX_CALIBRATION_IMAGES)]


def _cases(
    sample: Outputs, inputs: Sequence[TensorInfo], choose: Callable[[range], Sequence[int]]
) -> Iterator[Outputs]:
    """A sample may lack its batch axis, or hold more rows than one run takes."""
    if UNNAMED in sample and len(inputs) > 1:
        names = ", ".join(x.name for x in inputs)
        raise InputError(
            f"calibration holds a bare array, and the model takes {names}. Give an .npz or a dict."
        )
    arrays = {inputs[0].name if name == UNNAMED else name: array for name, array in sample.items()}
    steps = {}
    for x in (x for x in inputs if x.name in arrays):
        array = arrays[x.name][None] if arrays[x.name].ndim == len(x.shape) - 1 else arrays[x.name]
        arrays[x.name] = array.astype(x.dtype) if np.can_cast(array.dtype, x.dtype, "same_kind") else array
        if x.shape and array.ndim == len(x.shape) and len(array) > x.max_shape[0] > 0:
            steps[x.name] = x.max_shape[0]
    runs = max((-(-len(arrays[name]) // step) for name, step in steps.items()), default=1)
    for run in choose(range(runs)):
        case = arrays | {
            name: arrays[name].take(np.arange(n) + run * n, 0, mode="wrap") for name, n in steps.items()
        }
        try:
            check_inputs(case, inputs)
        except InputError as error:
            raise InputError(f"calibration: {error}") from None
        yield case


def in_batch(cases: Sequence[Outputs], batched: Sequence[str], rows: int) -> Outputs:
    """A batch of `rows`, from the rows of the cases that are shaped like the first."""
    first = cases[0]
    alike = [case for case in cases if all(case[name].shape[1:] == first[name].shape[1:] for name in batched)]
    pools = {name: np.concatenate([case[name] for case in alike]) for name in batched}
    return {**first, **{name: pool.take(np.arange(rows), 0, mode="wrap") for name, pool in pools.items()}}
