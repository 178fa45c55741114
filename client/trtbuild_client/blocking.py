"""Blocking forms of async methods, with the same signatures. They work only on a `BlockingWire`."""

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("A blocking call awaited something other than its wire.")


def call(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def blocking(self: Any, /, *args: P.args, **keywords: P.kwargs) -> T:
        return finish(method(self._async, *args, **keywords))

    return blocking


def each(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T]],
) -> Callable[Concatenate[Any, P], Generator[T]]:
    @functools.wraps(method)
    def blocking(self: Any, /, *args: P.args, **keywords: P.kwargs) -> Generator[T]:
        items = method(self._async, *args, **keywords)
        try:
            while True:
                yield finish(items.asend(None))
        except StopAsyncIteration:
            return
        finally:
            finish(items.aclose())

    return blocking
