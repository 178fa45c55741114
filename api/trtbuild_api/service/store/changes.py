"""Compare two engines' interfaces: the task, the classes, the inputs and the outputs."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from trtbuild_api.service.problems import printable
from trtbuild_api.service.schema_base import Aspect
from trtbuild_api.service.schemas import Change

_MOST_CLASSES_SHOWN = 3


def changes_between(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    """Of two manifests, as they are stored."""
    return [Change(what=what, message=printable(message)) for what, message in _differences(old, new)]


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[Aspect, str]]:
    if old["task"] != new["task"]:
        yield "task", f"The task changes from {old['task']} to {new['task']}."
    if old["names"] != new["names"]:
        yield "classes", _class_change(old["names"], new["names"])
    sides: tuple[Aspect, ...] = ("inputs", "outputs")
    for side in sides:
        before, after = (", ".join(map(_tensor, manifest[side])) for manifest in (old, new))
        if before != after:
            yield side, f"The {side} change from {before} to {after}."


def _class_change(old: list[str], new: list[str]) -> str:
    moved = [
        f"label {label} from {_class(before)} to {_class(after)}"
        for label, (before, after) in enumerate(zip_longest(old, new))
        if before != after
    ]
    more = f", and {len(moved) - _MOST_CLASSES_SHOWN} more" * (len(moved) > _MOST_CLASSES_SHOWN)
    count = f" from {len(old)} to {len(new)}" * (len(old) != len(new))
    return f"The classes change{count}: {', '.join(moved[:_MOST_CLASSES_SHOWN])}{more}."


def _class(name: str | None) -> str:
    return "nothing" if name is None else repr(name)


def _tensor(info: Mapping[str, Any]) -> str:
    ranges = zip(info["min_shape"], info["max_shape"], strict=True)
    shape = "x".join(str(low) if low == high else f"{low}..{high}" for low, high in ranges)
    return f"{info['name']!r} ({info['dtype']} {shape or 'scalar'})"
