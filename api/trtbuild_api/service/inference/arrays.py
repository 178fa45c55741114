"""JSON arrays of numbers, a piece at a time.

Parsed whole, an array takes ten times its text's memory, and no other thread runs until it is done.
"""

import math
import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json, to_json

Span = tuple[int, int]
_DATA = re.compile(rb'"data"\s*:\s*(?=\[)')
_STRAY_BRACKET = re.compile(rb"\[(?<=[^\[,]\[)|\][^\],]")
_PIECE_BYTES, _PIECE_VALUES = 1 << 16, 1 << 13
_VALUE_BYTES = bytes(set(range(256)) - set(b"[],"))
_STRUCT_CODES = {np.dtype(code): code for code in "feiqB?"}
_MOST_AXES = 32


def cut_out(text: bytes, first_mark: int, most_bytes: int) -> tuple[bytes, list[Span]] | None:
    """`text` with a number in place of each `data` array, and where those are. `None` if it stays long."""
    spans: list[Span] = []
    kept, position, end = [], 0, len(text)
    while found := _DATA.search(text, position, position + most_bytes):
        start = found.end()
        # An array of numbers ends before the next string or the end of its object.
        bound = end if (brace := text.find(b"}", start, end)) < 0 else brace
        bound = bound if (quote := text.find(b'"', start, bound)) < 0 else quote
        if (stop := text.rfind(b"]", start, bound) + 1) == 0:
            break
        kept += [text[position:start], b"%d" % (first_mark + len(spans))]
        spans.append((start, stop))
        most_bytes -= start - position + len(kept[-1])
        position = stop
    return (b"".join([*kept, text[position:]]), spans) if end - position <= most_bytes else None


def read(text: bytes, span: Span, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A flat or evenly nested array, flattened. Anything else is a `ValueError`."""
    start, stop = span
    is_nested = text.find(b"[", start + 1, stop) >= 0
    if not is_nested and stop - start <= _PIECE_BYTES:
        return _pack(from_json(text[start:stop]), dtype)
    _check_nesting(b"".join(piece.translate(None, _VALUE_BYTES) for piece in _slices(text, start, stop)))
    flat, filled = np.empty(text.count(b",", start, stop) + 1, dtype), 0
    while start < stop:
        end = stop if (comma := text.find(b",", start + _PIECE_BYTES, stop)) < 0 else comma
        piece = text[start:end]
        if is_nested and _STRAY_BRACKET.search(piece.translate(None, b" \t\r\n")):
            raise ValueError
        values = _pack(from_json(b"[%s]" % piece.replace(b"[", b" ").replace(b"]", b" ")), dtype)
        flat[filled : filled + len(values)] = values
        start, filled = end + 1, filled + len(values)
    if filled != len(flat):
        raise ValueError
    return flat


def write(array: NDArray[Any]) -> list[bytes]:
    """The pieces of a flat array's text. NaN and infinity are a `ValueError`."""
    flat = array.ravel()
    if len(flat) <= _PIECE_VALUES:
        return [_text(flat)]
    pieces = []
    for start in range(0, len(flat), _PIECE_VALUES):
        pieces += [b"," if start else b"[", _text(flat[start : start + _PIECE_VALUES])[1:-1]]
    return [*pieces, b"]"]


def _text(flat: NDArray[Any]) -> bytes:
    if not math.isfinite(sum(values := flat.tolist())):
        raise ValueError
    return to_json(values)


def _slices(text: bytes, start: int, stop: int) -> Iterator[bytes]:
    return (text[at : min(at + _PIECE_BYTES, stop)] for at in range(start, stop, _PIECE_BYTES))


def _pack(values: list[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`struct` refuses text, fractions for integers and values out of range, which numpy would convert."""
    code = _STRUCT_CODES[dtype]
    try:
        if code == "?" and not set(values) <= {0, 1}:
            raise ValueError
        return np.frombuffer(struct.pack(f"<{len(values)}{code}", *values), dtype)
    except (TypeError, OverflowError, struct.error):
        raise ValueError from None


def _check_nesting(outline: bytes) -> None:
    """`outline` is an array's brackets and commas. At each depth, every list must look like the first."""
    head = outline[:_MOST_AXES]
    depth, item = len(head) - len(head.lstrip(b"[")), b""
    for level in range(1, depth + 1):
        length = outline.find(b"]" * level) + level - (depth - level)
        item = b"[%s%s]" % ((item + b",") * ((length - 1) // (len(item) + 1) - 1), item)
    if item != outline:
        raise ValueError
