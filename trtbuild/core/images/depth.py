"""Images with more than 8 bits for each sample, scaled to bytes."""

import io
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import TiffImagePlugin

from trtbuild.core.errors import InputError
from trtbuild.core.images.image import HostImage

WIDTH, HEIGHT = 256, 257
_BITS, _COLOURS, _SAMPLES, _MOST_VALUE, _PLANAR, _KIND = 258, 262, 277, 281, 284, 339
_GREY, _RGB = 1, 2
_PNG_BITS = re.compile(rb"\0\0\0[\1-\4]sBIT(.)", re.DOTALL)


def tiff_tags(content: bytes) -> Mapping[int, Any]:
    """Those of its first image, even if Pillow cannot read that. Empty for any other file."""
    if not content.startswith((b"II", b"MM")):
        return {}
    tags = TiffImagePlugin.ImageFileDirectory_v2(content[: 16 if content[2:3] == b"+" else 8])
    (file := io.BytesIO(content)).seek(tags.next)
    tags.load(file)
    return tags


def is_deep(content: bytes) -> bool:
    return (
        content[24:25] > b"\x08"
        if content.startswith(b"\x89PNG")
        else _first(tiff_tags(content), _BITS, 1) > 8
    )


def deep_samples(content: bytes) -> NDArray[Any] | None:
    """Upright, and as they are stored. Pillow reads no deep colour but 16 bits, of which it keeps 8."""
    import cv2

    tags = tiff_tags(content)
    count = tags.get(_SAMPLES, 1)
    # OpenCV would misread other layouts without a word.
    if tags and (tags.get(_COLOURS), count) not in ((_GREY, 1), (_RGB, 3), (_RGB, 4)):
        return None
    if count > 1 and tags.get(_PLANAR) == 2:
        return None
    flags = cv2.IMREAD_UNCHANGED if tags else cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR
    samples = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    return samples if samples is None or samples.ndim == 2 else samples[..., 2::-1]


def unreadable_tiff(tags: Mapping[int, Any], label: str) -> InputError:
    kind = {2: "signed", 3: "floating-point"}.get(_first(tags, _KIND, 1), "unsigned")
    return InputError(
        f"{label} is a TIFF with {tags.get(_SAMPLES, 1)} channel(s) of {_first(tags, _BITS, 1)}-bit {kind} "
        f"samples{' in separate planes' * (tags.get(_PLANAR) == 2)}, which cannot be read, or is cut short. "
        "Convert it to 8-bit RGB."
    )


def to_bytes(samples: NDArray[Any], content: bytes = b"") -> HostImage:
    """White is what the file `content` states, or else what is usual for the type. A doubt becomes a note."""
    values = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, peak = float(values.min()), float(values.max())
    if samples.dtype.kind == "f":
        white = 1 if peak <= 2 else 255 if peak <= 510 else 65535
    else:
        white = stated if peak <= (stated := _stated_white(content)) else 65535
    values *= 255 / white
    pixels = np.atleast_3d(values.round().clip(0, 255).astype(np.uint8))
    is_clipped, is_dark = low < 0 or peak > white, white == 65535 and 0 < peak < white / 4
    note = (
        f"Its values run from {low:g} to {peak:g}, and {white} was taken for white, so "
        f"{'some were clipped' if is_clipped else 'it is very dark'}. Scale it to 8 bits if that is wrong."
    )
    rgb = np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
    return HostImage(rgb, (note,) * (is_clipped or is_dark))


def _stated_white(content: bytes) -> int:
    if tags := tiff_tags(content):
        return min(_first(tags, _MOST_VALUE, 0) or 65535, (1 << _first(tags, _BITS, 16)) - 1)
    stated = _PNG_BITS.search(content, 0, max(content.find(b"IDAT"), 0))
    return (1 << stated[1][0]) - 1 if stated and 0 < stated[1][0] < 16 else 65535


def _first(tags: Mapping[int, Any], tag: int, default: int) -> int:
    return int(np.ravel(tags.get(tag, default))[0])
