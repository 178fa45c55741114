"""Tensor types, and the checks that shape rules share."""

from typing import NamedTuple

from trtbuild.core.bundle.tensors import Shape as Shape
from trtbuild.core.errors import InputError

FLOATS = ("float32", "float16")
INTEGERS = ("int32", "int64")
DTYPES = (*FLOATS, *INTEGERS, "uint8", "bool")
MAX_RANK, MAX_ELEMENTS = 8, 2**31 - 1  # TensorRT's limits


class GraphError(InputError):
    """A node's inputs or attributes do not fit its op."""


class Type(NamedTuple):
    shape: Shape
    dtype: str


def require(condition: object, problem: str) -> None:
    if not condition:
        raise GraphError(problem)


def same_dtype(*types: Type) -> str:
    require(len({t.dtype for t in types}) == 1, f"dtypes differ: {', '.join(t.dtype for t in types)}")
    return types[0].dtype


def float_dtype(*types: Type) -> str:
    require(same_dtype(*types) in FLOATS, f"needs floating point, not {types[0].dtype}")
    return types[0].dtype


def number_dtype(*types: Type) -> str:
    require(types[0].dtype not in ("bool", "uint8"), f"cast {types[0].dtype} to a number first")
    return same_dtype(*types)


def check_axis(x: Type, axis: int) -> None:
    require(0 <= axis < len(x.shape), f"axis {axis} is outside shape {list(x.shape)}")


def with_axis(x: Type, axis: int, size: int) -> Type:
    check_axis(x, axis)
    return Type((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)]
    require(all(len(c) <= 1 for c in columns), f"shapes {' and '.join(str(list(s)) for s in shapes)} differ")
    return tuple(max(column, default=1) for column in columns)
