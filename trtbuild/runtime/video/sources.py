"""Files, live streams and iterables, each as a series of frames."""

import logging
import os
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trtbuild.core.errors import InputError
from trtbuild.core.install import require_extra
from trtbuild.runtime.tensors import cuda_interface, shape_and_dtype
from trtbuild.runtime.video.addresses import Address, RefusedError, names_video

if TYPE_CHECKING:
    from trtbuild.runtime.runner import Runner
    from trtbuild.runtime.video.decoding import Video

CLOSE_SECONDS, RECONNECT_SECONDS = 2.0, 60.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 4.0
_log = logging.getLogger("trtbuild.video")


class Frame(NamedTuple):
    image: Any
    number: int
    time: float | None = None
    dropped: int = 0


class Source:
    """An iterable of images."""

    is_live = False
    frame_count: int | None = None
    pixel_aspect = Fraction(1)
    """An upright pixel's width over its height."""
    lends_images = True
    """Whether an image may be overwritten by the next."""

    def __init__(self, images: Iterable[Any]) -> None:
        self._images = images

    def frames(self, runner: "Runner | None" = None) -> Generator[Frame, None, None]:
        """If `runner` has a GPU, a video's images are in the form that is quickest for it."""
        for number, image in enumerate(self._images):
            yield Frame(image, number)

    def stop(self) -> None:
        """Any thread may call it, to end a wait in `frames`."""


class VideoSource(Source):
    """A file gives every frame. A live source is read by a thread of its own, and gives the newest."""

    lends_images = False

    def __init__(self, address: Address, reconnect: float = 0, name: str | None = None) -> None:
        """`name` tells it from other sources."""
        require_extra("video", "Reading a video", "av")
        self._address, self._reconnect, self._is_alone = address, reconnect, not name
        self.is_live = bool(address.is_live)
        self._stopped, self._changed = threading.Event(), threading.Condition()
        self._newest: tuple[Video, Any, int, float] | None = None
        self._fault: Exception | None = None
        self._lost_at: float | None = None
        self._pause, self._prefix = _FIRST_PAUSE, f"Source {name}: " if name else ""

    def frames(self, runner: "Runner | None" = None) -> Generator[Frame, None, None]:
        self._runner = runner
        if (video := self._open_first()) is None:
            return
        if video.is_live:
            self.is_live = True
            yield from self._newest_frames(video)
            return
        self.frame_count = video.frame_count
        self._note_return()
        with closing(video):
            for number, (frame, seconds) in enumerate(video.timed_frames()):
                yield Frame(self._image(video, frame), number, seconds)

    def stop(self) -> None:
        with self._changed:
            self._stopped.set()
            self._changed.notify()

    def _open(self) -> "Video":
        from trtbuild.runtime.video.decoding import Video

        return Video(self._address, self._runner)

    def _open_first(self) -> "Video | None":
        """`None` if it is stopped first. One camera's refusal does not end its tries while others run."""
        while not self._stopped.is_set():
            try:
                return self._open()
            except InputError as error:
                is_refused = isinstance(error, RefusedError) and (self._is_alone or not self.is_live)
                if is_refused or self._address.is_live is False or not self._reconnect:
                    raise
                self._wait_to_retry(error)
        return None

    def _image(self, video: "Video", frame: Any) -> Any:
        image = video.image(frame)
        self.pixel_aspect = video.pixel_aspect
        return image

    def _newest_frames(self, opened: "Video") -> Iterator[Frame]:
        reader = threading.Thread(target=self._read, args=(opened,), name="trtbuild-live", daemon=True)
        reader.start()
        given = 0
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._newest or self._stopped.is_set())
                    newest, self._newest = self._newest, None
                if newest is None:
                    break
                video, frame, number, seconds = newest
                yield Frame(self._image(video, frame), number, seconds, number - given)
                given += 1
        finally:
            self.stop()
            reader.join(CLOSE_SECONDS)
        if self._fault:
            raise self._fault

    def _read(self, opened: "Video") -> None:
        try:
            began = None
            for number, (video, frame) in enumerate(self._reconnecting(opened)):
                now = time.monotonic()
                began = began or now
                with self._changed:
                    self._newest = video, frame, number, round(now - began, 6)
                    self._changed.notify()
        except Exception as error:
            self._fault = error
        finally:
            self.stop()

    def _reconnecting(self, video: "Video | None") -> Iterator[tuple["Video", Any]]:
        while video or not self._stopped.is_set():
            try:
                with closing(video := video or self._open()):
                    for frame in video.live_frames(lambda: not self._stopped.is_set()):
                        self._note_return()
                        yield video, frame
            except InputError as error:
                self._wait_to_retry(error)
            video = None

    def _wait_to_retry(self, error: InputError) -> None:
        if not self._lost_at and self._reconnect and not self._stopped.is_set():
            _log.warning("%s%s Reconnecting.", self._prefix, error)
        self._lost_at = self._lost_at or time.monotonic()
        if (left := self._lost_at + self._reconnect - time.monotonic()) <= 0:
            raise InputError(f"{error} It was not back in {self._reconnect:g} seconds.") from None
        self._stopped.wait(min(self._pause, left))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _note_return(self) -> None:
        if self._lost_at:
            _log.warning("%s%s is back.", self._prefix, self._address.label)
            self._lost_at, self._pause = None, _FIRST_PAUSE


def sources_of(given: Any, reconnect: float = RECONNECT_SECONDS) -> dict[int | str, Source]:
    """By key or position. A list of images is one source, and a list of anything else is several."""
    if not (isinstance(reconnect, int | float) and reconnect >= 0):
        raise InputError(f"reconnect must be 0 or more seconds, not {reconnect!r:.40}.")
    if isinstance(given, list | tuple) and any(names_video(x) or _is_series(x) for x in given):
        given = dict(enumerate(given))
    several = given if isinstance(given, Mapping) else {0: given}
    return {key: _source(x, reconnect, repr(key) if len(several) > 1 else None) for key, x in several.items()}


def _source(given: Any, reconnect: float, name: str | None) -> Source:
    if isinstance(given, Source):
        return given
    if isinstance(given, int | str | os.PathLike):
        return VideoSource(Address.of(given), reconnect, name)
    if not _is_series(given):
        raise InputError(
            f"A {type(given).__name__} is not a video's path, a URL, a camera's number or an iterable of frames. "
            "For one image, use predict."
        )
    return Source(given)


def _is_series(given: Any) -> bool:
    if isinstance(given, np.ndarray) or cuda_interface(given):
        return len(shape_and_dtype(given)[0]) == 4
    return isinstance(given, Iterable) and not isinstance(given, str | bytes | bytearray | memoryview)
