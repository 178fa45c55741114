"""Small files that take much memory once they are decoded: maps, and a video's first frame."""

import asyncio
import threading
from contextlib import asynccontextmanager

import numpy as np
import onnx
import pytest

import trtbuild
from tests.frontends.onnx import models as onnx_models
from tests.support import shapes, videos
from trtbuild.core.errors import LimitError
from trtbuild.runtime.request import Request
from trtbuild.runtime.video.sources import VideoSource
from trtbuild_api.http.app import Application
from trtbuild_api.service.inference.images import ImageFile
from trtbuild_api.service.inference.videos import jpeg_lines
from trtbuild_api.service.problems import OverloadError
from trtbuild_api.service.settings import Settings

MIB, MOST_PIXELS = 1 << 20, 1_000_000


def blank(side):
    return ImageFile(shapes.encode(np.zeros((side, side, 3), np.uint8)), "blank.png")


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    """A depth engine and its service, in which another request holds half of the 2 MiB."""
    folder = tmp_path_factory.mktemp("sizes")
    text = "(float[1,3,32,32] x) => (float[1,1,32,32] y) { y = ReduceMean<axes=[1]>(x) }"
    onnx.save(onnx_models.model(text), folder / "net.onnx")
    bundle = trtbuild.build(folder / "net.onnx", head="depth", verify=False).save(folder / "depth.trt")
    settings = Settings(max_queued_mb=2, max_pixels=MOST_PIXELS, max_decoded_pixels=MOST_PIXELS)

    @asynccontextmanager
    async def started():
        await (application := Application(settings, [bundle])).start()
        application.inference.admit().hold(MIB)
        try:
            yield application.inference, await application.inference.resolve("depth")
        finally:
            await application.stop()

    return started


def test_maps_count_against_the_limits(serving, tmp_path):
    async def photo(service, engine, admission, side):
        await service.predict(engine, [blank(side)], Request.of(engine.manifest), admission)

    async def frame(service, engine, admission, side):
        async with service.stream(engine, Request.of(engine.manifest), admission) as stream:
            await stream.predict(blank(side))

    async def video(service, engine, admission, side):
        with videos.write(tmp_path / "a.mp4", [np.zeros((side, side, 3), np.uint8)]).open("rb") as file:
            async with service.stream(engine, Request.of(engine.manifest), admission) as stream:
                assert len([x async for x in stream.predict_video(file)]) == 1

    async def scenario():
        async with serving() as (service, engine):
            # A map takes 4 bytes a pixel. A video of 150 by 150 would fit, but for its maps.
            for run, fits, too_large in ((photo, 500, 520), (frame, 500, 520), (video, 140, 150)):
                with pytest.raises(OverloadError, match="MAX_QUEUED_MB"):
                    await run(service, engine, admission := service.admit(), too_large)
                admission.release()
                await run(service, engine, admission := service.admit(), fits)
                admission.release()
            with pytest.raises(LimitError, match=r"maps would have .*MAX_DECODED_PIXELS"):
                await service.predict(engine, [blank(720)] * 2, Request.of(engine.manifest), service.admit())

    asyncio.run(scenario())


def test_a_videos_first_frame_counts_as_the_largest_image_until_it_is_decoded(serving, tmp_path, monkeypatch):
    clip = videos.write(tmp_path / "a.mp4", [np.zeros((16, 16, 3), np.uint8)] * 2)
    frames, has_begun, may_go_on = VideoSource.frames, threading.Event(), threading.Event()

    def held_frames(source):
        has_begun.set()
        may_go_on.wait(120)
        yield from frames(source)

    async def scenario():
        async with serving() as (service, _):
            with clip.open("rb") as file:
                lines = jpeg_lines(file, service.threads, service.settings, service.admit())
                first = asyncio.ensure_future(anext(lines))
                await asyncio.to_thread(has_begun.wait, 120)
                image = asyncio.create_task(service.render(blank(16)))
                done, _ = await asyncio.wait([image], timeout=0.3)
                may_go_on.set()
                assert not done
                await asyncio.wait_for(asyncio.gather(first, image), 120)  # while the video is still open
                assert len([line async for line in lines]) == 1

    monkeypatch.setattr(VideoSource, "frames", held_frames)
    asyncio.run(scenario())
