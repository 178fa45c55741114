"""What every request passes through: its id, access, size and load limits, metrics and the log."""

import functools
import logging
import random
import re
import time

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from trtbuild import TrtbuildError
from trtbuild_api.http import sockets
from trtbuild_api.http.exchange import Exchange, Room
from trtbuild_api.http.rules import Rule, Rules
from trtbuild_api.service import observe
from trtbuild_api.service.access import Access
from trtbuild_api.service.inference.service import InferenceService
from trtbuild_api.service.problems import OverloadError, problem_for

_USABLE_ID = re.compile(rb"[A-Za-z0-9._-]{1,64}")
_METHODS = ("GET", "POST", "PUT", "DELETE", "HEAD")
_request_timer = functools.cache(observe.REQUESTS.labels)
_log = logging.getLogger("trtbuild_api")


class Gate:
    def __init__(self, app: ASGIApp, front: InferenceService, rules: Rules) -> None:
        settings = front.settings
        self._app, self._front, self._settings, self._rules = app, front, settings, rules
        self._access = Access(settings.api_keys, settings.allowed_hosts)
        self._room = Room(settings)
        self._by_name = observe.NameTimers(settings.max_metric_names)
        observe.QUEUE_DEPTH.labels("requests").set_function(lambda: self._room.requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["front"] = self._front
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        started, headers = time.perf_counter(), dict(scope["headers"])
        given = headers.get(b"x-request-id")
        own_id = given if given and _USABLE_ID.fullmatch(given) else b"%016x" % random.getrandbits(64)
        observe.request_id.set(own_id.decode())
        if scope["type"] == "websocket":
            return await self._socket(WebSocket(scope, receive, send), receive, send)
        method, path = scope["method"], scope["path"]
        rule, parameters = self._rules.find(method, path)
        exchange = scope["exchange"] = Exchange(self._room, rule, headers, own_id, receive, send)
        try:
            self._access.check(method, path, headers)
            if scope["query_string"]:
                rule.check_query(scope["query_string"])
            exchange.check_size(int(headers.get(b"content-length", 0)))
            if rule.is_inference:
                scope["path_params"] = parameters
                await self._infer(rule, scope, exchange)
            else:
                await self._app(scope, exchange.receive, exchange.send)
        except Exception as error:
            if not isinstance(error, HTTPException | ClientDisconnect | TrtbuildError):
                _log.exception("%s %s failed", method, path)
            if not exchange.status:
                await problem_for(error)(scope, receive, exchange.send)
        finally:
            exchange.close()
            del scope["exchange"]  # a cycle, which only the garbage collector would free
            self._record(method, path, rule, exchange, time.perf_counter() - started)

    async def _socket(self, socket: WebSocket, receive: Receive, send: Send) -> None:
        """Browsers let any site open a WebSocket to any other, so the checks are a request's."""
        scope, started = socket.scope, time.perf_counter()
        try:
            self._access.check("GET", scope["path"], sockets.headers_with_key(scope))
        except HTTPException as error:
            await sockets.end_with(socket, error)
        else:
            await self._app(scope, receive, send)
        if self._settings.access_log:
            observe.log_request("GET", scope["path"], scope.get("status", 101), time.perf_counter() - started)

    async def _infer(self, rule: Rule, scope: Scope, exchange: Exchange) -> None:
        room = self._room
        if room.requests >= room.most_requests:
            raise OverloadError(
                f"The requests in progress have reached {self._settings.describe('max_queued_requests')}."
            )
        assert rule.route is not None
        room.requests += 1
        try:
            response = await rule.route.endpoint(Request(scope, exchange.receive))
            await response(scope, exchange.receive, exchange.send)
        finally:
            room.requests -= 1

    def _record(self, method: str, path: str, rule: Rule, exchange: Exchange, seconds: float) -> None:
        # Labels come from fixed sets, so that no client can grow the metrics.
        route, status = rule.route.path if rule.route else "none", exchange.status
        _request_timer(method if method in _METHODS else "other", route, status).observe(seconds)
        if exchange.name:
            self._by_name.observe(exchange.name, status, seconds)
        if self._settings.access_log:
            observe.log_request(method, path, status, seconds)
