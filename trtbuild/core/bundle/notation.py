"""Sizes, lists and shapes as people write them, in Python, on a command line or in a form."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from trtbuild.core.errors import InputError

Side = int | tuple[int, int, int]
"""An axis's size; or its min, opt and max. -1 leaves the axis as the model has it."""
MOST_PATCHES = 16
_MAX_SIDE = 16384
_NAMES_FILE = re.compile(
    r"(?![\[{])[^,\n]*\.(txt|names|labels|ya?ml|json|csv)|\.{0,2}/[^,\n]+", re.IGNORECASE
)


def parse_size(size: Any) -> tuple[int, int]:
    """Accept 640, "640", "384x640" or (384, 640), and return (height, width)."""
    sides = re.split(r"\s*[xX×,]\s*", size.strip()) if isinstance(size, str) else size
    sides = list(sides) if isinstance(sides, list | tuple) else [sides]
    if len(sides) in (1, 2) and all(re.fullmatch(r"[0-9]{1,5}", str(side)) for side in sides):
        height, width = int(sides[0]), int(sides[-1])
        if min(height, width) >= 1 and max(height, width) <= _MAX_SIDE:
            return height, width
    raise InputError(f"{size!r} is not a size: give 640, or height x width as 384x640, up to {_MAX_SIDE}")


def parse_colours(colours: Any) -> Any:
    """Accept one number for red, green and blue alike, or three: as a list, or as text such as "0.5,0.4,0.3"."""
    numbers = re.split(r"[\s,]+", colours.strip("[]() \t\r\n")) if isinstance(colours, str) else colours
    numbers = list(numbers) if isinstance(numbers, Iterable) else [numbers]
    if len(numbers) not in (1, 3):
        raise InputError(
            f"{colours!r:.80} is not one number, or three for red, green and blue, as 0.5,0.4,0.3"
        )
    return numbers * (3 // len(numbers))


def is_names_file(names: Any) -> bool:
    """A path object, or text that is written as one. The disk is not asked."""
    return isinstance(names, os.PathLike) or (
        isinstance(names, str) and bool(_NAMES_FILE.fullmatch(names.strip()))
    )


def names_on_lines(text: str) -> list[str]:
    """Without blank lines and comments, and without the index if each line starts with one, as `0: person`."""
    # `#` and `#1` are names, as among the characters of a number plate.
    lines = [line for line in map(str.strip, text.splitlines()) if line and not re.match(r"#\s", line)]
    if any("\0" in line for line in lines):
        raise InputError("the names are not UTF-8 text. Save their file as UTF-8")
    if any(re.match(r"names\s*:(\s|$)", line) for line in lines) or _all_match(r"-\s", lines):
        raise InputError(
            "the names are YAML, which is read only from a local .yaml file. Give one name on each line, or JSON"
        )
    if not _all_match(r"[0-9]+\s*:\s", lines):
        return lines
    pairs = [line.split(":", 1) for line in lines]
    return _by_index({index.strip(): name.strip() for index, name in pairs}, len(pairs))


def _all_match(pattern: str, lines: list[str]) -> bool:
    return len(lines) > 1 and all(re.match(pattern, line) for line in lines)


def _by_index(names: Mapping[str, Any], count: int) -> list[Any]:
    if set(names) != {str(index) for index in range(count)}:
        raise InputError(f"class indices must run from 0 to {count - 1}")
    return [names[str(index)] for index in range(count)]


def parse_names(names: Any) -> Any:
    """Accept a list, an {index: name} mapping, either as JSON, or names split by commas or lines."""
    if isinstance(names, str):
        text = names.removeprefix("\ufeff").strip()
        if not text.startswith(("[", "{")):
            lines = names_on_lines(text)
            return lines if re.search(r"[\r\n]", text) else [name.strip() for name in text.split(",")]
        try:
            names = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the names start like JSON but do not parse: {error}") from None
    if isinstance(names, Mapping):
        names = _by_index({str(index): name for index, name in names.items()}, len(names))
    if isinstance(names, list | tuple):
        return [str(name) if isinstance(name, int | float) else name for name in names]
    return names


def parse_shapes(shapes: Any) -> dict[str, tuple[Side, ...]]:
    """Accept {"x": [1, 3, 8, 8]}, the same as JSON, or "x:1x3x8x8,y:1x1..64", where 1..32..64 tunes for 32."""
    if isinstance(shapes, str) and shapes.lstrip("\ufeff \t\r\n").startswith("{"):
        try:
            shapes = json.loads(shapes.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise InputError(f"the shapes start like JSON but do not parse: {error}") from None
    elif isinstance(shapes, str):
        entries = [entry.strip().rpartition(":")[::2] for entry in shapes.split(",")]
        if len(shapes := dict(entries)) < len(entries) and "" not in shapes:
            raise InputError("an input is named twice")
    if not isinstance(shapes, Mapping) or not shapes or not all(isinstance(k, str) and k for k in shapes):
        raise InputError("give each input's name and shape, as in x:1x224x224x3,y:1x10")
    return {name: _parse_shape(name, shape) for name, shape in shapes.items()}


def _parse_shape(name: str, shape: Any) -> tuple[Side, ...]:
    sides = re.split(r"\s*[xX×]\s*", shape.strip()) if isinstance(shape, str) else shape
    if isinstance(sides, list | tuple) and None not in (parsed := [_parse_side(side) for side in sides]):
        return tuple(side for side in parsed if side is not None)
    raise InputError(
        f"{shape!r:.80} is not a shape for {name[:80]!r}: give sizes from 1, or ranges such as 1..8"
    )


def _parse_side(side: Any) -> Side | None:
    if side is None or str(side) in ("-1", "?"):
        return -1
    ends = list(side) if isinstance(side, list | tuple) else str(side).split("..")
    if not 1 <= len(ends) <= 3 or not all(re.fullmatch(r"[1-9][0-9]{0,8}", str(end)) for end in ends):
        return None
    low, tuned, high = int(ends[0]), int(ends[:2][-1]), int(ends[-1])
    return low if low == tuned == high else (low, tuned, high) if low <= tuned <= high else None


def parse_grid(grid: Any) -> tuple[int, int]:
    """Accept "2x3" or (2, 3) for rows and columns, or one number for both."""
    with suppress(InputError):
        if max(counts := parse_size(grid)) <= MOST_PATCHES:
            return counts
    raise InputError(f"{grid!r} is not a grid: give rows x columns as 2x2, each from 1 to {MOST_PATCHES}")
