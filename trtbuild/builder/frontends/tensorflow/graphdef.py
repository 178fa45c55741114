"""A GraphDef's nodes, attributes and tensors as plain Python and numpy."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtbuild.builder.frontends.checkpoints.containers import FREEZE_IT
from trtbuild.builder.frontends.checkpoints.tensors import BFLOAT16, from_bytes
from trtbuild.builder.graph.core import check_size
from trtbuild.builder.graph.types import GraphError, require
from trtbuild.core.errors import InputError


class _Stored(NamedTuple):
    raw: str
    field: str
    dtype: str
    """The nearest that TensorRT has."""


_BFLOAT16 = 14
_DTYPES = {  # by their numbers in types.proto
    1: _Stored("<f4", "float_val", "float32"),
    2: _Stored("<f8", "double_val", "float32"),
    3: _Stored("<i4", "int_val", "int32"),
    4: _Stored("u1", "int_val", "uint8"),
    5: _Stored("<i2", "int_val", "int32"),
    6: _Stored("i1", "int_val", "int32"),
    9: _Stored("<i8", "int64_val", "int64"),
    10: _Stored("?", "bool_val", "bool"),
    _BFLOAT16: _Stored("<u2", "half_val", "float32"),
    17: _Stored("<u2", "int_val", "int32"),
    19: _Stored("<f2", "half_val", "float16"),
}


class Port(NamedTuple):
    """One of a node's outputs."""

    node: str
    slot: int = 0

    @classmethod
    def parse(cls, text: str) -> "Port":
        name, _, slot = text.rpartition(":")
        return cls(name, int(slot)) if name and slot.isdecimal() and len(slot) < 10 else cls(text)

    def __str__(self) -> str:
        return f"{self.node}:{self.slot}" if self.slot else self.node


class NodeDef:
    """Each accessor reads one field of an attribute, so a value of the wrong type never gets further."""

    def __init__(self, proto: Any) -> None:
        self.name: str = proto.name
        self.op: str = proto.op
        self.inputs = [Port.parse(text) for text in proto.input if not text.startswith("^")]
        self.waits_for: list[str] = [text[1:] for text in proto.input if text.startswith("^")]
        self._attrs = proto.attr

    def has(self, name: str) -> bool:
        return name in self._attrs

    def integer(self, name: str, default: int = 0) -> int:
        return int(self._attrs[name].i) if self.has(name) else default

    def number(self, name: str, default: float) -> float:
        return float(self._attrs[name].f) if self.has(name) else default

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self._attrs[name].b) if self.has(name) else default

    def integers(self, name: str, default: tuple[int, ...] = ()) -> tuple[int, ...]:
        values = tuple(self._attrs[name].list.i) if self.has(name) else default
        require(all(abs(n) < 2**31 for n in values), f"{name} is beyond 32 bits")
        return values

    def choice(self, name: str, *allowed: str, default: str = "") -> str:
        text = self._attrs[name].s.decode(errors="replace") if self.has(name) else default
        require(text in allowed, f"{name} is {text[:40]!r}, not {' or '.join(allowed)}")
        return text

    def dtype(self, name: str, default: str = "float32") -> str:
        return _stored(self._attrs[name].type).dtype if self.has(name) else default

    @property
    def data_format(self) -> str:
        return self.choice("data_format", "NHWC", "NCHW", default="NHWC")

    def declared_shape(self, slot: int) -> list[int] | None:
        """-1 for an unknown size, and None if even the number of axes is unknown."""
        noted = (
            self._attrs["_output_shapes"].list.shape[slot : slot + 1] if self.has("_output_shapes") else []
        )
        own = [self._attrs["shape"].shape] if self.has("shape") else []
        known = next((shape for shape in [*own, *noted] if not shape.unknown_rank), None)
        return None if known is None else [max(dim.size, -1) for dim in known.dim]

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        require(self.has("value"), "it has no value")
        return tuple(dim.size for dim in self._attrs["value"].tensor.tensor_shape.dim)

    def tensor(self, reserve: Callable[[int], None]) -> NDArray[Any]:
        """A Const's value. `reserve` is told its bytes before they are allocated."""
        shape, proto = self.tensor_shape, self._attrs["value"].tensor
        stored, count = _stored(proto.dtype), math.prod(shape)
        require(min(shape, default=0) >= 0, f"its shape {list(shape[:9])} has a negative size")
        check_size(tuple(max(size, 1) for size in shape))
        reserve(count * np.dtype(stored.dtype).itemsize)
        if content := proto.tensor_content:
            expected = count * np.dtype(stored.raw).itemsize
            require(
                len(content) == expected, f"shape {list(shape)} needs {expected} bytes, not {len(content)}"
            )
            values = np.frombuffer(content, stored.raw)
        else:
            listed = np.array(getattr(proto, stored.field) or [0][:count])
            require(len(listed) <= count, f"it has {len(listed)} values for shape {list(shape)}")
            if stored.field == "half_val":
                listed = listed.astype("<u2").view(stored.raw)
            # TensorFlow leaves out the repeats of the last value.
            values = np.pad(listed.astype(stored.raw), (0, count - len(listed)), "edge")
        if proto.dtype == _BFLOAT16:
            values = from_bytes(values.tobytes(), BFLOAT16)
        return values.astype(stored.dtype).reshape(shape)


def _stored(number: int) -> _Stored:
    from tensorboard.compat.proto.types_pb2 import DataType

    if number not in _DTYPES:
        name = DataType.Name(number) if number in DataType.values() else number
        raise GraphError(f"TensorRT has no dtype like {name}")
    return _DTYPES[number]


def parse_nodes(content: bytes, file: str) -> dict[str, NodeDef]:
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.graph_pb2 import GraphDef

    try:
        graph = GraphDef.FromString(content)
    except (DecodeError, UnicodeError):
        raise InputError(
            f"{file} is a truncated or damaged TensorFlow graph. Copy or download it again."
        ) from None
    nodes: dict[str, NodeDef] = {}
    for node in map(NodeDef, graph.node):
        if not node.name or not node.name.isprintable() or nodes.setdefault(node.name, node) is not node:
            raise InputError(
                f"{file} is damaged: the node name {node.name[:80]!r} is empty, unprintable or used twice. "
                f"{FREEZE_IT}."
            )
    return nodes
