"""An image as overlapping tiles: each is an ordinary job, on a window of the one decoded image."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from trtbuild.bundle.manifest import Manifest
from trtbuild.bundle.preparation import Letterbox
from trtbuild.errors import InputError
from trtbuild.runtime.pictures import DevicePicture
from trtbuild.runtime.pipeline import Pipeline, Work
from trtbuild.tasks import FIRST_FRAME, task_for
from trtbuild.tasks.merging import merged, without_prototypes
from trtbuild.tasks.results import Result
from trtbuild.tasks.thresholds import Thresholds
from trtbuild.vision.decode import FirstFrame, ImageInput
from trtbuild.vision.tiles import Tiling, Window


def tiling_for(manifest: Manifest, tile: Any, overlap: Any, max_det: int | None) -> Tiling | None:
    tiling = Tiling.of(tile, overlap, max_det)
    if tiling and not task_for(manifest).has_boxes:
        raise InputError(f"tile is for models that find boxes, and this one is for {manifest.task}.")
    return tiling


class TiledImage:
    def __init__(
        self, pipeline: Pipeline, picture: Any, recipe: Letterbox, tiling: Tiling, thresholds: Thresholds
    ) -> None:
        self.windows = tiling.windows(*picture.shape[:2])
        self._picture = pipeline.shared(picture, recipe) if len(self.windows) > 1 else picture
        self._pipeline, self._recipe, self._tiling, self._thresholds = pipeline, recipe, tiling, thresholds
        self._notes = (FIRST_FRAME,) * isinstance(picture, FirstFrame)
        self._parts: list[Result] = []

    def cut(self, window: Window) -> Any:
        """Nothing is copied."""
        if isinstance(self._picture, DevicePicture):
            return self._picture.window(window.top, window.left, window.height, window.width)
        return self._picture[window.top : window.bottom, window.left : window.right]

    def work(self, window: Window) -> Work:
        """For the pipeline's batcher."""
        return self._pipeline.prepare_picture(self.cut(window), self._recipe, self._thresholds)

    def add(self, parts: Iterable[Result]) -> None:
        """The windows' results, in order."""
        self._parts += map(without_prototypes, parts)

    def result(self) -> Result:
        result = merged(self._parts, self.windows, self._tiling, self._thresholds)
        return replace(result, notes=tuple(dict.fromkeys(self._notes + result.notes)))


def predict_tiled(
    pipeline: Pipeline, images: Iterable[ImageInput], size: Any, thresholds: Thresholds | None, tiling: Tiling
) -> list[Result]:
    recipe, wanted, results = pipeline.recipe(size), thresholds or pipeline.defaults, []
    for index, image in enumerate(images):
        tiled = TiledImage(pipeline, pipeline.read_picture(image, index, recipe), recipe, tiling, wanted)
        tiled.add(pipeline.run_pictures(map(tiled.cut, tiled.windows), recipe, wanted))
        results.append(tiled.result())
    return results
