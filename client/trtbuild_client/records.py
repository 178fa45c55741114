"""The service's JSON, typed. A field or a status that a later server adds is kept, and is no error."""

from datetime import datetime
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict

Item = TypeVar("Item")


class Record(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)


class Page(Record, Generic[Item]):
    items: list[Item]
    next: str | None


class Progress(Record):
    message: str
    fraction: float | None = None
    """From 0 to 1, if the stage's length is known."""
    target: str | None = None


class Change(Record):
    what: str
    message: str


class Move(Record):
    previous_build_id: str | None
    changes: list[Change]
    """What the name's clients will notice."""
    refused: bool


class Job(Record):
    id: str
    status: str
    """`queued`, `running`, `succeeded`, `failed` or `cancelled`."""
    filename: str
    options: dict[str, Any]
    error: str | None
    created_at: datetime
    finished_at: datetime | None

    @property
    def has_ended(self) -> bool:
        return self.finished_at is not None


class Build(Job):
    name: str | None
    engine_ids: list[str]
    cached: bool
    source_sha256: str | None = None
    weights_sha256: str | None = None
    rebuilt_from: str | None = None
    tags: list[str] = []
    move: Move | None = None


class Figures(Record):
    """A detector has the first three, and a classifier the last three."""

    objects: int | None = None
    map50_95: float | None = None
    map50: float | None = None
    images: int | None = None
    top1: float | None = None
    top5: float | None = None


class ClassFigures(Figures):
    label: int
    name: str


class Metric(Figures):
    classes: list[ClassFigures]


class Score(Record):
    metric: str
    value: float
    """The task's main figure. Higher is better."""
    metrics: dict[str, Metric]
    images: int
    device: str
    ran_on: str
    notes: list[str]
    skipped: list[str]


class Evaluation(Job):
    engine_id: str
    dataset_sha256: str
    score: Score | None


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


class Engine(Record):
    id: str
    names: list[str]
    created_at: datetime
    manifest: Manifest
    build_ids: list[str] = []
    tags: list[str] = []
    evaluation: Evaluation | None = None
    unloadable: str | None = None


class Name(Record):
    name: str
    build_id: str
    engine_ids: list[str]
    protected: bool = False
    unloadable: str | None = None


class MovedName(Move, Name):
    pass


class PastMove(Record):
    build_id: str
    previous_build_id: str | None
    moved_at: datetime
    cause: str
    filename: str
    source_sha256: str | None
    changes: list[Change]
    undone: bool


class History(Record):
    history: list[PastMove]
    next: str | None


class Pruned(Record):
    dry_run: bool
    build_ids: list[str]
    engine_ids: list[str]
    evaluation_ids: list[str]
    bytes: int
