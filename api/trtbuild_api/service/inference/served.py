"""One engine in service, as the event loop uses it. Each request goes to the session of its least busy GPU."""

import asyncio
import dataclasses
import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence, Set
from typing import Any

from trtbuild import Result
from trtbuild.core.errors import LimitError
from trtbuild.core.images.image import Image
from trtbuild.core.tasks import gives_maps
from trtbuild.runtime import ultralytics
from trtbuild.runtime.batching import Client, Job
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.request import Request
from trtbuild.runtime.runner import Runner
from trtbuild.runtime.session import Session
from trtbuild_api.service import observe
from trtbuild_api.service.inference.images import ImageFile, naming_the_limit
from trtbuild_api.service.inference.oip import Tensors
from trtbuild_api.service.inference.semaphore import FairSemaphore
from trtbuild_api.service.inference.threads import ThreadPools
from trtbuild_api.service.problems import forget_frames
from trtbuild_api.service.settings import Limits

ORDINARY_PIXELS = 2_200_000
"""Up to full HD, an image is decoded without first asking its size."""
_TILES_FOR_EACH_IMAGE = 8
_LONGEST_MAP = 65_535  # scaling holds a whole row for each class


class _RequestLimitError(LimitError):
    """Unlike an image that is too large to be ordinary, it is no reason to try again."""


@dataclasses.dataclass
class Usage:
    """What one request's images have needed so far. Any thread appends."""

    pieces: list[int] = dataclasses.field(default_factory=list)
    """Counts of tiles and crops."""
    map_pixels: list[int] = dataclasses.field(default_factory=list)


