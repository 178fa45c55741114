"""What a build is verified and calibrated on: the user's images or tensors, or fixed drawn images."""

import io
import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any, TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.errors import InputError
from trtbuild.core.files import open_archive, read_bytes, read_entry
from trtbuild.core.images.decode import MAX_PIXELS, ImageInput, Pixels, read_image
from trtbuild.core.images.listing import files_under, has_image_suffix, image_files, is_hidden
from trtbuild.core.images.preprocessing import preprocessed

MAX_SAMPLES = 8
MAX_CALIBRATION_IMAGES = 512
UNNAMED = ""
"""The name of a bare array."""
_TENSOR_SUFFIXES = (".npy", ".npz")
_MOST_VARIANTS = 7
Tensors = Mapping[str, NDArray[Any]]
Calibration = ImageInput | Tensors | Sequence[ImageInput | Tensors]
"""A path may also be a folder, a zip, or an .npy or .npz file."""
Loader = Callable[..., Pixels]
"""Decodes one image each time that it is called, so that a set of any size takes little memory."""
TensorLoader = Callable[[], Tensors]
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Samples:
    images: list[Pixels]
    """The few that a build is verified on."""
    from_user: bool
    loaders: Sequence[Loader] = ()
    """Those that it is calibrated on."""
    tensors: Sequence[Tensors] = ()
    """In place of images, for a model that takes tensors."""
    tensor_loaders: Sequence[TensorLoader] = ()
    """Likewise in place of `loaders`."""

    def as_inputs(self, name: str, preprocess: Preprocess) -> Sequence[TensorLoader]:
        """What to calibrate a model on that takes images, in its input called `name`."""

        def prepared(load: Loader) -> Tensors:
            return {name: preprocessed([load()], preprocess)[0]}

        return self.tensor_loaders or [partial(prepared, load) for load in self.loaders]

    def __str__(self) -> str:
        if self.tensors:
            return f"{len(self.tensors)} set(s) of calibration tensors"
        return f"{len(self.images)} {'calibration' if self.from_user else 'synthetic'} image(s)"


def read_samples(
    calibration: Calibration | None,
    *,
    to_calibrate: bool = False,
    max_pixels: int | None = None,
    as_tensors: bool = False,
) -> Samples:
    """Every image that will be used is decoded once here, so that a bad one is refused before any work.

    Tensors become images, unless the model takes them `as_tensors`.
    """
    if calibration is None:
        return Samples(synthetic_images(), from_user=False)
    images: list[Loader] = []
    tensors: list[TensorLoader] = []
    for source in calibration if isinstance(calibration, list | tuple) else [calibration]:
        _collect(source, images, tensors, as_tensors)
    if as_tensors and tensors:
        if images:
            raise InputError("The calibration set holds both images and tensors. Give one kind.")
        few, many = [load() for load in tensors[:MAX_SAMPLES]], spread(tensors, MAX_CALIBRATION_IMAGES)
        return Samples([], from_user=True, tensors=few, tensor_loaders=many if to_calibrate else ())
    images += [
        partial(read_image, image, "A calibration tensor") for load in tensors for image in _images_of(load())
    ]
    loaders: list[Loader] = [partial(load, max_pixels=max_pixels or MAX_PIXELS) for load in images]
    if not loaders:
        raise InputError("The calibration set holds no images, and no tensors (.npy, .npz).")
    used = spread(loaders, MAX_CALIBRATION_IMAGES) if to_calibrate else []
    for load in used:
        load()
    check_enough(used, "image")
    return Samples([load() for load in loaders[:MAX_SAMPLES]], from_user=True, loaders=used)


def check_enough(samples: Sequence[Any], kind: str) -> None:
    if len(samples) == 1:
        raise InputError(
            f"The calibration set holds one {kind}, and some must be held out to measure agreement. "
            "Give at least 2; 32 or more is best."
        )


