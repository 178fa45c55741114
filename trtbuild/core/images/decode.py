"""Any common image file to upright 8-bit RGB."""

import io
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from trtbuild.core.errors import InputError, LimitError
from trtbuild.core.files import read_bytes
from trtbuild.core.images import depth
from trtbuild.core.images.image import HostImage
from trtbuild.core.images.image import Pixels as Pixels

FIRST_FRAME = "The file has several frames or pages, and only the first was used."
ImageInput = str | os.PathLike[str] | bytes | NDArray[Any] | HostImage
MAX_PIXELS = 80_000_000
# Listed so that an upload cannot reach Pillow's rarer decoders, one of which runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
_SIGNATURE = re.compile(
    rb"\xff\xd8|\x89PNG|RIFF....WEBP|BM.{13}\x00|GIF8|II[*+]|MM\x00[*+]|....ftyp(?:....){0,12}avi[fs]",
    re.DOTALL,
)
_HEIC = re.compile(rb"....ftyp(?:hei[cxms]|hev[cx]|m[is]f1)", re.DOTALL)
_VIDEO = re.compile(rb"....ftyp(?:iso|mp4|avc1|qt  |M4V)|\x1a\x45\xdf\xa3|RIFF....AVI ", re.DOTALL)
_BYTE = np.dtype(np.uint8)
_TOO_LARGE = "over the limit of {:,} pixels. Scale it down."
_TIFF_KIND, _TIFF_SUBIMAGES = 254, 330


def starts_like_image(head: bytes) -> bool:
    return bool(_SIGNATURE.match(head) or _HEIC.match(head))


def read_image(image: ImageInput, label: str = "The image", max_pixels: int = MAX_PIXELS) -> Pixels:
    return open_image(image, label, max_pixels).pixels()


def open_image(image: ImageInput, label: str = "The image", max_pixels: int = MAX_PIXELS) -> HostImage:
    if type(image) is np.ndarray and image.shape[2:] == (3,) and image.dtype == _BYTE and image.size:
        return HostImage(np.ascontiguousarray(image))  # the usual frame, quickly
    if isinstance(image, HostImage):
        return image
    if isinstance(image, str | os.PathLike):
        return _decoded(read_bytes(Path(image)), str(image), max_pixels)
    if isinstance(image, bytes | bytearray | memoryview):
        return _decoded(bytes(image), label, max_pixels)
    if isinstance(image, Image.Image):
        upright = ImageOps.exif_transpose(image)
        return _to_rgb(upright).taken_from(np.asarray(upright) if upright.mode == "RGBA" else None)
    if hasattr(image, "__cuda_array_interface__"):
        raise InputError(f"{label} is on a GPU, and this runs on the CPU. Copy it, or load with device=cuda.")
    if not isinstance(image, np.ndarray):
        raise InputError(f"{label} is a {type(image).__name__}. Give a path, a file's bytes or an RGB array.")
    check_array(image.dtype, image.shape, label)
    planes = np.atleast_3d(image)
    return HostImage(
        np.ascontiguousarray(planes.repeat(3, axis=2) if planes.shape[2] == 1 else planes[..., :3])
    ).taken_from(planes if planes.shape[2] == 4 else None)


def check_array(dtype: np.dtype[Any], shape: tuple[int, ...], label: str) -> None:
    if dtype != _BYTE or not all(shape) or shape[2:] not in ((), (1,), (3,), (4,)) or len(shape) < 2:
        raise InputError(
            f"{label} is {dtype} with shape {list(shape)}. An array must be uint8, height x width x 3, RGB."
        )


def _decoded(content: bytes, label: str, max_pixels: int) -> HostImage:
    if not content:
        raise InputError(f"{label} is empty.")
    # Checked here because Ultralytics, if it is imported, makes Pillow install packages for an unknown file.
    if not _SIGNATURE.match(content):
        if _HEIC.match(content):
            raise InputError(f"{label} is HEIC, which is not supported. Convert it to JPEG or PNG.")
        advice = " For a video, use model.stream or the route /video." if _VIDEO.match(content) else ""
        raise InputError(f"{label} is not an image in a supported format ({', '.join(_FORMATS)}).{advice}")
    try:
        try:
            # Each reads only the header. A TIFF may be one that Pillow does not know, so it avoids `open` too.
            file, is_tiff = io.BytesIO(content), content.startswith((b"II", b"MM"))
            image = TiffImageFile(file) if is_tiff else Image.open(file, formats=_FORMATS)
        except SyntaxError:
            if depth.HEIGHT not in (tags := depth.tiff_tags(content)):
                raise UnidentifiedImageError from None
            _check_size(tags[depth.WIDTH], tags[depth.HEIGHT], label, max_pixels)
            if not depth.is_deep(content) or (samples := depth.deep_samples(content)) is None:
                raise depth.unreadable_tiff(tags, label) from None
            return depth.to_bytes(samples, content).noting(FIRST_FRAME, bool(getattr(tags, "next", 0)))
        with image:
            _check_size(image.width, image.height, label, max_pixels)
            if _is_thumbnail(image):
                raise InputError(f"{label} is camera RAW, which is not supported. Convert it to JPEG or PNG.")
            ImageOps.exif_transpose(image, in_place=True)
            origin = content if image.format == "TIFF" or image.mode == "RGBA" else None
            return _to_rgb(image, content).noting(FIRST_FRAME, _has_more_frames(image)).taken_from(origin)
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise LimitError(f"{label} claims a size {_TOO_LARGE.format(max_pixels)}") from None
    except UnidentifiedImageError:
        raise InputError(f"{label} is truncated or damaged in its header.") from None
    except Exception as error:  # Pillow's parsers raise many kinds on damaged data
        raise InputError(f"{label} is truncated or damaged: {error}.") from error


def _check_size(width: int, height: int, label: str, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise LimitError(f"{label} is {width}x{height}, {_TOO_LARGE.format(max_pixels)}")


def _is_thumbnail(image: Image.Image) -> bool:
    """A RAW file is a TIFF whose first image, the only one that Pillow reads, is a small preview."""
    tags = getattr(image, "tag_v2", {})
    return bool(tags.get(_TIFF_KIND, 0) & 1) and _TIFF_SUBIMAGES in tags


def _has_more_frames(image: Image.Image) -> bool:
    try:  # a phone's JPEG has depth maps and previews, which are not frames
        return image.format != "MPO" and bool(getattr(image, "is_animated", False))
    except Exception:  # there is a second frame, and it is damaged
        return True


def _to_rgb(image: Image.Image, content: bytes = b"") -> HostImage:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
        return depth.to_bytes(np.asarray(image), content)
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    # Pillow has kept the top 8 bits of 16, which is right unless the top ones are unused.
    if image.format in ("PNG", "TIFF") and depth.is_deep(content) and pixels.max() < 128:
        samples = depth.deep_samples(content)
        return depth.to_bytes(pixels * np.uint16(257) if samples is None else samples, content)
    return HostImage(pixels)
