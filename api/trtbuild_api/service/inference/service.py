"""`InferenceService`: everything about serving that does not depend on the transport."""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager

import numpy as np

from trtbuild import Result
from trtbuild.core.files import MIB
from trtbuild.core.images.decode import read_image
from trtbuild.core.images.draw import encode_jpeg
from trtbuild.core.tasks import gives_maps
from trtbuild.runtime.batching import Client
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.request import Request
from trtbuild.runtime.secondary import Secondary
from trtbuild.runtime.tracking import Tracker
from trtbuild.serving import plan_fit
from trtbuild_api.service import observe
from trtbuild_api.service.access import Keys
from trtbuild_api.service.inference.admission import Admission, Capacity
from trtbuild_api.service.inference.catalog import Catalog
from trtbuild_api.service.inference.images import ImageFile, naming_the_limit
from trtbuild_api.service.inference.oip import Bytes, Tensors
from trtbuild_api.service.inference.pool import EnginePool
from trtbuild_api.service.inference.resolver import best_for
from trtbuild_api.service.inference.served import Usage
from trtbuild_api.service.inference.threads import ThreadPools
from trtbuild_api.service.inference.triton import IndexEntry, asks_for_added_outputs
from trtbuild_api.service.inference.videos import MAP_BYTES_PER_PIXEL, FrameStream
from trtbuild_api.service.problems import NotFoundError, StoppingError
from trtbuild_api.service.schemas import Engine
from trtbuild_api.service.settings import Settings

_GOODBYE_SECONDS = 2
"""Streams end this long before the drain does, so that their clients can be told why."""


