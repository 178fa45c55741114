"""Several sources of frames through one session. A thread for each reads frames while the engine runs."""

import dataclasses
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from trtbuild.core.errors import InputError, TrtbuildError, listed
from trtbuild.core.tasks.results import Result
from trtbuild.runtime import user_code
from trtbuild.runtime.batching import Client
from trtbuild.runtime.request import Request
from trtbuild.runtime.session import Session
from trtbuild.runtime.tracking import Tracker
from trtbuild.runtime.video.sources import CLOSE_SECONDS, Frame, Source

_FRAMES_TOGETHER = 8
_MOST_FRAMES_TOGETHER, _MOST_PIXELS_TOGETHER = 32, 64_000_000
"""Over all the sources."""
_log = logging.getLogger("trtbuild.video")


class _Feed:
    """One source's frames that are running, or waiting for the caller."""

    def __init__(self, key: int | str, source: Source, tracker: Tracker | None, ahead: int) -> None:
        self.key, self.source, self.tracker = key, source, tracker
        self.pending: deque[tuple[list[Frame], Future[list[Result]]] | BaseException | None] = deque()
        """It ends in an error or `None`."""
        self._ahead, self._stopped, self._changed = ahead, False, threading.Condition()

    def wait_for_room(self, together: int) -> bool:
        """False once stopped. A live frame would only grow old in a queue."""
        most = 1 if self.source.is_live else max(self._ahead // together, 2)
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or len(self.pending) < most)
        return not self._stopped

    def make_room(self) -> None:
        with self._changed:
            self.pending.popleft()
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()
        self.source.stop()
        for entry in self.pending.copy():
            if isinstance(entry, tuple):
                entry[1].cancel()


class Streams:
    def __init__(self, session: Session, request: Request, sources: Mapping[int | str, Source]) -> None:
        self._session, self._request, runner = session, request, session.runner
        self._models = session.user_code(request)
        to_fill_every_slot = (runner.slots + 1) * (1 if request.tiling else runner.most_rows)
        ahead = max(-(-to_fill_every_slot // max(len(sources), 1)), 2)
        self._share = 1 / max(len(sources), 1) if runner.gpu and not request.tiling else 0
        self._feeds = [
            _Feed(key, source, Tracker.of(session.manifest, request), ahead)
            for key, source in sources.items()
        ]
        self._ready: queue.SimpleQueue[_Feed] = queue.SimpleQueue()
        """A feed is put here once for each of its entries that is done."""

    def results(self, with_frames: bool) -> Generator[Any, None, None]:
        """In order within each source. A source's failure is raised when the others have ended."""
        threads = [
            threading.Thread(target=self._fill, args=(feed,), name="trtbuild-feed", daemon=True)
            for feed in self._feeds
        ]
        failures: dict[int | str, BaseException] = {}
        for thread in threads:
            thread.start()
        try:
            running = len(threads)
            while running:
                feed = self._ready.get()
                if isinstance(entry := feed.pending[0], tuple):
                    frames, results = entry[0], entry[1].result()  # a later entry may have finished first
                    feed.make_room()
                    for frame, result in zip(frames, results, strict=True):
                        result = self._finished(feed, frame, result)
                        item = (result, frame.image.pixels()) if with_frames else result
                        with user_code.running(self._models):
                            yield item
                    continue
                running -= 1
                if entry is not None:
                    failures[feed.key] = entry
                    if running:
                        _log.warning("Source %r has stopped: %s", feed.key, entry)
        finally:
            for feed in self._feeds:
                feed.stop()
            deadline = time.monotonic() + CLOSE_SECONDS
            for thread in threads:
                thread.join(max(deadline - time.monotonic(), 0))
        for error in failures.values():
            if len(threads) == 1 or not isinstance(error, TrtbuildError):
                raise error
        if failures:
            raise InputError(
                listed("Not every source was read", (f"{k!r}: {e}" for k, e in failures.items()))
            )

    def _finished(self, feed: _Feed, frame: Frame, result: Result) -> Result:
        result = dataclasses.replace(
            result, source=feed.key, frame=frame.number, time=frame.time, dropped=frame.dropped
        )
        return feed.tracker.update(result) if feed.tracker else result

    def _fill(self, feed: _Feed) -> None:
        ending, session, client, lends = None, self._session, Client(), feed.source.lends_images
        try:
            with closing(feed.source.frames(session.runner)) as frames:
                groups = self._groups(feed.source, user_code.each(self._models, frames) if lends else frames)
                group: list[Frame] = []
                while feed.wait_for_room(len(group) or 1) and (group := next(groups, [])):
                    future: Future[list[Result]] = Future()
                    session.submit([frame.image for frame in group], self._request, future, client)
                    feed.pending.append((group, future))
                    future.add_done_callback(lambda _: self._ready.put(feed))
                    # An iterator that is always waiting would leave no time for a capture.
                    if group[0].number == 0 and lends:
                        future.exception()
        except BaseException as error:  # the caller's iterable may raise anything
            ending = error
        feed.pending.append(ending)
        self._ready.put(feed)

    def _groups(self, source: Source, frames: Iterator[Frame]) -> Iterator[list[Frame]]:
        """A GPU takes a file's frames several at a time, which spares the host. No other frame waits for company."""
        runner, lends, group = self._session.runner, source.lends_images, list[Frame]()
        enough = -(-_FRAMES_TOGETHER // runner.most_rows) * runner.most_rows
        try:
            for frame in frames:
                # An iterable may fill one buffer again and again.
                taken = runner.take(frame.image, f"Frame {frame.number}", lends, lends and self._request.bgr)
                image = taken() if callable(taken) else taken
                group.append(Frame(image, *frame[1:]))
                most = self._share * min(
                    _MOST_FRAMES_TOGETHER, _MOST_PIXELS_TOGETHER / (image.height * image.width)
                )
                if lends or source.is_live or len(group) >= min(enough, most):
                    yield group
                    group = []
        except Exception:
            yield from filter(None, [group])
            raise
        yield from filter(None, [group])
