"""Parameters, OpenAPI fragments and responses that several routes use."""

from typing import Annotated, Any

from fastapi import Query, Response
from starlette.types import Receive, Scope, Send

from trtbuild_api.http.exchange import Headers
from trtbuild_api.service.schemas import Status

Limit = Annotated[int, Query(ge=1, le=1000, description="Most items on a page.")]
Cursor = Annotated[int | None, Query(ge=0, lt=2**31, description="The previous page's `next`.")]
ByName = Annotated[
    str | None, Query(description="Builds that were submitted under this name, or have had it.")
]
ByTags = Annotated[list[str] | None, Query(description="Builds with this tag. Repeat it to ask for several.")]
ByStatus = Annotated[Status | None, Query()]
ByHash = Annotated[str | None, Query(pattern="^[0-9a-f]{64}$", description="As `sha256sum` prints it.")]
Target = Annotated[str | None, Query(description="Picks among a name's engines, as in `sm89`.")]
_JSON = [(b"content-type", b"application/json")]
FILE = {"type": "string", "format": "binary"}
REF = {"name": "ref", "in": "path", "required": True, "schema": {"type": "string", "title": "Ref"}}


def returns(media_type: str, schema: dict[str, Any] = FILE) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {media_type: {"schema": schema}}}}


class Encoded(Response):
    """For a direct route: a body that goes to the socket as it is, in one system call with its head.

    `Response` takes a noticeable part of a small request to work out the headers.
    """

    def __init__(self, *parts: bytes | memoryview, headers: Headers = _JSON) -> None:
        self._parts, self.raw_headers = parts, [(b"content-length", b"%d" % sum(map(len, parts))), *headers]

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Any:
        return send(
            {"type": "http.response.start", "status": 200, "headers": self.raw_headers, "parts": self._parts}
        )
