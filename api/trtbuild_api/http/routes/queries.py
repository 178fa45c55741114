"""The query of the routes that take images. They read it themselves, which is much quicker than FastAPI."""

import functools
from typing import Any, Self
from urllib.parse import parse_qsl

from pydantic import BaseModel, Field, ValidationError

from trtbuild import InputError
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.runtime.request import Request
from trtbuild_api.http.routes.common import REF
from trtbuild_api.service.problems import describe_faults


class ImageQuery(BaseModel, frozen=True):
    """What is left out is as the engine was built."""

    conf: float | None = Field(None, ge=0, le=1, description="Keep what scores above this.")
    iou: float | None = Field(
        None, ge=0, le=1, description="NMS drops a box that overlaps a better one by more."
    )
    max_det: int | None = Field(None, ge=1, description="Most detections in an image.")
    classes: tuple[str, ...] | None = Field(None, description="Names or labels to keep, split by commas.")
    agnostic: bool | None = Field(None, description="Let boxes of different classes suppress each other.")
    size: str | None = Field(None, description="Another input size, for a dynamic engine.")
    tile: str | None = Field(
        None, description="For a large image: also run on tiles of this size, such as 640."
    )
    overlap: float | None = Field(
        None, description="The share of a tile that the next one repeats. Default: 0.2."
    )

    @classmethod
    def parameters(cls) -> list[dict[str, Any]]:
        """For OpenAPI, with the path's `ref`."""
        return [REF] + [
            {"name": name, "in": "query", "required": False, "description": schema["description"]}
            | {"schema": {key: value for key, value in schema.items() if value is not None}}
            for name, schema in cls.model_json_schema()["properties"].items()
        ]

    @classmethod
    @functools.lru_cache(256)
    def read(cls, query: bytes) -> Self:
        pairs = parse_qsl(query.decode("latin-1"), keep_blank_values=True)
        classes = [value for name, value in pairs if name == "classes"]
        try:
            return cls.model_validate({**dict(pairs), "classes": classes or None})
        except ValidationError as error:
            raise InputError(describe_faults(error.errors(), within="query.")) from None

    def request(self, manifest: Manifest) -> Request:
        """Each of `classes` is a name, a number, or several of those split by commas."""
        classes = self.classes and dict.fromkeys(
            word
            for x in self.classes
            for word in ([x] if x in manifest.names else map(str.strip, x.split(",")))
        )
        return Request.of(
            manifest,
            self.size,
            self.tile,
            self.overlap,
            conf=self.conf,
            iou=self.iou,
            max_det=self.max_det,
            classes=classes,
            agnostic=self.agnostic,
        )
