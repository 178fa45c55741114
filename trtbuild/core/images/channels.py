"""Images for a model of four channels, such as colour with infrared or depth."""

import io

import cv2
import numpy as np
import PIL.Image
import PIL.ImageSequence

from trtbuild.core.errors import InputError
from trtbuild.core.images.image import HostImage, Image, Pixels

_NOT_FOUR = (
    "This model takes four channels, and an image does not have them. Give a height x width x 4 array on the host, "
    "a PNG or a TIFF with four channels, or a TIFF of four grey pages."
)


def with_four_channels(image: Image) -> HostImage:
    """Decoding keeps three, so this reads the image's array or file again."""
    if not isinstance(image, HostImage) or image.origin is None:
        raise InputError(_NOT_FOUR)
    if not isinstance(image.origin, bytes):
        return HostImage(np.ascontiguousarray(image.origin), is_bgr=image.is_bgr)
    try:
        stored = _read(image.origin)
    except Exception as error:  # the decoders raise many kinds on damaged data
        raise InputError(f"An image is truncated or damaged: {error}.") from error
    if stored is None or stored.shape[2:] != (4,) or stored.dtype not in (np.uint8, np.uint16):
        raise InputError(_NOT_FOUR)
    return HostImage((stored >> 8 * (stored.itemsize - 1)).astype(np.uint8), is_bgr=True)


def _read(content: bytes) -> Pixels | None:
    """In OpenCV's order, which Ultralytics trains on: blue, green, red and the fourth, or page by page."""
    with PIL.Image.open(io.BytesIO(content)) as file:
        if file.format != "TIFF" or len(file.getbands()) > 1:
            return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)  # type: ignore[return-value]
        size, pages = file.size, list[Pixels]()
        for page in PIL.ImageSequence.Iterator(file):
            if (
                page.size != size or len(pages) == 4
            ):  # only the first one's size was checked against the limit
                return None
            pages.append(np.asarray(page))
    return np.dstack(pages)
