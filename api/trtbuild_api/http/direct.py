"""Plain Starlette routes for inference, ahead of FastAPI, whose own work would be half of a small request's time.

They need no store, so they run in whichever of the server's processes has the connection.
"""

import functools

from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from trtbuild_api.http.context import RequestContext
from trtbuild_api.http.middleware import RequestMiddleware
from trtbuild_api.http.routes import inference, predict
from trtbuild_api.service.inference.service import InferenceService

_ENDPOINTS = (inference.infer, predict.predict, predict.decode)
_MOST_PATH_CHARACTERS = 1024  # longer than any that names an engine


def with_direct_routes(service: InferenceService, fallback: ASGIApp) -> ASGIApp:
    """An app that answers inference itself, and passes any other request on untouched."""
    routes = [
        Route(route.path, RequestMiddleware(_calling(route), service), methods=route.methods)
        for route in (*inference.router.routes, *predict.router.routes)
        if isinstance(route, APIRoute) and route.endpoint in _ENDPOINTS
    ]

    @functools.lru_cache(256)
    def find(path: str) -> tuple[ASGIApp, Scope]:
        for route in routes:
            match, found = route.matches({"type": "http", "method": "POST", "path": path})
            if match is Match.FULL:
                return route.app, {**found, "route": route}
        return fallback, {}

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        is_candidate = scope.get("method") == "POST" and len(scope["path"]) <= _MOST_PATH_CHARACTERS
        chosen, found = find(scope["path"]) if is_candidate else (fallback, {})
        scope.update(found)
        await chosen(scope, receive, send)

    return app


def _calling(route: APIRoute) -> ASGIApp:
    """FastAPI has `route` too, for the OpenAPI document."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        context: RequestContext = scope["context"]
        context.check(route, scope["query_string"])
        context.admission.enter_queue()
        response = await route.endpoint(Request(scope, receive))
        await response(scope, receive, send)

    return app
