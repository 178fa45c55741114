"""What `records` builds on in the client. A field or a status that a later server adds is kept, and is no error."""

from typing import Any

from pydantic import BaseModel, ConfigDict

Status = str
"""`queued`, `running`, `succeeded`, `failed` or `cancelled`."""
Cause = str
Aspect = str
ImageResult = dict[str, Any]


class Record(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)


class Tensor(Record):
    name: str
    dtype: str
    shape: tuple[int, ...]
    """-1 where it varies between `min_shape` and `max_shape`."""
    min_shape: tuple[int, ...]
    max_shape: tuple[int, ...]


class StoredFile(Record):
    sha256: str


class Manifest(Record):
    """The parts that a client needs. The rest are in `model_extra`."""

    task: str
    flavor: str
    tensorrt_version: str
    targets: tuple[str, ...]
    names: tuple[str, ...]
    options: dict[str, Any]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    files: dict[str, StoredFile]
    head_plan: StoredFile | None = None
