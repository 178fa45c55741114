"""A form whose files go to the data folder as they arrive. Starlette keeps the first MiB of each in memory."""

import tempfile
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import IO, BinaryIO, cast

from fastapi import HTTPException, Request
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import FormParser, MultiPartException, MultiPartParser

from trtbuild_api.http.context import context_of

_UNCOUNTED_BYTES = 1 << 18  # so that a server which is full of inference still takes builds


class _Stretch:
    """One upload's bytes in the file that all share, so that a thousand uploads need one descriptor."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool, self._start, self._size, self._position = spool, 0, 0, 0

    def write(self, data: bytes) -> None:
        if not self._size:
            self._start = self._spool.tell()
        self._size += self._spool.write(data)

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, count: int) -> bytes:
        self._spool.seek(self._start + self._position)
        data = self._spool.read(min(count, self._size - self._position))
        self._position += len(data)
        return data


class _Parser(MultiPartParser):
    spool: IO[bytes]

    def on_headers_finished(self) -> None:
        super().on_headers_finished()
        if upload := self._current_part.file:
            upload.file.close()
            stretch = cast(BinaryIO, _Stretch(self.spool))
            self._current_part.file = UploadFile(stretch, size=0, filename=upload.filename)


async def _counted(request: Request, spool: IO[bytes]) -> AsyncGenerator[bytes, None]:
    """The body. What the parser has not put in `spool` is in memory, and a form may have a thousand fields."""
    received = held = 0
    async for chunk in request.stream():
        yield chunk
        received += len(chunk)
        if (kept := received - spool.tell() - _UNCOUNTED_BYTES) > held:
            context_of(request).admission.hold(kept - held)
            held = kept


@asynccontextmanager
async def spooled_form(request: Request) -> AsyncIterator[FormData]:
    kind = request.headers.get("content-type", "").lower()
    with tempfile.TemporaryFile(dir=request.app.state.service.store.files.folder) as spool:
        async with aclosing(_counted(request, spool)) as stream:
            try:
                if kind.startswith("multipart/form-data"):
                    parser = _Parser(request.headers, stream)
                    parser.spool = spool
                    form = await parser.parse()
                elif kind.startswith("application/x-www-form-urlencoded"):
                    form = await FormParser(request.headers, stream).parse()
                else:
                    form = FormData()
            except MultiPartException as error:
                raise HTTPException(400, error.message) from None
        yield form
