"""The query of the routes that take images. They read it themselves, which is much quicker than FastAPI."""

import functools
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Self
from urllib.parse import parse_qsl

from pydantic import BaseModel, Field, ValidationError

from trtbuild import InputError
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.runtime.request import Request
from trtbuild_api.http.routes.common import REF
from trtbuild_api.service.inference.service import InferenceService
from trtbuild_api.service.problems import describe_faults
from trtbuild_api.service.schemas import Engine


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
    secondary: str | None = Field(
        None, description="The name or id of an engine to run on each detection's crop."
    )
    secondary_classes: tuple[str, ...] | None = Field(
        None, description="Run it only on these names or labels."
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
        repeated = {
            x: [value for name, value in pairs if name == x] or None for x in ("classes", "secondary_classes")
        }
        try:
            return cls.model_validate(dict(pairs) | repeated)
        except ValidationError as error:
            raise InputError(describe_faults(error.errors(), within="query.")) from None

    def request(
        self, service: InferenceService, engine: Engine, track: bool = False
    ) -> AbstractAsyncContextManager[tuple[Request, str | None]]:
        """With the secondary engine's id, if there is one."""
        manifest = engine.manifest
        own: dict[str, Any] = {
            "conf": self.conf,
            "iou": self.iou,
            "max_det": self.max_det,
            "agnostic": self.agnostic,
            "track": track,
        }
        wanted = Request.of(
            manifest, self.size, self.tile, self.overlap, classes=_split(self.classes, manifest), **own
        )
        return service.with_secondary(
            engine, wanted, self.secondary, _split(self.secondary_classes, manifest)
        )


def _split(classes: tuple[str, ...] | None, manifest: Manifest) -> Iterable[str] | None:
    """Each is a name, a number, or several of those split by commas."""
    return classes and dict.fromkeys(
        word for x in classes for word in ([x] if x in manifest.names else map(str.strip, x.split(",")))
    )
