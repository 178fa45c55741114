"""Several sources of frames through one pipeline. A thread for each decodes while the engine runs."""

import dataclasses
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np

from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.errors import InputError, TrtbuildError, listed
from trtbuild.core.images.decode import read_image
from trtbuild.core.tasks.results import Result
from trtbuild.core.tasks.thresholds import Thresholds
from trtbuild.runtime.batcher import Job
from trtbuild.runtime.gpu_pipeline import GpuPipeline
from trtbuild.runtime.pipeline import Pipeline
from trtbuild.runtime.tensors import cuda_interface
from trtbuild.runtime.tracking import Tracker
from trtbuild.runtime.video.sources import CLOSE_SECONDS, Frame, Source

Start = Callable[[Any], Future[Result]]
"""Starts the work on one image."""
_log = logging.getLogger("trtbuild.video")


class _Feed:
    """One source's frames that are running, or waiting for the caller."""

    def __init__(self, key: int | str, source: Source, tracker: Tracker | None, ahead: int) -> None:
        self.key, self.source, self.tracker = key, source, tracker
        self.pending: deque[tuple[Frame, Future[Result]] | BaseException | None] = deque()
        """It ends in an error or `None`."""
        self._ahead, self._stopped, self._changed = ahead, False, threading.Condition()

    def wait_for_room(self) -> bool:
        """False once stopped. A live frame would only grow old in a queue."""
        most = 1 if self.source.is_live else self._ahead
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
    def __init__(self, pipeline: Pipeline, sources: Mapping[int | str, Source], *, track: bool) -> None:
        self._pipeline = pipeline
        to_fill_every_lane = (pipeline.lanes + 1) * pipeline.most_rows
        ahead = max(-(-to_fill_every_lane // max(len(sources), 1)), 2)
        self._feeds = [
            _Feed(key, source, Tracker(pipeline.manifest) if track else None, ahead)
            for key, source in sources.items()
        ]
        self._ready: queue.SimpleQueue[_Feed] = queue.SimpleQueue()
        """A feed is put here once for each of its entries that is done."""

    def batched(
        self, preprocess: Preprocess, thresholds: Thresholds, with_frames: bool
    ) -> Generator[Any, None, None]:
        """Frames of different sources share batches."""

        def start(image: Any) -> Future[Result]:
            batcher.submit(job := Job(*self._pipeline.prepare_picture(image, preprocess, thresholds)))
            future: Future[Result] = job.future
            return future

        with closing(self._pipeline.start_batching()) as batcher:
            yield from self._results(start, with_frames)

    def one_by_one(self, predict: Callable[[Any], Result], with_frames: bool) -> Generator[Any, None, None]:
        """For frames that fill batches themselves, as tiles do."""

        def start(image: Any) -> Future[Result]:
            return running.submit(predict, image)

        with ThreadPoolExecutor(self._pipeline.lanes) as running:
            yield from self._results(start, with_frames)

    def _results(self, start: Start, with_frames: bool) -> Generator[Any, None, None]:
        """In order within each source. A source's failure is raised when the others have ended."""
        threads = [
            threading.Thread(target=self._fill, args=(feed, start), name="trtbuild-feed", daemon=True)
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
                    result = self._finished(feed, *entry)
                    yield (result, entry[0].image) if with_frames else result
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

    def _finished(self, feed: _Feed, frame: Frame, future: Future[Result]) -> Result:
        result = future.result()  # a later frame may have finished first, on another lane
        feed.make_room()
        result = dataclasses.replace(
            result, source=feed.key, frame=frame.number, time=frame.time, dropped=frame.dropped
        )
        return feed.tracker.update(result) if feed.tracker else result

    def _fill(self, feed: _Feed, start: Start) -> None:
        ending = None
        try:
            with closing(feed.source.frames()) as frames:
                while feed.wait_for_room() and (frame := next(frames, None)):
                    if feed.source.lends_images:
                        frame = frame._replace(image=self._own(frame.image, frame.number))
                    future = start(frame.image)
                    feed.pending.append((frame, future))
                    future.add_done_callback(lambda _: self._ready.put(feed))
        except BaseException as error:  # the caller's iterable may raise anything
            ending = error
        feed.pending.append(ending)
        self._ready.put(feed)

    def _own(self, image: Any, number: int) -> Any:
        """A copy, because an iterable may fill one buffer again and again."""
        if isinstance(self._pipeline, GpuPipeline) and cuda_interface(image):
            return self._pipeline.taken(image, number, copy=True)
        return read_image(image.copy() if isinstance(image, np.ndarray) else image, f"Frame {number}")
