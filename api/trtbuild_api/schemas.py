"""The JSON that the routes take and return."""

from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from trtbuild.facade import Manifest, Offer

Item = TypeVar("Item")
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED = ("queued", "running")


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None = Field(description="Pass it as `?cursor=` for the following page.")


class Build(BaseModel):
    id: str
    status: Status
    name: str | None
    filename: str
    options: dict[str, Any]
    engine_ids: list[str]
    cached: bool = Field(description="An identical earlier build supplied the engine.")
    error: str | None
    created_at: datetime
    finished_at: datetime | None


class Engine(BaseModel):
    id: str
    names: list[str]
    created_at: datetime
    manifest: Manifest


class Worker(BaseModel):
    id: str
    host: str
    offers: list[Offer]
    slots: int = Field(description="How many builds it runs at once.")
    building: list[str] = Field(description="The ids of the builds that it is running.")
    seen_at: datetime


class NameTarget(BaseModel):
    model_config = ConfigDict(extra="forbid")

    build_id: str


class Name(BaseModel):
    name: str
    build_id: str
    engine_ids: list[str]


class Mask(BaseModel):
    """COCO's compressed RLE, over the whole upright picture."""

    size: tuple[int, int] = Field(description="Height, width.")
    counts: str


class ScoredClass(BaseModel):
    score: float
    label: int
    name: str


class Detection(ScoredClass):
    box: list[float] = Field(description="x1, y1, x2, y2 in the upright picture's pixels, before any turn.")
    mask: Mask | None = Field(None, description="`segment` only.")
    keypoints: list[list[float]] | None = Field(
        None, description="`pose` only. x, y and, if the model gives it, the probability that it is visible."
    )
    angle: float | None = Field(None, description="`obb` only. Radians, clockwise about the box's centre.")
    corners: list[tuple[float, float]] | None = Field(None, description="`obb` only. Four of x, y.")


class PictureResult(BaseModel):
    width: int
    height: int
    detections: list[Detection] = Field(description="Best first. Empty for a classifier.")
    classes: list[ScoredClass] | None = Field(
        None, description="`classify` only. The best five of those that `conf` and `classes` keep."
    )
    probabilities: list[float] | None = Field(None, description="`classify` only. Every class's, by label.")
    notes: list[str] | None = Field(
        None, description="What was left out, such as an animation's other frames."
    )


class Prediction(BaseModel):
    engine_id: str
    device: str = Field(description="`cuda:N` is the TensorRT engine, and `cpu` the reference executor.")
    results: list[PictureResult]


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    device: str
    version: str
