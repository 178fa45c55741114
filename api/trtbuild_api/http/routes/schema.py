"""Graph JSON's schema, for editors."""

from typing import Any

from fastapi import APIRouter

from trtbuild.facade import json_schema

router = APIRouter(tags=["builds"])


@router.get("/v1/graph.schema.json")
def graph_schema() -> dict[str, Any]:
    """The JSON Schema of graph JSON."""
    return json_schema()