def spread(loaders: Sequence[_Item], most: int) -> list[_Item]:
    """At most `most`, evenly spaced: neighbours in a folder are often frames of one scene."""
    count = min(len(loaders), most)
    return [loaders[index * len(loaders) // count] for index in range(count)]


def variants(images: Sequence[Pixels]) -> list[Pixels]:
    """The images, and then mirrored copies if they are few, so that the rows of a batch differ."""
    mirrored = [np.flip(image, axes) for axes in (1, 0, (0, 1)) for image in images]
    return [*images, *map(np.ascontiguousarray, mirrored[: max(_MOST_VARIANTS - len(images), 0)])]


def _collect(source: Any, images: list[Loader], tensors: list[TensorLoader], as_tensors: bool) -> None:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path and path.is_dir():
        images += [partial(read_image, file) for file in image_files(path)]
        tensors += [partial(_read_tensors, file) for file in files_under(path) if _holds_tensors(file)]
    elif path and _holds_tensors(path):
        tensors.append(partial(_read_tensors, path))
    elif path and (zipfile.is_zipfile(path) or path.suffix.lower() == ".zip"):
        zipped = _Zip(path)
        names = [name for name in zipped.names if not any(map(is_hidden, PurePath(name).parts))]
        images += [partial(zipped.image, name) for name in names if has_image_suffix(PurePath(name))]
        tensors += [partial(zipped.tensors, name) for name in names if _holds_tensors(PurePath(name))]
    elif isinstance(source, Mapping):
        tensors.append(lambda: {str(name): np.asarray(array) for name, array in source.items()})
    elif hasattr(source, "shape") and not _is_image(array := np.asarray(source), as_tensors):
        tensors.append(lambda: {UNNAMED: array})
    else:
        images.append(partial(read_image, source, "A calibration image"))


def _is_image(array: NDArray[Any], as_tensors: bool) -> bool:
    return array.dtype == np.uint8 and array.shape[2:] == (3,) if as_tensors else array.ndim < 4


def _holds_tensors(path: PurePath) -> bool:
    return path.suffix.lower() in _TENSOR_SUFFIXES


class _Zip:
    """Open for as long as a loader refers to it. Entries are read in memory, so no name is ever a path."""

    def __init__(self, path: Path) -> None:
        self._label, self._open = path.name, ExitStack()
        self._archive = self._open.enter_context(open_archive(path))
        self.names = sorted(entry.filename for entry in self._archive.infolist() if not entry.is_dir())

    def image(self, name: str, max_pixels: int) -> Pixels:
        return read_image(self._read(name), f"{name} in {self._label}", max_pixels)

    def tensors(self, name: str) -> Tensors:
        if name.lower().endswith(".npz"):
            raise InputError(
                f"{name} in {self._label} is an archive inside another. Give the .npz files themselves."
            )
        return {UNNAMED: _array(self._read(name), name)}

    def _read(self, name: str) -> bytes:
        try:
            return read_entry(self._archive, name)
        except Exception:
            with self._open:  # `open_archive` names the damage as it closes
                raise


def _read_tensors(path: Path) -> Tensors:
    if path.suffix.lower() == ".npz":
        with open_archive(path) as archive:
            return {
                name.removesuffix(".npy"): _array(read_entry(archive, name), path.name)
                for name in archive.namelist()
            }
    return {UNNAMED: _array(read_bytes(path), path.name)}


def _array(content: bytes, name: str) -> NDArray[Any]:
    try:
        return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except Exception as error:  # its parser of headers raises several kinds
        raise InputError(
            f"{name} is not a whole array of numbers ({error}). Save it with numpy.save."
        ) from None


def _images_of(tensors: Tensors) -> list[NDArray[Any]]:
    """The images in what a model that takes images would be given."""
    for array in tensors.values():
        batch = array[None] if array.ndim == 3 else array
        if len(tensors) == 1 and batch.ndim == 4:
            if batch.dtype == np.uint8 and batch.shape[3] == 3:
                return list(batch)
            if batch.dtype.kind == "f" and batch.shape[1] == 3 and ((batch >= 0) & (batch <= 1)).all():
                return list((batch.astype(np.float32) * 255).round().astype(np.uint8).transpose(0, 2, 3, 1))
    raise InputError(
        "This model takes images, so a calibration tensor must be one array of RGB images: floats in [0, 1] as "
        "NCHW, or uint8 as NHWC."
    )


def synthetic_images() -> list[Pixels]:
    """Noise, and shapes on a smooth ground: between them, every frequency."""
    random = np.random.default_rng(0)
    noise = random.integers(0, 256, (640, 640, 3), np.uint8)
    shapes: Any = cv2.resize(random.integers(60, 200, (4, 4, 3), np.uint8), (640, 640))
    cv2.circle(shapes, (170, 190), 100, (230, 40, 40), cv2.FILLED)
    cv2.rectangle(shapes, (370, 90), (560, 280), (20, 20, 230), cv2.FILLED)
    cv2.fillPoly(shapes, [np.array([(330, 370), (210, 590), (450, 590)], np.int32)], (250, 240, 30))
    return [noise, shapes]
