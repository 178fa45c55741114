"""Compare trtbuild's preprocessing with that of a model's own library."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from trtbuild.builder.passes.sizes import Size
from trtbuild.builder.samples import synthetic_images
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.preprocessing import preprocessed

# Wide and tall, with odd sides, so that each rounding shows. On noise, so does a shift of one pixel.
_IMAGES = ((333, 500), (427, 640), (640, 359), (481, 377))
_MOST_LEVELS = 1  # of 255, on average: two libraries round their resizing differently


class Processor(NamedTuple):
    """A library's own preprocessing."""

    name: str
    size: Size
    """Of the input that it makes, or of the largest."""
    apply: Callable[[Image.Image], Any]
    """Gives [channels, height, width]."""

    def difference(self, fields: Mapping[str, Any]) -> str | None:
        """In words, if a `Preprocess` with these fields gives another input."""
        form = {"size": self.size, "stride": 1, "layout": "NCHW", "channels": "RGB", "divide_by": 255}
        preprocess, noise = Preprocess.model_validate(form | dict(fields)), synthetic_images()[0]
        for height, width in _IMAGES:
            image = np.ascontiguousarray(noise[:height, :width])
            ours, theirs = (
                preprocessed([image], preprocess)[0][0],
                np.asarray(self.apply(Image.fromarray(image))),
            )
            heading = f"{self.name} has a step that trtbuild lacks: on an image of {height}x{width}"
            if theirs.shape != ours.shape:
                return f"{heading}, it gives {list(theirs.shape)} and not {list(ours.shape)}."
            levels = np.abs(theirs - ours).mean() * np.mean(preprocess.deviation) * 255
            if not levels <= _MOST_LEVELS:
                return f"{heading}, their pixels differ by {levels:.1f} of 255 on average."
        return None
