"""Read a pickle as data.

`pickletools` splits the stream into opcodes and this module only arranges their values, so there is no
import and no call for a hostile file to steer. Every class or function becomes a `Record`.
"""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

from trtbuild.core.errors import LimitError

_MAX_OPCODES = 5_000_000
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_SINGLETONS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
PERSISTENT = "persistent id"


@dataclass(eq=False, repr=False)
class Record:
    """What the pickle asked for: `name(*args)`, given `state`, then filled with `items`."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<{self.name}>"


def _called(function: Any, args: Any) -> Any:
    if not isinstance(function, Record) or not isinstance(args, tuple):
        raise ValueError("it calls something that is not a class or function")
    if function.name in ("copyreg._reconstructor", "copy_reg._reconstructor"):
        return _called(args[0], ())
    if function.name == "collections.OrderedDict":
        record = Record(function.name)
        _set_items(record, [part for pair in (args[0] if args else ()) for part in pair[:2]])
        return record
    return Record(function.name, args)


def _set_items(target: Any, flat: list[Any]) -> None:
    items = target.items if isinstance(target, Record) else target
    if not isinstance(items, dict):
        raise ValueError("it sets items of something that is not a dict")
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        # Hashing a nested tuple can take exponential time, and no weight has such a key.
        if isinstance(key, str | int):
            items[key] = value


def load_inert(stream: IO[bytes], persistent_ids: list[Any] | None = None) -> Any:
    """Read one pickle from `stream`, adding the outside data that it refers to to `persistent_ids`.

    A malformed pickle raises `ValueError`, `LookupError` or `TypeError`.
    """
    stack: list[Any] = []
    marked: list[list[Any]] = []
    memo: dict[int, Any] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if count > _MAX_OPCODES:
            raise LimitError(
                f"The pickle has over {_MAX_OPCODES:,} instructions, far more than weights need."
            )
        value: Any = argument
        since_mark: list[Any] = []
        if pickletools.markobject in opcode.stack_before:
            since_mark, stack = stack, marked.pop()
        match name := opcode.name:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                memo[value] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(memo[value])
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case _ if name in _LITERALS:
                stack.append(value)
            case _ if name in _SINGLETONS:
                stack.append(_SINGLETONS[name])
            case "MARK":
                marked.append(stack)
                stack = []
            case "TUPLE":
                stack.append(tuple(since_mark))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple([stack.pop() for _ in range(int(name[-1]))][::-1]))
            case "EMPTY_LIST" | "EMPTY_SET" | "LIST" | "FROZENSET":
                stack.append(since_mark)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = [stack.pop()] if name == "APPEND" else since_mark
                if isinstance(stack[-1], list):
                    stack[-1].extend(values)
            case "EMPTY_DICT" | "DICT":
                stack.append({})
                _set_items(stack[-1], since_mark)
            case "SETITEM" | "SETITEMS":
                flat = [stack.pop(-2), stack.pop()] if name == "SETITEM" else since_mark
                _set_items(stack[-1], flat)
            case "GLOBAL":
                stack.append(Record(value.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Record(".".join([stack.pop(-2), stack.pop()])))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                if name == "NEWOBJ_EX":
                    stack.pop()
                stack.append(_called(stack.pop(-2), stack.pop()))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Record):
                    stack[-1].state = state
            case "BINPERSID" if isinstance(stack[-1], tuple) and stack[-1][0] == "module":
                stack[-1] = stack[-1][1]  # before 1.6, torch stored a class beside its source text
            case "BINPERSID":
                if persistent_ids is not None:
                    persistent_ids.append(stack[-1])
                stack.append(Record(PERSISTENT, (stack.pop(),)))
            case "POP":
                stack.pop()
            case "PROTO" | "FRAME" | "POP_MARK" | "STOP":
                pass
            case _:
                raise ValueError(f"it uses the instruction {name}, which weights never need")
    return stack.pop()


def as_dict(value: Any) -> dict[Any, Any]:
    """The entries of a dict or an ordered dict, or the attributes of an object. Otherwise empty."""
    if isinstance(value, Record):
        value = value.items or value.state
    return value if isinstance(value, dict) else {}
