"""Ultralytics' names for our options and attributes, so that an error can say what to write instead."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Returned = TypeVar("_Returned")
_Class = TypeVar("_Class", bound=type)
# Theirs, and ours in order of preference. Ours is shown with a value where the name alone would not do.
_OURS = {
    "imgsz img img_size": "size",
    "half fp16": "precision=fp16",
    "int8": "precision=int8",
    "quantize": "precision",
    "batch batch_size": "batch max_batch",
    "dynamic": "max_size",
    "end2end": "head",
    "data": "calibration",
    "conf_thres": "conf",
    "iou_thres": "iou",
    "agnostic_nms": "agnostic",
    "tracker persist": "track",
    "save_txt": "save_yolo",
    "save_crop": "save_crops",
    "save_json": "save_coco json",
    "save show project save_dir": "save output render",
    "plots": "plot",
}
_AT_BUILD = ("size", "precision", "max_batch", "max_size", "head", "conf", "iou", "agnostic")
_NEEDLESS = ("format", "simplify", "opset", "workspace", "retina_masks", "verbose")


def in_place_of(name: str, known: Collection[str], *, as_flag: bool = False) -> str:
    """A sentence for an unknown option, where `known` are taken. Empty if the name is not Ultralytics'."""

    def spelled(option: str) -> str:
        return f"--{option.replace('_', '-').replace('=', ' ')}" if as_flag else option

    name = name.lstrip("-").replace("-", "_")
    ours = next((ours.split() for theirs, ours in _OURS.items() if name in theirs.split()), [])
    if here := [x for x in ours if x.partition("=")[0] in known]:
        return f"Use {spelled(here[0])}."
    if at_build := [x for x in ours if x.partition("=")[0] in _AT_BUILD]:
        return f"Use {spelled(at_build[0])} when you build the engine."
    return "It is not needed: leave it out." if name in _NEEDLESS else ""


def explains_aliases(function: Callable[_Parameters, _Returned]) -> Callable[_Parameters, _Returned]:
    """Its `TypeError` for one of Ultralytics' keywords names ours."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def call(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Returned:
        try:
            return function(*arguments, **keywords)
        except TypeError:
            for name in keywords:
                if name not in known and (advice := in_place_of(name, known)):
                    raise TypeError(f"{function.__name__}() has no keyword {name!r}. {advice}") from None
            raise

    return call


def explains_attributes(**ours: str) -> Callable[[_Class], _Class]:
    """The class's `AttributeError` for one of Ultralytics' attributes names ours."""

    def missing(self: object, name: str) -> Any:
        if name in ours:
            raise AttributeError(f"A {type(self).__name__} has no attribute {name!r}. Use {ours[name]}.")
        return object.__getattribute__(self, name)  # raises the usual error, or a property's own

    def explaining(cls: _Class) -> _Class:
        cls.__getattr__ = missing  # type: ignore[attr-defined]
        return cls

    return explaining
