"""Run an engine on images, tensors, a video or a stream of frames."""

import json
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from typing import Any, Literal, TypedDict, Unpack

from numpy.typing import ArrayLike, NDArray

from trtbuild_client import tensors
from trtbuild_client.frames import AsyncStream
from trtbuild_client.records import Prediction
from trtbuild_client.results import Result
from trtbuild_client.session import Calls, checked, segment, understanding
from trtbuild_client.uploads import File, Image, checked_channels, file_part, image_file, one_or_many

Size = int | str | tuple[int, int]


class Thresholds(TypedDict, total=False):
    """What is left out is as the engine was built."""

    conf: float | None
    iou: float | None
    max_det: int | None
    classes: Iterable[int | str] | int | str | None
    agnostic: bool | None
    size: Size | None
    secondary: str | None
    secondary_classes: Iterable[int | str] | int | str | None


class FrameOptions(Thresholds, total=False):
    tile: Size | None
    overlap: float | None


class Inference(Calls):
    async def predict(
        self,
        ref: str,
        images: Image | Iterable[Image],
        *,
        tile: Size | None = None,
        overlap: float | None = None,
        channels: Literal["rgb", "bgr"] = "rgb",
        **thresholds: Unpack[Thresholds],
    ) -> list[Result]:
        """A result for each image: a path, a file's bytes, a Pillow image, or an array of those `channels`."""
        checked_channels(channels)
        path, listed = f"/v1/engines/{segment(ref)}/predict", one_or_many(images)
        query = _query({**thresholds, "tile": tile, "overlap": overlap})
        if not listed:
            return []
        parts = await self._session.wire.run(
            lambda: [("image", image_file(image, channels)) for image in listed]
        )
        answer = await self._session.record(
            Prediction, "POST", path, query=query, files=parts, repeatable=True
        )
        with understanding():
            about, second = (answer.engine_id, answer.device), answer.secondary_id or ""
            return [Result.from_dict(x, *about, secondary_id=second) for x in answer.results]

    async def infer(
        self, ref: str, inputs: Mapping[str, ArrayLike], *, outputs: str | Iterable[str] = ()
    ) -> dict[str, NDArray[Any]]:
        """Every output by name, or only `outputs`. No input is converted to another type."""
        content, headers = tensors.encode(inputs, one_or_many(outputs))
        path = f"/v2/models/{segment(ref)}/infer"
        answer = await self._session.fetch("POST", path, content=content, headers=headers, repeatable=True)
        with understanding():
            return tensors.decode(*answer)

    async def video(
        self, ref: str, file: File, *, track: bool = False, **thresholds: Unpack[FrameOptions]
    ) -> AsyncGenerator[Result]:
        """Upload a video, and yield each frame's result as it arrives."""
        session, path = self._session, f"/v1/engines/{segment(ref)}/video"
        query = _query({**thresholds, "track": track})
        async with AsyncExitStack() as stack:
            parts = [file_part("video", file, stack.enter_context(ExitStack()))]
            response = await session.retrying(
                lambda: stack.enter_async_context(session.open("POST", path, query, files=parts)),
                repeatable=True,
            )
            async for line in session.lines(response):
                with understanding():
                    message = checked(json.loads(line), response.headers.get("x-request-id"))
                    if message.get("done"):
                        return
                    about = response.headers["x-engine-id"], response.headers["x-device"]
                    second = response.headers.get("x-secondary-id", "")
                    result = Result.from_dict(message, *about, tracked=track, secondary_id=second)
                yield result
        raise session.cut("the results ended before the video did.")

    @asynccontextmanager
    async def stream(
        self,
        ref: str,
        *,
        track: bool = True,
        channels: Literal["rgb", "bgr"] = "rgb",
        **thresholds: Unpack[FrameOptions],
    ) -> AsyncGenerator[AsyncStream]:
        """A WebSocket for one camera's frames, with a tracker of its own."""
        checked_channels(channels)
        path, query = (
            f"/v1/engines/{segment(ref)}/stream",
            _query({**thresholds, "track": track}),
        )

        async def attempt() -> tuple[AsyncStream, AsyncExitStack]:
            async with AsyncExitStack() as stack:
                socket = await stack.enter_async_context(self._session.connect(path, query))
                return await AsyncStream._greeted(self._session, socket, track, channels), stack.pop_all()

        stream, opened = await self._session.retrying(attempt, repeatable=True)
        async with opened:
            yield stream


def _query(given: dict[str, Any]) -> dict[str, Any]:
    for name in ("size", "tile"):
        if isinstance(sides := given.get(name), tuple | list):
            given[name] = "x".join(map(str, sides))
    for name in ("classes", "secondary_classes"):
        if isinstance(classes := given.get(name), Iterable) and not isinstance(classes, str):
            given[name] = list(map(str, classes))
            if not given[name]:  # a query cannot tell that from None
                raise ValueError(f"{name} is empty, so nothing would be kept. Give None to keep every class.")
    return given