class Served:
    """Make it on the event loop."""

    def __init__(self, sessions: Sequence[Session], threads: ThreadPools, limits: Limits) -> None:
        self.sessions, self._threads, self._limits = sessions, threads, limits
        self.users, self._load = 0, [0] * len(sessions)
        self._inbox, self._unsent = _Inbox(), [list[Job]() for _ in sessions]
        self._gpus, self._videos = [x.runner.gpu for x in sessions], itertools.cycle(sessions)
        runner = sessions[0].runner
        self.input_pool = runner.input_pool  # every GPU can read any pinned memory
        to_feed_every_slot = max((runner.slots + 1) * runner.most_rows, 16) * len(sessions)
        self._ordinary = FairSemaphore(min(to_feed_every_slot, threads.most_pixels // ORDINARY_PIXELS))
        for session in sessions:
            session.queue.on_batch = _observe_batch

    @property
    def memory_bytes(self) -> int:
        return max(session.runner.memory_bytes for session in self.sessions)

    @property
    def waiting(self) -> int:
        return sum(len(session.queue) for session in self.sessions)

    async def predict(
        self, image: ImageFile | Image, request: Request, client: Client, usage: Usage | None = None
    ) -> Result:
        """A large file waits for room among the decoded pixels, and holds up no ordinary one meanwhile.

        Images that share a `usage` count against the same limits on tiles, crops and maps.
        """
        run = functools.partial(self._run, image, request, client, usage or Usage())
        if not isinstance(image, ImageFile):
            return await run(0, is_long=request.tiling is not None)
        if not request.tiling:
            await self._ordinary.take(1, client)
            try:
                return await run(min(ORDINARY_PIXELS, self._limits.max_pixels), is_long=False)
            except _RequestLimitError:
                raise
            except LimitError:
                pass
            finally:
                self._ordinary.give_back(1)
        async with self._threads.room_for_file(image, client):
            return await run(self._limits.max_pixels, is_long=True)

    async def infer(self, tensors: Tensors, *, head: bool = False) -> tuple[Tensors, str]:
        """The outputs, or those of the head plan, and the device that made them."""
        index, answer = self._least_busy(), _Answer(self._inbox)
        try:
            job = self.sessions[index].tensor_job(tensors, answer, head=head)
            # Requests that the event loop has already read go together, at no wait.
            if not self._unsent[index]:
                self._inbox.loop.call_soon(self._send, index)
            self._unsent[index].append(job)
            return await answer.future, self.sessions[index].runner.device
        finally:
            self._load[index] -= 1

    async def infer_for_ultralytics(self, tensors: Tensors, names: Set[str]) -> tuple[Tensors, str]:
        """As `infer`, with the outputs that are added for that client. `names` are all that is needed."""
        runner, (head, device) = self.sessions[0].runner, await self.infer(tensors, head=True)
        outputs = await self._threads.run(functools.partial(ultralytics.from_head, runner.manifest, head))
        if names <= outputs.keys():
            return outputs, device
        if runner.manifest.adapter and runner.manifest.head_plan:
            return outputs | (await self.infer(tensors))[0], device
        return outputs | await self._threads.run(functools.partial(runner.outputs_of_head, head)), device

    def runner_for_video(self) -> Runner:
        """Whose GPU is to decode one. They take turns."""
        return next(self._videos).runner

    def close(self) -> None:
        """Blocks until running work is done."""
        for session in self.sessions:
            session.close()

    async def _run(
        self,
        image: ImageFile | Image,
        request: Request,
        client: Client,
        usage: Usage,
        max_pixels: int,
        *,
        is_long: bool,
    ) -> Result:
        index, answer = (
            self._least_busy(image.gpu if isinstance(image, Image) else None),
            _Answer(self._inbox),
        )
        session = self.sessions[index]
        last = request.secondary.sessions[0] if request.secondary else session

        def decoded() -> Image:
            if isinstance(found := image, ImageFile):
                started = time.perf_counter()
                with naming_the_limit():
                    found = session.runner.decode(*found, max_pixels)
                observe.DECODE.observe(time.perf_counter() - started)
            if request.tiling:
                usage.pieces.append(request.tiling.count(found.height, found.width))
                self._check_tiles(sum(usage.pieces))
            if (side := max(found.height, found.width)) > _LONGEST_MAP and gives_maps(last.manifest):
                raise _RequestLimitError(
                    f"An image has a side of {side:,}, and a map's limit is {_LONGEST_MAP:,}."
                )
            return found

        if request.secondary:
            admit = functools.partial(self._admit_crops, usage, gives_maps(last.manifest))
            request = request._replace(secondary=dataclasses.replace(request.secondary, admit=admit))
        try:
            start = self._threads.start_long if is_long else self._threads.start_short
            session.submit([decoded], request, answer, client, start)
            results: list[Result] = await answer.future
            return results[0]
        except Exception as error:
            forget_frames(error)
            raise
        finally:
            self._load[index] -= 1

    def _check_tiles(self, count: int) -> None:
        if count > (most := _TILES_FOR_EACH_IMAGE * self._limits.max_images):
            raise LimitError(
                f"The request needs at least {count:,} tiles, over the limit of {most:,}, which is "
                f"{_TILES_FOR_EACH_IMAGE} times TRTBUILD_MAX_IMAGES. Raise tile, lower overlap, or send fewer images."
            )

    def _admit_crops(self, usage: Usage, are_maps: bool, count: int, pixels: int) -> None:
        usage.pieces.append(count)
        advice = "Raise conf, lower max_det, or choose secondary_classes."
        if (total := sum(usage.pieces)) > (most := _TILES_FOR_EACH_IMAGE * self._limits.max_images):
            raise _RequestLimitError(
                f"The request needs at least {total:,} crops and tiles, over the limit of {most:,}, which is "
                f"{_TILES_FOR_EACH_IMAGE} times TRTBUILD_MAX_IMAGES. {advice}"
            )
        if are_maps:  # they are kept until the whole request is answered
            usage.map_pixels.append(pixels)
            pixels = sum(usage.map_pixels)
        if pixels > self._threads.most_pixels:
            raise _RequestLimitError(
                f"The crops have {pixels:,} pixels, over this process's share of "
                f"TRTBUILD_MAX_DECODED_PIXELS, {self._threads.most_pixels:,}. {advice}"
            )

    def _send(self, index: int) -> None:
        jobs, self._unsent[index] = self._unsent[index], []
        self.sessions[index].queue.submit(*jobs)

    def _least_busy(self, holder: Gpu | None = None) -> int:
        """What a GPU holds can run only there."""
        index = self._gpus.index(holder) if holder else self._load.index(min(self._load))
        self._load[index] += 1
        return index


class _Inbox:
    """Calls from other threads to the event loop. A batch's answers wake it once, not once each."""

    def __init__(self) -> None:
        self.loop, self._is_due = asyncio.get_running_loop(), False
        self._calls: deque[tuple[asyncio.Future[Any], Callable[[Any], None], Any]] = deque()

    def post(self, future: asyncio.Future[Any], setter: Callable[[Any], None], outcome: Any) -> None:
        self._calls.append((future, setter, outcome))
        if not self._is_due:
            self._is_due = True
            self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_due = False
        while self._calls:
            future, setter, outcome = self._calls.popleft()
            if not future.done():
                setter(outcome)


class _Answer:
    """An event loop's future, which a session's threads can settle."""

    __slots__ = ("_inbox", "cancelled", "future")

    def __init__(self, inbox: _Inbox) -> None:
        self._inbox, self.future = inbox, inbox.loop.create_future()
        self.cancelled = self.future.cancelled

    def set_result(self, result: Any) -> None:
        self._inbox.post(self.future, self.future.set_result, result)

    def set_exception(self, error: BaseException) -> None:
        self._inbox.post(self.future, self.future.set_exception, error)


def _observe_batch(batch: list[Job], started: float, ended: float) -> None:
    observe.RUN.observe(ended - started)
    observe.BATCH_SIZE.observe(sum(job.rows for job in batch))
    for job in batch:
        observe.QUEUE.observe(started - job.queued_at)
