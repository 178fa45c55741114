"""The JSON that the routes take and return.

The client carries this folder as `trtbuild_client.records`, so it imports only pydantic and the `schema_base`
beside it. An answer's new field needs a default, with which the client reads an earlier server's.
"""

from datetime import datetime
from typing import Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from ..schema_base import Aspect, ImageResult, Manifest, Record
from ..schema_base import Cause as Cause
from ..schema_base import Status as Status

Item = TypeVar("Item")
UNFINISHED = ("queued", "running")
_UNLOADABLE = "Why this server's TensorRT or GPU cannot load"
_CLASS_COUNT = (
    "How many classes there are. Lists and engines show only the first 100, and the evaluation itself all."
)


class Page(Record, Generic[Item]):
    items: list[Item]
    next: str | None = Field(description="Pass it as `?cursor=` for the following page.")


class Change(Record):
    what: Aspect
    message: str


class Move(Record):
    previous_build_id: str | None = Field(description="Where the name was.")
    changes: list[Change] = Field(description="What the name's clients will notice.")
    refused: bool = Field(
        description="The name stays: it is protected against the changes, or there are failures."
    )
    failures: list[str] = Field([], description="Why the move does not pass the name's gate.")
    evaluation_ids: list[str] = Field([], description="The comparisons that the gate went by.")
    forced: bool = Field(False, description="Without `force` it would have been refused.")


class Job(Record):
    id: str
    status: Status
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
    cached: bool = Field(description="An identical earlier build supplied the engine.")
    as_uploaded: bool = Field(False, description="The engine is the uploaded bundle, which was not rebuilt.")
    source_sha256: str | None = Field(
        None, description="Of the file `model`. A rebuild keeps its original's."
    )
    weights_sha256: str | None = Field(None, description="Of the file `weights`.")
    rebuilt_from: str | None = Field(None, description="An engine's id.")
    tags: list[str] = Field([])
    move: Move | None = Field(None, description="What it did to `name`, once it has its engines.")


class EvaluationOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    data: str | None = Field(
        None, max_length=1000, description="The YAML, COCO JSON, list or folder in the zip. Default: its top."
    )
    images: str | None = Field(None, max_length=1000, description="The folder of COCO JSON's images.")
    split: str | None = Field(None, max_length=100, description="Default: `val`.")
    strict: bool = Field(False, description="Count as missed the labels that are otherwise left out.")
    size: str | None = Field(None, max_length=20, description="Another input size, for a dynamic engine.")
    device: Literal["auto", "cuda", "cpu"] = Field(
        "auto", description="`auto` is a GPU that loads the engine if there is one, and otherwise the CPU."
    )
    against: str | None = Field(
        None,
        max_length=64,
        description="An engine's id or a name, to score too and compare with. Sets `strict`.",
    )


class Figures(Record):
    """A detector has the first three, a classifier the next three, and a semantic model the last two."""

    objects: int | None = None
    map50_95: float | None = None
    map50: float | None = None
    images: int | None = None
    top1: float | None = None
    top5: float | None = None
    pixels: int | None = None
    miou: float | None = None


class ClassFigures(Figures):
    label: int
    name: str


class Metric(Figures):
    classes: list[ClassFigures]
    class_count: int | None = Field(None, description=_CLASS_COUNT)


class ClassChange(Record):
    name: str
    value: float
    baseline: float
    change: float


class Comparison(Record):
    """The score's `metric`, beside another engine's on the same data and device."""

    baseline: float = Field(description="The other engine's `value`.")
    change: float = Field(description="Negative for a loss.")
    classes: list[ClassChange] = Field(
        description="Matched by name, worst change first. An engine scores 0 for a class that it lacks."
    )
    class_count: int | None = Field(None, description=_CLASS_COUNT)


class Score(Record):
    metric: str = Field(description="What `value` is, as in `box.map50_95` or `accuracy.top1`.")
    value: float = Field(description="The task's main figure. Higher is better.")
    metrics: dict[str, Metric] = Field(
        description="By `box`, `mask`, `keypoint`, `rotated_box`, `accuracy` or `semantic`."
    )
    images: int
    device: str = Field(description="`cuda:N` is the TensorRT engine, and `cpu` the reference executor.")
    ran_on: str
    padding: str | None = Field(default=None, description="What the images were padded to, if they were.")
    notes: list[str]
    skipped: list[str] = Field(description="Why images could not be scored: the first few. The log has all.")
    skipped_count: int | None = Field(default=None, description="How many could not be.")
    comparison: Comparison | None = Field(default=None, description="With `against`.")
    served_comparison: Comparison | None = Field(
        default=None, description="For detectors: the same, of only what each reports at its own `conf`."
    )