class InferenceService:
    """Keys, admission, names, engines and metrics. Each of a server's processes has one, on its event loop.

    For each request, a transport calls `admit`, checks `keys`, calls `resolve`, runs the engine, and calls `finish`.
    It reports whatever is raised with `problem_for`.
    """

    def __init__(self, settings: Settings, gpus: Sequence[Gpu], catalog: Catalog) -> None:
        self.settings, self.gpus, self.catalog = settings, gpus, catalog
        self.device = ", ".join(f"cuda:{gpu.index}" for gpu in gpus) or "cpu"
        self.keys = Keys(settings.api_keys)
        self.threads = ThreadPools(settings)
        self.engines = EnginePool(catalog, settings, gpus, self.threads)
        self._capacity = Capacity(settings)
        self._streams: set[asyncio.Timeout] = set()
        self._streams_end_at: float | None = None
        self._timers = observe.NameTimers(settings.max_metric_names)
        observe.QUEUE_DEPTH.labels("requests").set_function(lambda: self._capacity.requests)

    def admit(self) -> Admission:
        return Admission(self._capacity)

    def finish(self, admission: Admission, status: int, seconds: float) -> None:
        admission.release()
        if admission.engine_name:
            self._timers.observe(admission.engine_name, status, seconds)

    def drain(self) -> None:
        """The server is stopping. Streams that are still running as its `drain_seconds` run out are ended."""
        seconds = self.settings.drain_seconds
        self._streams_end_at = asyncio.get_running_loop().time() + max(
            seconds - _GOODBYE_SECONDS, seconds / 2
        )
        for deadline in self._streams:
            deadline.reschedule(self._streams_end_at)

    async def resolve(self, ref: str, version: str = "1", admission: Admission | None = None) -> Engine:
        """The engine of an id or a name. With `admission`, the request counts in that name's metrics."""
        engine = await self.engines.resolve(ref)
        if version not in ("1", engine.id):  # many clients always ask for version 1
            raise NotFoundError(f"{ref} has no version {version[:80]!r}. Its version is {engine.id}.")
        if admission:
            admission.engine_name = ref if ref != engine.id else next(iter(engine.names), "(unnamed)")
        return engine

    async def input_buffer(self, engine: Engine, size: int) -> Bytes:
        """Where to receive a request's tensors, so that they reach the engine with no further copy on the host."""
        most = sum(math.prod(x.max_shape) * np.dtype(x.dtype).itemsize for x in engine.manifest.inputs)
        if size > most + MIB:  # it will be refused, and must not take the pool's room for good
            return np.empty(size, np.uint8)
        served = await self.engines.acquire(engine.id)
        try:
            return served.input_pool.take(size)
        finally:
            self.engines.release(served)

    async def infer(self, engine: Engine, tensors: Tensors, names: Sequence[str] = ()) -> tuple[Tensors, str]:
        """The outputs in `names` at least, or with none the engine's own, and the device that made them."""
        has_added = names and asks_for_added_outputs(engine.manifest, names)
        served = await self.engines.acquire(engine.id)
        try:
            if has_added:
                return await served.infer_for_ultralytics(tensors, set(names))
            return await served.infer(tensors)
        finally:
            self.engines.release(served)

    async def predict(
        self, engine: Engine, images: Sequence[ImageFile], request: Request, admission: Admission
    ) -> list[Result]:
        """A result for each image. The first failure drops the rest."""
        if gives_maps(engine.manifest):
            await self._admit_maps(images, admission)
        served, client, usage = await self.engines.acquire(engine.id), Client(), Usage()
        try:
            if len(images) == 1:
                return [await served.predict(images[0], request, client, usage)]
            # Not a TaskGroup, whose errors are cycles that would keep the images in memory.
            tasks = [asyncio.create_task(served.predict(image, request, client, usage)) for image in images]
            try:
                return await asyncio.gather(*tasks)
            finally:
                while tasks:
                    tasks.pop().cancel()
        finally:
            self.engines.release(served)

    async def _admit_maps(self, images: Sequence[ImageFile], admission: Admission) -> None:
        """A small file can have a huge map, and all of a request's are kept until it is answered."""
        each = await self.threads.run(lambda: [math.prod(x.sides()) for x in images], is_long=False)
        pixels = sum(x for x in each if x <= self.settings.max_pixels)  # decoding refuses the others
        if len(images) > 1:
            self.settings.check("max_decoded_pixels", pixels, "The request's maps would have {} pixels")
        admission.hold(pixels * MAP_BYTES_PER_PIXEL)

    @asynccontextmanager
    async def with_secondary(
        self, engine: Engine, request: Request, ref: str | None, classes: Iterable[str] | None
    ) -> AsyncIterator[tuple[Request, str | None]]:
        """`request` with the secondary model `ref`, if there is one, and its id. It is kept even if its name moves."""
        second = None if ref is None else (await self.resolve(ref)).id
        served = await self.engines.acquire(second) if second else None
        try:
            secondary = Secondary.of(engine.manifest, served.sessions if served else [], classes)
            yield request._replace(secondary=secondary), second
        finally:
            if served:
                self.engines.release(served)

    @asynccontextmanager
    async def stream(
        self, engine: Engine, request: Request, admission: Admission
    ) -> AsyncIterator[FrameStream]:
        """For a video or live frames. It keeps this engine, even if its name moves."""
        async with self.streaming(admission):
            tracker = Tracker.of(engine.manifest, request)
            served = await self.engines.acquire(engine.id)
            try:
                yield FrameStream(
                    served, self.threads, self.settings, admission, engine.manifest, request, tracker
                )
            finally:
                self.engines.release(served)

    @asynccontextmanager
    async def streaming(self, admission: Admission) -> AsyncIterator[None]:
        """Counts the block among the streams. It raises `StoppingError` if the server cannot wait for its end."""
        admission.open_stream()
        self._streams.add(deadline := asyncio.timeout_at(self._streams_end_at))
        try:
            async with deadline:
                yield
        except TimeoutError:
            if deadline.expired():
                raise StoppingError from None
            raise
        finally:
            self._streams.remove(deadline)

    async def render(self, image: ImageFile, result: Result | None = None) -> bytes:
        """The image as an upright JPEG, with `result` drawn on it."""

        def encode() -> bytes:
            with observe.ENCODE.time(), naming_the_limit():
                pixels = read_image(*image, self.settings.max_pixels)
                return encode_jpeg(pixels if result is None else result.draw(pixels))

        async with self.threads.room_for_file(image, Client()):
            return await self.threads.run(encode)

    async def index(self) -> list[IndexEntry]:
        """Every name, and the id of each engine that has none."""
        models, pages = defaultdict(list), [await self.catalog.page(None, 1000)]
        while cursor := pages[-1].next:
            pages.append(await self.catalog.page(int(cursor), 1000))
        for engine in (engine for page in pages for engine in page.items):
            for name in engine.names or [engine.id]:
                models[name].append(engine)
        return [self._entry(name, best_for(self.gpus, models[name][::-1])) for name in sorted(models)]

    def _entry(self, name: str, engine: Engine) -> IndexEntry:
        if not self.gpus or plan_fit(engine.manifest, self.gpus)[0]:
            return IndexEntry(name=name, version=engine.id, state="READY")
        reason = "It was built for another GPU or TensorRT version. Rebuild it."
        return IndexEntry(name=name, version=engine.id, state="UNAVAILABLE", reason=reason)

    async def check_ready(self, *, with_catalog: bool = True) -> None:
        """Raises if a GPU cannot be used, or the engines cannot be looked up."""
        for gpu in self.gpus:
            gpu.check_health()
        if with_catalog:
            await self.catalog.check_ready()
