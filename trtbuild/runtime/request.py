"""What a caller wants done with each of its images."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.notation import parse_size
from trtbuild.core.bundle.preprocess import Preprocess, check_multiple
from trtbuild.core.errors import InputError
from trtbuild.core.heads import HEAD_FORMATS
from trtbuild.core.images.image import Image
from trtbuild.core.images.placement import Placement
from trtbuild.core.images.tiles import Tiling
from trtbuild.core.tasks import gives_results, task_for
from trtbuild.core.tasks.thresholds import Thresholds

if TYPE_CHECKING:
    from trtbuild.runtime.secondary import Secondary

# As in Ultralytics' `track`: ByteTrack needs the weak detections, to follow an object that is partly hidden.
_USUAL_CONF, _TRACKING_CONF = 0.25, 0.1


class Request(NamedTuple):
    preprocess: Preprocess
    thresholds: Thresholds
    tiling: Tiling | None
    rect: bool
    bgr: bool
    """The order of the channels in its arrays."""
    secondary: "Secondary | None" = None
    track: bool = False
    untracked_conf: float | None = None
    """What a detection that continues no track must score, where tracking has lowered `conf`."""

    def place(self, image: Image) -> tuple[Preprocess, Placement]:
        """The input that this image gets, whatever shares its batch, and where it lies in it."""
        return _place(image.height, image.width, self.preprocess, self.rect)

    @classmethod
    def of(
        cls,
        manifest: Manifest,
        size: Any = None,
        tile: Any = None,
        overlap: Any = None,
        channels: str = "rgb",
        track: bool = False,
        **thresholds: Any,
    ) -> Self:
        """From `predict`'s keywords. Raises `InputError` for one that this bundle cannot honour."""
        wanted, tiling = (
            Thresholds.of(manifest, **thresholds),
            Tiling.of(tile, overlap, thresholds.get("max_det")),
        )
        if manifest.letterbox is None or not gives_results(manifest):
            raise raw_tensors_error(manifest, "infer, or /v2 over HTTP")
        if channels not in ("rgb", "bgr"):
            raise InputError(f"channels must be 'rgb' or 'bgr', not {channels!r:.40}.")
        if tiling and not task_for(manifest).has_boxes:
            raise InputError(f"tile is for models that find boxes, and this one is for {manifest.task}.")
        can_lower = manifest.head_outputs is not None and thresholds.get("conf") is None
        lowers = track and can_lower and wanted.conf == _USUAL_CONF
        return cls(
            manifest.letterbox if size is None else _at_size(manifest, manifest.letterbox, size),
            replace(wanted, conf=_TRACKING_CONF) if lowers else wanted,
            tiling,
            bool(manifest.options.rect),
            channels == "bgr",
            track=track,
            untracked_conf=_USUAL_CONF if lowers else None,
        )


def raw_tensors_error(manifest: Manifest, instead: str) -> InputError:
    is_unclear = manifest.is_onnx and not manifest.letterbox and manifest.options.head not in HEAD_FORMATS
    advice = f" For results on images, build it with head={'|'.join(HEAD_FORMATS)}." * is_unclear
    return InputError(f"This engine returns raw tensors, not detections. Use {instead}.{advice}")


@functools.lru_cache(256)
def _place(height: int, width: int, preprocess: Preprocess, rect: bool) -> tuple[Preprocess, Placement]:
    at = Placement.of(height, width, preprocess)
    at = at.trimmed(preprocess) if rect else at
    return preprocess.at(at.size), at


def _at_size(manifest: Manifest, preprocess: Preprocess, size: Any) -> Preprocess:
    size, options = parse_size(size), manifest.options
    low, high = options.min_size or preprocess.size, options.max_size or preprocess.size
    if not all(a <= side <= b for a, side, b in zip(low, size, high, strict=True)):
        allowed = " to ".join(f"{h}x{w}" for h, w in dict.fromkeys([low, high]))
        raise InputError(f"The size {size[0]}x{size[1]} is outside what this engine takes, {allowed}.")
    check_multiple("size", size, preprocess.stride)
    return preprocess.at(size)
