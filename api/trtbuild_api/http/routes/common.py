"""Parameters and OpenAPI fragments that several routes use."""

from typing import Annotated, Any

from fastapi import Query
from pydantic import BaseModel

Limit = Annotated[int, Query(ge=1, le=1000, description="Most items on a page.")]
Cursor = Annotated[int | None, Query(ge=0, lt=2**31, description="The previous page's `next`.")]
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


def header(name: str, description: str) -> dict[str, Any]:
    return {"headers": {name: {"description": description, "required": True, "schema": {"type": "string"}}}}
