"""The service's errors, and `Problem`, which is how a client is told of any error.

A status has HTTP's number, which another transport maps to its own.
"""

import errno
import logging
import tempfile
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any, Self

from pydantic import BaseModel, Field
from pydantic.json_schema import SkipJsonSchema

from trtbuild import BuildError, DeviceError, InputError, TrtbuildError
from trtbuild.core.errors import LimitError

_log = logging.getLogger("trtbuild_api")


class MalformedError(TrtbuildError):
    """A request's body does not have the form that it claims."""


class UnauthorizedError(TrtbuildError):
    pass


class ForbiddenError(TrtbuildError):
    pass


class StalledError(TrtbuildError):
    """A client has stopped sending, or stopped reading."""


class NotFoundError(TrtbuildError):
    pass


class ConflictError(TrtbuildError):
    pass


class OverloadError(TrtbuildError):
    """A queue is full, and the same request may pass later."""


class UnavailableError(TrtbuildError):
    """Something that the service rests on is down, and the same request may pass later."""


class StoppingError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("The server is stopping, so no frame after the last answer was run.")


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
    retry_seconds: SkipJsonSchema[int | None] = Field(None, exclude=True)

    @classmethod
    def of(cls, status: int, detail: str, retry_seconds: int | None = None) -> Self:
        detail, title = printable(detail), HTTPStatus(status).phrase
        return cls(title=title, status=status, detail=detail, error=detail, retry_seconds=retry_seconds)


_STATUSES: dict[type[Exception], int] = {
    MalformedError: 400,
    UnauthorizedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    StalledError: 408,
    ConflictError: 409,
    LimitError: 413,
    InputError: 422,
    BuildError: 422,
    DeviceError: 503,
    DamagedError: 503,
    DiskFullError: 507,
    TrtbuildError: 500,
}


def printable(text: str) -> str:
    """Messages quote users' text, which may hold lone surrogates, or a NUL, which PostgreSQL refuses."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def clipped(text: str, most: int) -> str:
    """Without its middle, if it is longer. A message names its subject first, and ends with what to do."""
    kept = (most - 3) // 2
    return text if len(text) <= most else f"{text[:kept]}...{text[-kept:]}"


def describe_faults(faults: Iterable[Mapping[str, Any]], within: str = "") -> str:
    """pydantic's errors, on one line."""
    return "; ".join(f"{within}{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in faults)


def forget_frames(error: BaseException) -> None:
    """An expected error's traceback often leads back to it, and keeps its request in memory until a collection."""
    if isinstance(error, TrtbuildError):
        error.__traceback__ = error.__context__ = error.__cause__ = None


def problem_for(error: Exception) -> Problem:
    """An error that nobody expected is logged, and the client is told only its type."""
    forget_frames(error)
    if isinstance(error, OverloadError):
        return Problem.of(429, f"{error} Try again shortly.", retry_seconds=1)
    if isinstance(error, UnavailableError) and not isinstance(error, DamagedError):
        return Problem.of(503, f"{error} Try again shortly.", retry_seconds=2)
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return Problem.of(status, str(error))
    _log.error("A request failed", exc_info=error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Problem.of(507, f"The disk that holds {error.filename or tempfile.gettempdir()} is full.")
    return Problem.of(500, f"The server failed with {type(error).__name__}. Its log has the details.")
