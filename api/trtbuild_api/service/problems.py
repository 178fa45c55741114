"""Every error as `application/problem+json` (RFC 9457)."""

import errno
import tempfile
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import compile_path

from trtbuild import BuildError, DeviceError, InputError, TrtbuildError
from trtbuild.facade import LimitError

MEDIA_TYPE = "application/problem+json"


class NotFoundError(TrtbuildError):
    pass


class ConflictError(TrtbuildError):
    pass


class OverloadError(TrtbuildError):
    """A queue is full, and the same request may pass later."""


class UnavailableError(TrtbuildError):
    """Something that the service rests on is down, and the same request may pass later."""


class DamagedError(UnavailableError):
    """The database is lost or corrupt, and stays so until somebody mends it."""


class DiskFullError(TrtbuildError):
    pass


class StoreError(TrtbuildError):
    """The server's own files are damaged."""


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    error: str = Field(description="The same as `detail`, where Open Inference Protocol clients look for it.")


_STATUSES: dict[type[Exception], int] = {
    NotFoundError: 404,
    ConflictError: 409,
    LimitError: 413,
    InputError: 422,
    BuildError: 422,
    DeviceError: 503,
    DamagedError: 503,
    DiskFullError: 507,
    TrtbuildError: 500,
}
DOCUMENTED: dict[int | str, dict[str, Any]] = {
    status: {
        "description": description,
        "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}},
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


def printable(text: str) -> str:
    """Messages quote users' text, which may hold lone surrogates, or a NUL, which PostgreSQL refuses."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    detail = printable(detail)
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, error=detail)
    return JSONResponse(body.model_dump(), status, headers, MEDIA_TYPE)


def problem_for(error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        detail = "There is no such route. See /docs." if error.status_code == 404 else error.detail
        return problem(error.status_code, detail, error.headers)
    if isinstance(error, OverloadError):
        return problem(429, f"{error} Try again shortly.", {"Retry-After": "1"})
    if isinstance(error, UnavailableError) and not isinstance(error, DamagedError):
        return problem(503, f"{error} Try again shortly.", {"Retry-After": "2"})
    if isinstance(error, RequestValidationError) and isinstance(error.body, bytes):  # it was left unparsed
        return problem(422, "Send the body with Content-Type: application/json. With curl, use --json.")
    if isinstance(error, RequestValidationError):
        return problem(422, "; ".join(f"{'.'.join(map(str, f['loc']))}: {f['msg']}" for f in error.errors()))
    if isinstance(error, ClientDisconnect):
        return problem(408, "The client left before it was answered.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return problem(507, f"The disk that holds {error.filename or tempfile.gettempdir()} is full.")
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return problem(status, str(error))
    return problem(500, f"The server failed with {type(error).__name__}. Its log has the details.")


async def _answer(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException) and error.status_code == 405:
        # Starlette lists the methods of only the first route with this path.
        for path, operations in request.app.openapi()["paths"].items():
            if compile_path(path)[0].fullmatch(request.scope["path"]):
                allowed = ", ".join(sorted(operations)).upper()
                return problem(405, f"This route takes only {allowed}.", {"Allow": allowed})
    return problem_for(error)


def install_handlers(app: FastAPI) -> None:
    """The gate answers whatever else is raised."""
    for kind in (HTTPException, RequestValidationError, ClientDisconnect, TrtbuildError):
        app.add_exception_handler(kind, _answer)
