"""From a result's JSON back to its fields."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from trtbuild.core.errors import InputError

_MOST_CLASSES = 1_000_000


class _Mask(BaseModel):
    size: tuple[int, int]
    counts: str


class _Row(BaseModel):
    score: float
    label: int = Field(ge=0, lt=_MOST_CLASSES)
    name: str


class _Detection(_Row):
    box: tuple[float, float, float, float]
    mask: _Mask | None = None
    keypoints: list[Annotated[list[float], Field(min_length=2, max_length=3)]] | None = None
    angle: float | None = None
    track_id: int | None = Field(None, ge=-1, lt=2**63)


class _Record(BaseModel):
    width: PositiveInt
    height: PositiveInt
    detections: list[_Detection]
    classes: list[_Row] | None = None
    probabilities: list[float] | None = None
    notes: tuple[str, ...] | None = None
    source: int | str | None = None
    frame: int | None = None
    time: float | None = None
    dropped: int | None = None


def fields_of(given: Mapping[str, Any], class_names: Sequence[str] | None) -> dict[str, Any]:
    try:
        return _fields(_Record.model_validate(given), class_names)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"at {'.'.join(map(str, fault['loc'])) or 'the top level'}: {fault['msg']}"
    except ValueError as error:
        cause = str(error)
    raise InputError(f"This is not one image's result ({cause}). Give `to_dict()`, or an item of `results`.")


def _fields(record: _Record, class_names: Sequence[str] | None) -> dict[str, Any]:
    found = record.detections
    rows: Sequence[_Row] = record.classes or found
    fields = record.model_dump(exclude={"detections", "classes"}, exclude_none=True)
    fields |= {
        "boxes": np.array([x.box for x in found], np.float32).reshape(-1, 4),
        "scores": np.array([x.score for x in rows], np.float32),
        "labels": np.array([x.label for x in rows], np.int32),
        "class_names": _names(rows, class_names, len(record.probabilities or ())),
    }
    if record.probabilities is not None:
        fields["probabilities"] = np.array(record.probabilities, np.float32)
    for key, name, dtype in (
        ("keypoints", "keypoints", np.float32),
        ("angle", "angles", np.float32),
        ("track_id", "track_ids", np.int64),
    ):
        if column := _column(found, key):
            fields[name] = np.array(column, dtype)
    if masks := _column(found, "mask"):
        from trtbuild.core.images.runs import Runs

        if any(mask.size != (record.height, record.width) for mask in masks):
            raise ValueError("a mask's size is not the image's")
        fields["_masks"] = Runs.decoded([mask.counts for mask in masks], record.height, record.width)
    return fields


def _column(detections: Sequence[_Detection], key: str) -> list[Any]:
    column = [value for x in detections if (value := getattr(x, key)) is not None]
    if 0 < len(column) < len(detections):
        raise ValueError(f"only some detections have `{key}`")
    return column


def _names(rows: Sequence[_Row], given: Sequence[str] | None, at_least: int) -> tuple[str, ...]:
    seen = {row.label: row.name for row in rows}
    count = max(max(seen, default=-1) + 1, at_least)
    if given is None:
        return tuple(seen.get(label, str(label)) for label in range(count))
    if len(given) < count:
        raise ValueError(f"it has the label {count - 1}, and class_names has {len(given)} names")
    return tuple(given)
