"""What every request passes through: its id, the check of its key, its errors, the metrics and the log."""

import time

from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

from trtbuild_api.http import sockets
from trtbuild_api.http.access import check_access
from trtbuild_api.http.context import RequestContext
from trtbuild_api.http.errors import as_response, http_problem_for
from trtbuild_api.service import observe
from trtbuild_api.service.inference.service import InferenceService

_METHODS = ("GET", "POST", "PUT", "DELETE", "HEAD")


class RequestMiddleware:
    def __init__(self, app: ASGIApp, service: InferenceService) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        started, service, is_socket = time.perf_counter(), self._service, scope["type"] == "websocket"
        method, path = scope.get("method", "GET"), scope["path"]
        headers = sockets.headers_with_key(scope) if is_socket else dict(scope["headers"])
        own_id = observe.name_request(headers.get(b"x-request-id"))
        context = scope["context"] = RequestContext(service, headers, own_id, receive, send)
        try:
            # Browsers let any site open a WebSocket to any other.
            check_access(service, method, path, headers)
            if is_socket:
                context.status = 101
                await self._app(scope, receive, send)
            else:
                await self._app(scope, context.receive, context.send)
        except Exception as error:
            if is_socket:
                await sockets.end_with(WebSocket(scope, receive, send), error)
                return
            problem = http_problem_for(error)  # which logs it, even if the answer has begun
            if not context.status:
                await as_response(problem)(scope, receive, context.send)
        finally:
            del scope["context"]  # a cycle, which only the garbage collector would free
            seconds, status = time.perf_counter() - started, context.status
            service.finish(context.admission, status, seconds)
            if not is_socket:  # labels come from fixed sets, so that no client can grow the metrics
                route = scope["route"].path if "route" in scope else "none"
                observe.REQUESTS.labels(method if method in _METHODS else "other", route, status).observe(
                    seconds
                )
            if service.settings.access_log:
                observe.log_request(method, path, status, seconds)
