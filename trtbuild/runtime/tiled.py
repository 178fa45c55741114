"""An image as overlapping tiles: each is an ordinary job, on a window of the one decoded image."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.errors import InputError
from trtbuild.core.images.decode import FirstFrame, ImageInput
from trtbuild.core.images.tiles import Tiling, Window
from trtbuild.core.tasks import FIRST_FRAME, task_for
from trtbuild.core.tasks.merging import merged, without_prototypes
from trtbuild.core.tasks.results import Result
from trtbuild.core.tasks.thresholds import Thresholds
from trtbuild.runtime.device.images import DeviceImage
from trtbuild.runtime.pipeline import Pipeline, Work


def tiling_for(manifest: Manifest, tile: Any, overlap: Any, max_det: int | None) -> Tiling | None:
    tiling = Tiling.of(tile, overlap, max_det)
    if tiling and not task_for(manifest).has_boxes:
        raise InputError(f"tile is for models that find boxes, and this one is for {manifest.task}.")
    return tiling


class TiledImage:
    def __init__(
        self, pipeline: Pipeline, image: Any, preprocess: Preprocess, tiling: Tiling, thresholds: Thresholds
    ) -> None:
        self.windows = tiling.windows(*image.shape[:2])
        self._image = pipeline.shared(image, preprocess) if len(self.windows) > 1 else image
        self._pipeline, self._preprocess, self._tiling, self._thresholds = (
            pipeline,
            preprocess,
            tiling,
            thresholds,
        )
        self._notes = (FIRST_FRAME,) * isinstance(image, FirstFrame)
        self._parts: list[Result] = []

    def cut(self, window: Window) -> Any:
        """Nothing is copied."""
        if isinstance(self._image, DeviceImage):
            return self._image.window(window.top, window.left, window.height, window.width)
        return self._image[window.top : window.bottom, window.left : window.right]

    def work(self, window: Window) -> Work:
        """For the pipeline's batcher."""
        return self._pipeline.prepare_picture(self.cut(window), self._preprocess, self._thresholds)

    def add(self, parts: Iterable[Result]) -> None:
        """The windows' results, in order."""
        self._parts += map(without_prototypes, parts)

    def result(self) -> Result:
        result = merged(self._parts, self.windows, self._tiling, self._thresholds)
        return replace(result, notes=tuple(dict.fromkeys(self._notes + result.notes)))


def predict_tiled(
    pipeline: Pipeline, images: Iterable[ImageInput], size: Any, thresholds: Thresholds | None, tiling: Tiling
) -> list[Result]:
    preprocess, wanted, results = pipeline.preprocess(size), thresholds or pipeline.defaults, []
    for index, image in enumerate(images):
        tiled = TiledImage(
            pipeline, pipeline.read_picture(image, index, preprocess), preprocess, tiling, wanted
        )
        tiled.add(pipeline.run_pictures(map(tiled.cut, tiled.windows), preprocess, wanted))
        results.append(tiled.result())
    return results
