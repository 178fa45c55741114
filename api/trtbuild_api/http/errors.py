"""Every error as `application/problem+json` (RFC 9457)."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import compile_path

from trtbuild import TrtbuildError
from trtbuild_api.service.problems import Problem, describe_faults, problem_for

_MEDIA_TYPE = "application/problem+json"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}}
DOCUMENTED: dict[int | str, dict[str, Any]] = {
    status: {
        "description": description,
        "content": {_MEDIA_TYPE: {"schema": Problem.model_json_schema()}},
        "headers": {
            "X-Request-Id": {"description": "As in the log.", "required": True, "schema": {"type": "string"}},
            "Retry-After": {
                "description": "Seconds to wait, with a 429 or 503.",
                "schema": {"type": "integer"},
            },
        },
    }
    for status, description in {"4XX": "The request was refused", "5XX": "The server failed"}.items()
}


def as_response(problem: Problem, headers: Mapping[str, str] | None = None) -> JSONResponse:
    if problem.retry_seconds:
        headers = {"Retry-After": str(problem.retry_seconds)}
    return JSONResponse(
        problem.model_dump(), problem.status, headers or _HEADERS.get(problem.status), _MEDIA_TYPE
    )


def http_problem_for(error: Exception) -> Problem:
    """As `problem_for`, and for the framework's own errors too."""
    if isinstance(error, HTTPException) and isinstance(error.__cause__, TrtbuildError):
        return problem_for(error.__cause__)  # FastAPI makes a 400 of whatever reading a body raises
    if isinstance(error, HTTPException):
        detail = "There is no such route. See /docs." if error.status_code == 404 else error.detail
        return Problem.of(error.status_code, detail)
    if isinstance(error, RequestValidationError) and isinstance(error.body, bytes):  # it was left unparsed
        return Problem.of(422, "Send the body with Content-Type: application/json. With curl, use --json.")
    if isinstance(error, RequestValidationError):
        return Problem.of(422, describe_faults(error.errors()))
    if isinstance(error, ClientDisconnect):
        return Problem.of(408, "The client left before it was answered.")
    return problem_for(error)


def error_message(error: Exception) -> dict[str, Any]:
    """For an answer that has begun, and can no longer have a status of its own."""
    problem = http_problem_for(error)
    return {"error": problem.detail, "status": problem.status}


async def _answer(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException) and error.status_code == 405:
        # Starlette lists the methods of only the first route with this path.
        for path, operations in request.app.openapi()["paths"].items():
            if compile_path(path)[0].fullmatch(request.scope["path"]):
                allowed = ", ".join(sorted(operations)).upper()
                return as_response(Problem.of(405, f"This route takes only {allowed}."), {"Allow": allowed})
    return as_response(http_problem_for(error), error.headers if isinstance(error, HTTPException) else None)


def install_handlers(app: FastAPI) -> None:
    """Replace FastAPI's own answers. `RequestMiddleware` answers whatever else is raised."""
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _answer)
