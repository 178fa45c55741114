"""Parameters and OpenAPI fragments that several routes use."""

from typing import Annotated, Any

from fastapi import Query
from pydantic import BaseModel

from trtbuild_api.service.schemas import Status

Limit = Annotated[int, Query(ge=1, le=1000, description="Most items on a page.")]
Cursor = Annotated[int | None, Query(ge=0, lt=2**31, description="The previous page's `next`.")]
ByName = Annotated[
    str | None, Query(description="Builds that were submitted under this name, or have had it.")
]
ByTags = Annotated[list[str] | None, Query(description="Builds with this tag. Repeat it to ask for several.")]
ByStatus = Annotated[Status | None, Query()]
ByHash = Annotated[str | None, Query(pattern="^[0-9a-f]{64}$", description="As `sha256sum` prints it.")]
Target = Annotated[str | None, Query(description="Picks among a name's engines, as in `sm89`.")]
FILE = {"type": "string", "format": "binary"}
REF = {"name": "ref", "in": "path", "required": True, "schema": {"type": "string", "title": "Ref"}}


def query_parameters(model: type[BaseModel]) -> list[dict[str, Any]]:
    """For a route that reads its query itself."""
    return [
        {"name": name, "in": "query", "required": False, "description": schema["description"]}
        | {"schema": {key: value for key, value in schema.items() if value is not None}}
        for name, schema in model.model_json_schema()["properties"].items()
    ]


def returns(media_type: str, schema: dict[str, Any] = FILE) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {media_type: {"schema": schema}}}}
