"""A secondary model, which runs on the crop of each detection."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.errors import InputError
from trtbuild.core.images.image import HostImage, Image
from trtbuild.core.tasks import gives_results, task_for
from trtbuild.core.tasks.exports import crop_windows
from trtbuild.core.tasks.results import Result, labels_of
from trtbuild.runtime.request import Request

if TYPE_CHECKING:
    from trtbuild.runtime.session import Session


@dataclasses.dataclass(frozen=True)
class Secondary:
    sessions: Sequence["Session"]
    """One for each device that it is loaded on."""
    request: Request
    labels: list[int] | None
    """Of the detections that it runs on, if not all."""
    admit: Callable[[int, int], None] = lambda *_: None
    """It is told an image's number of crops and their pixels, and may raise."""

    @classmethod
    def of(cls, first: Manifest, sessions: Sequence["Session"], classes: Any) -> Self | None:
        """From `predict`'s keywords. It is `None` with no `sessions`."""
        if not sessions:
            if classes is not None:
                raise InputError("secondary_classes is for a secondary model. Give secondary too.")
            return None
        if not task_for(first).has_boxes:
            raise InputError(f"secondary runs on detections, and the first model is for {first.task}.")
        if not (sessions[0].manifest.letterbox and gives_results(sessions[0].manifest)):
            raise InputError("The secondary model returns raw tensors, so it cannot run on crops.")
        if sessions[0].manifest.letterbox.planes == 4:
            raise InputError("The secondary model takes four channels, and a crop has three.")
        labels = None if classes is None else labels_of(classes, first.names)
        return cls(sessions, Request.of(sessions[0].manifest), labels)

    def session_beside(self, device: str) -> "Session":
        return next((x for x in self.sessions if x.runner.device == device), self.sessions[0])

    def crops(self, result: Result, image: Image) -> list[Image]:
        """Windows of the image. A rotated box is no window, so the CPU levels it."""
        chosen = result[self._rows(result)]
        self.admit(len(chosen), int(np.prod(chosen.boxes[:, 2:] - chosen.boxes[:, :2], axis=1).sum()))
        if not chosen:
            return []
        if chosen.angles is not None:
            return [HostImage(pixels) for pixels in chosen.crops(image.pixels())]
        shared = self.session_beside(result.device).runner.share(image)
        return [shared.window(window) for window in crop_windows(chosen)]

    def attached(self, results: Sequence[Result], of_crops: Sequence[Result]) -> list[Result]:
        """`of_crops` are for the results' crops, in order."""
        remaining = iter(of_crops)
        return [
            dataclasses.replace(
                x, secondary=[next(remaining) if chosen else None for chosen in self._rows(x)]
            )
            for x in results
        ]

    def _rows(self, result: Result) -> Any:
        return np.ones(len(result), bool) if self.labels is None else np.isin(result.labels, self.labels)
