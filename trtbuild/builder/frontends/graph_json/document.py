"""The document's structure, and the order of its nodes."""

import graphlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trtbuild.core.bundle.text import read_text
from trtbuild.core.errors import InputError, LimitError, listed
from trtbuild.core.files import MIB

MAX_DOCUMENT_BYTES = 64 * MIB
INVALID = "The graph is not valid"
Name = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f]+$")]
Side = Annotated[int, Field(ge=1, lt=2**31)]


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")


class InputEntry(_Entry):
    name: Name
    shape: list[Side | Literal[-1] | None] = Field(
        max_length=8,
        description="The shape to tune for. -1 or null on the first axis is the batch, up to max_batch.",
    )
    dtype: Literal["float32", "float16", "int32", "int64", "uint8", "bool"] = "float32"
    min_shape: list[Side | Literal[-1] | None] | None = Field(None, description="Default: shape.")
    max_shape: list[Side | Literal[-1] | None] | None = Field(None, description="Default: shape.")


class NodeEntry(_Entry):
    op: str
    name: Name | None = Field(None, description="For errors and profiles. Default: the first output.")
    inputs: list[Name] = Field(min_length=1, description="Data first, then weights.")
    outputs: list[Name] = Field(min_length=1)
    attrs: dict[str, Any] = {}

    @property
    def label(self) -> str:
        return f"node {self.name or self.outputs[0]!r}"


class Document(_Entry):
    schema_: str | None = Field(None, alias="$schema")
    format: Literal[1]
    inputs: list[InputEntry] = Field(min_length=1)
    nodes: list[NodeEntry] = Field(min_length=1)
    outputs: list[Name] = Field(min_length=1)

    def batched_inputs(self) -> list[str]:
        """Those whose first axis is -1, or if there are none, those of two or more axes that start with a fixed 1."""
        marked = [x.name for x in self.inputs if x.shape[:1] in ([-1], [None])]
        return marked or [
            x.name
            for x in self.inputs
            if len(x.shape) > 1 and x.shape[:1] == (x.max_shape or x.shape)[:1] == [1]
        ]

    def ordered_nodes(self) -> list[NodeEntry]:
        """In dependency order. A name that is defined twice, or a cycle, is an error."""
        makers: dict[str, int | None] = {}
        defined: list[tuple[str, int | None]] = [(x.name, None) for x in self.inputs]
        defined += [(y, index) for index, node in enumerate(self.nodes) for y in node.outputs]
        for name, index in defined:
            if name in makers:
                second = "an input" if index is None else self.nodes[index].label
                raise InputError(f"{INVALID}: {second} defines {name!r} again.")
            makers[name] = index
        needs = {
            i: [m for x in node.inputs if (m := makers.get(x)) is not None]
            for i, node in enumerate(self.nodes)
        }
        if all(maker < index for index, own in needs.items() for maker in own):
            return self.nodes
        try:
            return [self.nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
        except graphlib.CycleError as error:
            cycle = " -> ".join(self.nodes[index].label for index in error.args[1][:20])
            raise InputError(f"{INVALID}: it has a cycle, {cycle}.") from None


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"the key {key!r} appears twice in one object")
        entries[key] = value
    return entries


def read_document(model: Path | Mapping[str, Any]) -> Document:
    fields: Any = model
    if isinstance(model, Path):
        if model.stat().st_size > MAX_DOCUMENT_BYTES:
            raise LimitError(
                f"{model.name} is over {MAX_DOCUMENT_BYTES // MIB} MiB. Put tensors in the weights file."
            )
        text = read_text(model)
        try:
            fields = json.loads(text, object_pairs_hook=_no_repeats)
        except json.JSONDecodeError as error:
            rest = error.doc[error.pos : error.pos + 20]
            raise InputError(
                f"{model.name} is not valid JSON: {error}, at {repr(rest) if rest else 'its end'}. "
                "JSON has no comments, trailing commas or code fences."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{model.name} is not valid JSON: {error}.") from None
    if not isinstance(fields, Mapping) or "nodes" not in fields:
        raise InputError(f"{INVALID}: graph JSON is an object with format, inputs, nodes and outputs.")
    try:
        return Document.model_validate(fields)
    except ValidationError as error:
        faults = {_place(fields, fault["loc"]): fault["msg"] for fault in reversed(error.errors())}
        problems = [f"{place}: {fault}" for place, fault in reversed(faults.items())]
        raise InputError(listed(INVALID, problems[:50])) from None


def _place(fields: Any, location: tuple[Any, ...]) -> str:
    place = ".".join(map(str, location[:4]))
    entry = fields["nodes"][location[1]] if location[0] == "nodes" and len(location) > 2 else None
    outputs = entry.get("outputs") if isinstance(entry, dict) else None
    return f"{place} (node {outputs[0]!r:.80})" if isinstance(outputs, list) and outputs else place
