"""What every request passes through: its id, access, size and load limits, metrics and the log."""

import functools
import logging
import random
import re
import time

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trtbuild import TrtbuildError
from trtbuild.facade import MIB
from trtbuild_api import observe
from trtbuild_api.access import Access
from trtbuild_api.problems import OverloadError, problem_for
from trtbuild_api.routes import inference
from trtbuild_api.settings import Settings

_USABLE_ID = re.compile(rb"[A-Za-z0-9._-]{1,64}")
_BODY_LIMITS = {
    "infer": "max_tensor_mb",
    "predict": "max_image_mb",
    "builds": "max_upload_mb",
    "rebuild": "max_upload_mb",
}
_METHODS = ("GET", "POST", "PUT", "DELETE", "HEAD")
_INFER_ROUTE = Route("/v2/models/{ref}/infer", inference.infer)
_request_timer = functools.cache(observe.REQUESTS.labels)
_log = logging.getLogger("trtbuild_api")


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._access = Access(settings.api_keys, settings.allowed_hosts)
        self._admitted = self._held_bytes = 0
        observe.QUEUE_DEPTH.labels("requests").set_function(lambda: self._admitted)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status, headers = time.perf_counter(), 0, dict(scope["headers"])
        given = headers.get(b"x-request-id", b"")
        own_id = given if _USABLE_ID.fullmatch(given) else b"%016x" % random.getrandbits(64)
        observe.request_id.set(own_id.decode())

        async def send_marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", own_id),
                    (b"x-content-type-options", b"nosniff"),
                ]
            await send(message)

        try:
            self._access.check(scope["method"], scope["path"], headers)
            await self._within_limits(scope, receive, send_marked, int(headers.get(b"content-length", 0)))
        except Exception as error:
            if not isinstance(error, HTTPException | ClientDisconnect | TrtbuildError):
                _log.exception("%s %s failed", scope["method"], scope["path"])
            if not status:
                await problem_for(error)(scope, receive, send_marked)
        finally:
            self._record(scope, status, time.perf_counter() - started)

    async def _within_limits(self, scope: Scope, receive: Receive, send: Send, declared_bytes: int) -> None:
        settings, path = self._settings, scope["path"]
        is_inference = path.endswith(("/infer", "/predict"))
        limit = _BODY_LIMITS.get(path.rpartition("/")[2])
        most_bytes = (getattr(settings, limit) if limit else 1) * MIB
        received = 0

        def check_size(size: int) -> None:
            if size > most_bytes:
                raise HTTPException(
                    413,
                    f"The request's body in MiB is over {settings.describe(limit) if limit else 'the limit of 1'}.",
                )

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            size = len(message.get("body", b""))
            received += size
            self._held_bytes += size * is_inference
            check_size(received)
            if is_inference and received < self._held_bytes > settings.max_queued_mb * MIB:
                raise OverloadError(
                    f"Requests in progress hold more MiB than {settings.describe('max_queued_mb')}."
                )
            return message

        check_size(declared_bytes)
        if is_inference and self._admitted >= settings.max_queued_requests:
            raise OverloadError(
                f"The requests in progress have reached {settings.describe('max_queued_requests')}."
            )
        self._admitted += is_inference
        try:
            # FastAPI's routing and parameter solving would be half of the time of a small tensor request.
            if scope["method"] == "POST" and (direct := _INFER_ROUTE.path_regex.match(path)):
                scope.update(route=_INFER_ROUTE, path_params=direct.groupdict())
                await (await inference.infer(Request(scope, counted)))(scope, counted, send)
            else:
                await self._app(scope, counted, send)
        finally:
            self._admitted -= is_inference
            self._held_bytes -= received * is_inference

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # Labels come from fixed sets, so that no client can grow the metrics.
        method = scope["method"] if scope["method"] in _METHODS else "other"
        _request_timer(method, getattr(scope.get("route"), "path", "none"), status).observe(seconds)
        if self._settings.access_log:
            observe.log_request(scope["method"], scope["path"], status, seconds)