class Evaluation(Job):
    engine_id: str
    dataset_sha256: str = Field(description="Of the uploaded zip.")
    score: Score | None
    against_id: str | None = Field(None, description="The engine that it is compared with.")


class Engine(Record):
    id: str
    names: list[str]
    created_at: datetime
    manifest: Manifest
    build_ids: list[str] = Field(
        [], description="The builds that have it, oldest first. Lists show only the latest 100."
    )
    tags: list[str] = Field([], description="Those builds' tags.")
    evaluation: Evaluation | None = Field(None, description="The latest that gave a score.")
    unloadable: str | None = Field(None, description=f"{_UNLOADABLE} it.")


class Capability(BaseModel):
    """A flavour, a TensorRT version and a target that a worker can build for."""

    model_config = ConfigDict(frozen=True)

    flavor: str
    version: str
    target: str

    @property
    def queue(self) -> str:
        return f"{self.flavor}-{self.version}-{self.target}"


class Worker(Record):
    id: str
    host: str
    offers: list[Capability] = Field(description="Its capabilities.")
    slots: int = Field(description="How many builds it runs at once.")
    building: list[str] = Field(description="The ids of the builds and evaluations that it is running.")
    seen_at: datetime


class Gate(Record):
    """How much worse than a name's present engine the next may be, as an evaluation `against` it shows."""

    max_drop: float = Field(default=0, ge=0, le=1, description="Of the overall score.")
    max_class_drop: float = Field(default=0.05, ge=0, le=1, description="Of any one class's score.")
    dataset_sha256: str | None = Field(
        default=None, pattern="^[0-9a-f]{64}$", description="Go by this dataset alone. Default: by every one."
    )


class NewGate(Gate):
    model_config = ConfigDict(extra="forbid")


class Expectation(BaseModel):
    model_config = ConfigDict(extra="forbid")

    expected_build_id: str | None = Field(
        None, description="Answer 409 unless the name is at this build. `none` expects a new name."
    )


class NameTarget(Expectation):
    build_id: str | None = Field(None, description="Left out, the name stays where it is.")
    protected: bool | None = Field(
        None,
        description="Refuse later moves that have `changes`, unless they are forced.",
    )
    gate: NewGate | Literal[False] | None = Field(
        None,
        description="What this move and later ones must pass, unless they are forced. `false` removes it.",
    )

    @field_validator("gate", mode="before")
    @classmethod
    def _is_no_number(cls, gate: Any) -> Any:
        if isinstance(gate, int | float) and gate is not False:  # 0 would be read as false
            raise ValueError('give limits, as in {"max_drop": 0}, or false to remove the gate')
        return gate

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if self.build_id is None and self.protected is None and self.gate is None:
            raise ValueError("give build_id, protected or gate")
        return self


class Name(Record):
    name: str
    build_id: str
    engine_ids: list[str]
    protected: bool = False
    gate: Gate | None = None
    unloadable: str | None = Field(None, description=f"{_UNLOADABLE} any of its engines.")


class MovedName(Move, Name):
    pass


class PastMove(Record):
    build_id: str
    previous_build_id: str | None
    moved_at: datetime
    cause: Cause
    filename: str
    source_sha256: str | None
    changes: list[Change]
    undone: bool = Field(description="A rollback has undone it.")
    forced: bool = Field(False, description="It overrode the name's protection or its gate.")
    failures: list[str] = Field([], description="Why it did not pass the gate.")
    evaluation_ids: list[str] = Field([], description="The comparisons that the gate went by.")


class NameHistory(Name):
    history: list[PastMove] = Field(description="Newest first.")
    next: str | None = Field(description="Pass it as `?cursor=` for earlier moves.")


class PruneRule(BaseModel):
    """A build goes only if every limit that is given lets it."""

    model_config = ConfigDict(extra="forbid")

    older_than_days: float | None = Field(None, ge=0, le=36500, description="Spare builds that ended since.")
    keep: int | None = Field(None, ge=0, le=10**9, description="Spare this many of the newest builds.")
    keep_history: int = Field(
        3, ge=0, le=10**9, description="Spare what this many rollbacks of each name need."
    )

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if self.older_than_days is None and self.keep is None:
            raise ValueError("give older_than_days, keep or both")
        return self


class Pruned(Record):
    dry_run: bool
    build_ids: list[str]
    engine_ids: list[str]
    evaluation_ids: list[str]
    bytes: int = Field(description="The size of those engines' files.")


class Prediction(Record):
    engine_id: str
    device: str = Field(description="`cuda:N` is the TensorRT engine, and `cpu` the reference executor.")
    secondary_id: str | None = Field(
        default=None, description="The engine that ran on the crops, if one did."
    )
    results: list[ImageResult]


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    device: str
    version: str
