"""The schema of a result's JSON, made from the declared fields, and the way from that JSON back to them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pydantic

from ..errors import InputError
from .fields import BOXES, IMAGE_FIELDS, RANKING, TRACK_IDS, Column, Field
from .table import TASK_FIELDS, TASKS
from .task import NO_ROWS


def _model(name: str, fields: Iterable[Field]) -> Any:
    entries: dict[str, Any] = {
        x.key: (x.schema, pydantic.Field(description=x.description))
        if x.required
        else (x.schema | None, pydantic.Field(None, description=x.description))
        for x in fields
    }
    return pydantic.create_model(name, __config__=pydantic.ConfigDict(defer_build=True), **entries)


def _columns(has_boxes: bool) -> list[Field]:
    fields = (x for task in TASKS.values() if task.has_boxes == has_boxes for x in task.fields)
    return [*RANKING, *(x for x in fields if isinstance(x, Column))]


def _rows(name: str, columns: Iterable[Field]) -> Any:
    return list[_model(name, columns)]  # type: ignore[misc]


_OF_DETECTION, _OF_CLASS = [BOXES, *_columns(True), TRACK_IDS], _columns(False)
_OF_IMAGE = [*IMAGE_FIELDS, *(x for x in TASK_FIELDS if not isinstance(x, Column))]
_ROWS = (
    Field("detections", _rows("Detection", _OF_DETECTION), "Best first. Empty without boxes.", required=True),
    Field(
        "classes",
        _rows("ScoredClass", _OF_CLASS),
        "A classifier's best five that `conf` and `classes` keep, or those in a map.",
    ),
)
_CropResult: Any = _model("CropResult", [*_OF_IMAGE, *_ROWS])
_SECONDARY = Field(
    "secondary",
    list[_CropResult | None],
    "With `secondary`: its result on each detection's crop, in the crop's pixels. Null outside `secondary_classes`.",
)
ImageResult = _model("ImageResult", [*_OF_IMAGE, *_ROWS, _SECONDARY])


def fields_of(
    record: Mapping[str, Any], result_of: Callable[[Any], object], class_names: Sequence[str] | None = None
) -> dict[str, Any]:
    """The arguments of `Result` that a record holds. Keys that no task declares are passed over.

    `result_of` reads a secondary model's record.
    """
    try:
        fields = _fields(ImageResult.model_validate(record), class_names)
        if (nested := record.get("secondary")) is None:
            return fields
        if len(nested) != len(fields["boxes"]):
            raise ValueError(f"`secondary` has {len(nested)} entries, for {len(fields['boxes'])} detections")
        return fields | {"secondary": [x and result_of(x) for x in nested]}
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        cause = f"at {'.'.join(map(str, fault['loc'])) or 'the top level'}: {fault['msg']}"
    except (ValueError, OverflowError) as error:
        cause = str(error)
    raise InputError(f"This is not one image's result ({cause}). Give `to_dict()`, or an item of `results`.")


def _fields(record: Any, class_names: Sequence[str] | None) -> dict[str, Any]:
    rows, columns = (record.classes, _OF_CLASS) if record.classes else (record.detections, _OF_DETECTION)
    given = {x: getattr(record, x.key) for x in _OF_IMAGE}
    given |= {x: _column(rows, x.key) for x in columns if not x.derived}
    fields = {x.name: x.from_json(y, record.height, record.width) for x, y in given.items() if y is not None}
    names = _names(rows, class_names, len(record.probabilities or ()))
    return NO_ROWS | fields | {"class_names": names}


def _column(rows: Sequence[Any], key: str) -> list[Any] | None:
    column = [value for row in rows if (value := getattr(row, key)) is not None]
    if 0 < len(column) < len(rows):
        raise ValueError(f"only some detections have `{key}`")
    return column or None


def _names(rows: Sequence[Any], given: Sequence[str] | None, at_least: int) -> tuple[str, ...]:
    seen = {row.label: row.name for row in rows}
    count = max(max(seen, default=-1) + 1, at_least)
    if given is None:
        return tuple(seen.get(label, str(label)) for label in range(count))
    if len(given) < count:
        raise ValueError(f"it has the label {count - 1}, and class_names has {len(given)} names")
    return tuple(given)
