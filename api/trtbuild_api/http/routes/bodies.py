"""What a route declares about its requests, for the gate to enforce."""

from collections.abc import Callable
from typing import Any, TypeVar

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])
BODY_LIMITS: dict[Callable[..., Any], str] = {}
INFERENCE: set[Callable[..., Any]] = set()


def body_limit(setting: str) -> Callable[[Endpoint], Endpoint]:
    """Decorates a route's function with the name of a limit in MiB, such as `max_upload_mb`.

    Without it, a route that documents a multipart body has that limit, and any other has 1 MiB.
    """

    def declare(endpoint: Endpoint) -> Endpoint:
        BODY_LIMITS[endpoint] = setting
        return endpoint

    return declare


def inference(endpoint: Endpoint) -> Endpoint:
    """Decorates a function from a `Request` to a `Response` that needs no store.

    It takes a place in the inference queue, and runs in whichever process has the connection. The gate calls it
    directly, because FastAPI's routing and parameter solving would be half of the time of a small request.
    """
    INFERENCE.add(endpoint)
    return endpoint
