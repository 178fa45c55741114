"""The registry of TensorFlow's ops. A converter takes the graph, the node and its operands."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from trtbuild.builder.graph import Value

Converter = Callable[..., Value | Sequence[Value]]
Registered = TypeVar("Registered", bound=Converter)
CONVERTERS: dict[str, Converter] = {}


def converts(*ops: str) -> Callable[[Registered], Registered]:
    def register(function: Registered) -> Registered:
        CONVERTERS.update(dict.fromkeys(ops, function))
        return function

    return register
