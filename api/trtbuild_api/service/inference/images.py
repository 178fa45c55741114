"""An image file that a client sent."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from PIL import Image

from trtbuild.core.errors import LimitError

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")


class ImageFile(NamedTuple):
    content: bytes
    label: str
    """What to call it in an error."""

    def sides(self) -> tuple[int, int]:
        """By its header. They are 0 for a file that decoding will refuse."""
        with suppress(Exception), Image.open(io.BytesIO(self.content), formats=_FORMATS) as image:
            return image.size
        return 0, 0


@contextmanager
def naming_the_limit() -> Iterator[None]:
    """Adds the setting's name to the library's refusal of a large image."""
    try:
        yield
    except LimitError as error:
        raise LimitError(f"{error} The limit is TRTBUILD_MAX_PIXELS.") from None
