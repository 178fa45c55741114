"""Watching for a client that leaves."""

import asyncio
import gc
import weakref

from starlette.requests import Request

from trtbuild_api.http.disconnects import WhileConnected


def test_a_watched_request_is_freed_without_the_garbage_collector(request):
    async def watched():
        is_watched = asyncio.Event()

        async def receive():
            is_watched.set()
            await asyncio.Future()

        with WhileConnected(slow := Request({"type": "http"}, receive)):
            await is_watched.wait()
        return weakref.ref(slow)

    gc.disable()
    request.addfinalizer(gc.enable)
    assert asyncio.run(watched())() is None
