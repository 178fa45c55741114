"""How a field of `Result` is declared. Its JSON, its schema, indexing and the merging of tiles follow from that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pydantic
from numpy.typing import NDArray

if TYPE_CHECKING:
    from .matching import Pieces

Array = NDArray[Any]


@dataclass(eq=False)
class Field:
    """A value for the whole image, such as a vector or a map. A subclass can give it a more compact JSON."""

    name: str
    """The attribute of `Result`."""
    schema: Any
    """The type of its JSON, as pydantic reads it."""
    description: str | None = None
    _: KW_ONLY
    key: str = ""
    """In the JSON, if it is not `name`."""
    dtype: type | None = np.float32
    """Of the array, or `None` for a plain Python value."""
    digits: int = 5
    """How many decimals of a float the JSON keeps."""
    required: bool = False
    derived: bool = False
    """It is a property that `Result` works out from other fields, so it is written and never read back."""

    def __post_init__(self) -> None:
        self.key = self.key or self.name

    def to_json(self, value: Any) -> Any:
        if self.dtype is None:
            return list(value) if isinstance(value, tuple) else value
        return rounded(value, self.digits) if issubclass(self.dtype, np.floating) else value.tolist()

    def from_json(self, value: Any, height: int, width: int) -> Any:
        """`value` fits the schema. Raises `ValueError` if it does not fit an image of this size."""
        return value if self.dtype is None else np.array(value, self.dtype)


class Column(Field):
    """A value for each row. `schema` is one row's, and `to_json` and `from_json` convert all rows at once."""

    def merged(self, tiles: Sequence[Any], pieces: Pieces, objects: Sequence[Sequence[int]]) -> Any:
        """The image's column from each tile's. An object is a list of pieces, and takes the first one's value."""
        return np.concatenate(tiles)[pieces.rows[[own[0] for own in objects]]]


def rounded(values: Any, digits: int) -> Any:
    return values.astype(float).round(digits).tolist()


def rows_of(columns: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def floats(least: int, most: int) -> Any:
    """The schema of a short list of numbers."""
    return Annotated[list[float], pydantic.Field(min_length=least, max_length=most)]


def _between(least: int, end: int) -> Any:
    return Annotated[int, pydantic.Field(ge=least, lt=end)]


IMAGE_FIELDS = (
    Field("width", pydantic.PositiveInt, dtype=None, required=True),
    Field("height", pydantic.PositiveInt, dtype=None, required=True),
    Field("source", int | str, "Video only. Which stream the frame came from.", dtype=None),
    Field("frame", int, "Video only. The frame's number, from 0.", dtype=None),
    Field("time", float, "Video only. Seconds from the start.", dtype=None),
    Field("dropped", int, "Video only. How many frames have been dropped so far.", dtype=None),
    Field("notes", tuple[str, ...], "What was left out, such as an animation's other frames.", dtype=None),
)
RANKING = (
    Column("scores", float, key="score", required=True),
    Column("labels", _between(0, 1_000_000), key="label", dtype=np.int32, required=True),
    Column("names", str, key="name", dtype=None, required=True, derived=True),
)
BOXES = Column(
    "boxes",
    floats(4, 4),
    "x1, y1, x2, y2 in the upright image's pixels, before any turn.",
    key="box",
    digits=3,
    required=True,
)
TRACK_IDS = Column(
    "track_ids", _between(-1, 2**63), "When tracking. -1 while unconfirmed.", key="track_id", dtype=np.int64
)
