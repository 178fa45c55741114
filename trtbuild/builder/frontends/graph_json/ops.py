"""Which ops a document may use. Their inputs, attributes and JSON Schema all come from their signatures."""

import difflib
import functools
import inspect
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from trtbuild.builder.frontends.graph_json.blocks import BLOCKS
from trtbuild.builder.frontends.graph_json.document import Document, NodeEntry
from trtbuild.builder.graph import Trait
from trtbuild.builder.ops import OPS

OFFERED = {name: op.rule for name, op in OPS.items() if not op.has(Trait.INTERNAL)} | BLOCKS
_LARGEST_INTEGER = 2**31


@dataclass(frozen=True)
class Signature:
    inputs: tuple[str, ...]
    fewest_inputs: int
    most_inputs: int | None
    attrs: type[BaseModel]


@functools.cache
def signature(op: str) -> Signature:
    parameters = [p for p in inspect.signature(OFFERED[op]).parameters.values() if p.name != "self"]
    inputs = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    attrs: dict[str, Any] = {
        p.name: (p.annotation, ... if p.default is p.empty else p.default)
        for p in parameters
        if p.kind is p.KEYWORD_ONLY
    }
    return Signature(
        inputs=tuple(p.name for p in inputs),
        fewest_inputs=sum(p.default is p.empty for p in inputs),
        most_inputs=None if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(inputs),
        attrs=create_model(op, __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **attrs),
    )


def suggestion(name: str, known: Any) -> str:
    by_lower_case = {option.lower(): option for option in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f"; did you mean {by_lower_case[close[0]]!r}?" if close else ""


def checked_attrs(node: NodeEntry, problems: list[str]) -> dict[str, Any]:
    """The node's attributes as their declared types. What is wrong with the node goes in `problems`."""
    if node.op not in OFFERED:
        problems.append(f"{node.label}: unknown op {node.op[:80]!r}{suggestion(node.op[:80], OFFERED)}")
        return {}
    where, expected = f"{node.label} ({node.op})", signature(node.op)
    if not expected.fewest_inputs <= len(node.inputs) <= (expected.most_inputs or len(node.inputs)):
        problems.append(f"{where}: takes the inputs {', '.join(expected.inputs)}, and has {len(node.inputs)}")
    try:
        attrs = dict(expected.attrs.model_validate(node.attrs))
    except ValidationError as error:
        for name, fault in {str(fault["loc"][0]): fault for fault in reversed(error.errors())}.items():
            if fault["type"] == "extra_forbidden":
                known = ", ".join(expected.attrs.model_fields) or "none"
                problems.append(f"{where}: unknown attribute {name[:80]!r}; its attributes are {known}")
            else:
                problems.append(f"{where}: attribute {name}: {fault['msg']}")
        return {}
    problems.extend(
        f"{where}: attribute {name} is beyond 32 bits" for name in attrs if _too_large(attrs[name])
    )
    return {name: value for name, value in attrs.items() if name in node.attrs}


def _too_large(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_too_large, value))
    return isinstance(value, int) and abs(value) >= _LARGEST_INTEGER


def json_schema() -> dict[str, Any]:
    schema = Document.model_json_schema()
    node = schema["$defs"]["NodeEntry"]
    node["properties"]["op"] = {"enum": sorted(OFFERED)}
    node["allOf"] = []
    for op in sorted(OFFERED):
        expected = signature(op)
        counts = {"minItems": expected.fewest_inputs}
        if expected.most_inputs:
            counts["maxItems"] = expected.most_inputs
        attrs = expected.attrs.model_json_schema()
        then = {
            "properties": {"inputs": counts, "attrs": attrs},
            "required": ["attrs"] if "required" in attrs else [],
        }
        node["allOf"].append({"if": {"properties": {"op": {"const": op}}}, "then": then})
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "trtbuild graph JSON",
    }
