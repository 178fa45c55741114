"""The two clients."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import Literal, Self, Unpack

from trtbuild_client.blocking import call, each, finish
from trtbuild_client.catalog import Catalog
from trtbuild_client.frames import AsyncStream
from trtbuild_client.inference import FrameOptions, Inference
from trtbuild_client.jobs import AnyJob
from trtbuild_client.progress import Report
from trtbuild_client.session import Calls
from trtbuild_client.wires import AsyncWire, BlockingWire


class AsyncClient(Catalog, Inference):
    """A trtbuild service, for asyncio."""

    _wire = AsyncWire

    async def close(self) -> None:
        await self._session.wire.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Stream:
    """One camera's frames and their results."""

    def __init__(self, stream: AsyncStream) -> None:
        self._async, self.engine_id, self.device = stream, stream.engine_id, stream.device

    predict = call(AsyncStream.predict)
    send = call(AsyncStream.send)
    receive = call(AsyncStream.receive)

    @property
    def outstanding(self) -> int:
        return self._async.outstanding


class Client(Calls):
    """A trtbuild service. Calls block, and threads may share a client."""

    _wire = BlockingWire

    build = call(AsyncClient.build)
    rebuild = call(AsyncClient.rebuild)
    upgrade = call(AsyncClient.upgrade)
    evaluate = call(AsyncClient.evaluate)
    get_build = call(AsyncClient.get_build)
    get_evaluation = call(AsyncClient.get_evaluation)
    log = call(AsyncClient.log)

    predict = call(AsyncClient.predict)
    infer = call(AsyncClient.infer)
    video = each(AsyncClient.video)

    builds = each(AsyncClient.builds)
    engines = each(AsyncClient.engines)
    evaluations = each(AsyncClient.evaluations)
    names = each(AsyncClient.names)
    history = each(AsyncClient.history)

    get_name = call(AsyncClient.get_name)
    move = call(AsyncClient.move)
    protect = call(AsyncClient.protect)
    set_gate = call(AsyncClient.set_gate)
    rollback = call(AsyncClient.rollback)
    delete_name = call(AsyncClient.delete_name)

    get_engine = call(AsyncClient.get_engine)
    delete_engine = call(AsyncClient.delete_engine)
    download_plan = call(AsyncClient.download_plan)
    download_bundle = call(AsyncClient.download_bundle)
    download_export = call(AsyncClient.download_export)
    prune = call(AsyncClient.prune)
    close = call(AsyncClient.close)

    def wait(self, job: AnyJob, *, progress: Report | bool = True, timeout: float | None = None) -> AnyJob:
        """The job once it has succeeded. It goes on if the wait ends first."""
        return finish(self._async.wait(job, progress=progress, timeout=timeout))

    def cancel(self, job: AnyJob) -> AnyJob:
        return finish(self._async.cancel(job))

    @contextmanager
    def stream(
        self,
        ref: str,
        *,
        track: bool = True,
        channels: Literal["rgb", "bgr"] = "rgb",
        **thresholds: Unpack[FrameOptions],
    ) -> Generator[Stream]:
        """A WebSocket for one camera's frames, with a tracker of its own."""
        manager = self._async.stream(ref, track=track, channels=channels, **thresholds)
        stream = finish(manager.__aenter__())
        try:
            yield Stream(stream)
        finally:
            finish(manager.__aexit__(None, None, None))

    @property
    def _async(self) -> AsyncClient:
        """The same calls, on this client's blocking wire."""
        twin = object.__new__(AsyncClient)
        twin._session = self._session
        return twin

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
