"""How large a request's body may be. Each route says so for itself."""

from collections.abc import Callable
from typing import Any, TypeVar

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])
_LIMITS: dict[Callable[..., Any], str] = {}


def body_limit(setting: str) -> Callable[[Endpoint], Endpoint]:
    """Decorates a route's function with the name of a limit in MiB, such as `max_upload_mb`. The default is 1 MiB."""

    def declare(endpoint: Endpoint) -> Endpoint:
        _LIMITS[endpoint] = setting
        return endpoint

    return declare


def limit_of(endpoint: Callable[..., Any] | None) -> str | None:
    return _LIMITS.get(endpoint) if endpoint else None
