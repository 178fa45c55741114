"""A graph as one safetensors file: constants are its tensors, and the structure is JSON in its metadata."""

import json
from collections.abc import Mapping
from typing import Any

import safetensors.numpy

from trtbuild.builder.graph.core import Graph, Profile
from trtbuild.builder.graph.op import Op
from trtbuild.core.errors import InputError


def dump_graph(graph: Graph) -> bytes:
    structure = {
        "inputs": [{"name": x.name, "dtype": x.dtype, "profile": x.profile} for x in graph.inputs.values()],
        "nodes": [
            {
                "op": node.op,
                "scope": node.scope,
                "inputs": [x.name for x in node.inputs],
                "outputs": [x.name for x in node.outputs],
                "attrs": node.attrs,
            }
            for node in graph.nodes
        ],
        "outputs": {name: x.name for name, x in graph.outputs.items()},
        "taps": {name: x.name for name, x in graph.taps.items()},
    }
    tensors = {x.name: x.data for x in graph.constants() if x.data is not None}
    return safetensors.numpy.save(tensors, metadata={"graph": json.dumps(structure)})


def read_graph(content: bytes, ops: Mapping[str, Op]) -> Graph:
    try:
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        return _assemble(
            Graph(ops), json.loads(header["__metadata__"]["graph"]), safetensors.numpy.load(content)
        )
    except (LookupError, TypeError, ValueError, AttributeError, safetensors.SafetensorError) as error:
        raise InputError(f"The bundle's graph is damaged ({error!r}). Build it again.") from error


def _assemble(g: Graph, structure: dict[str, Any], tensors: dict[str, Any]) -> Graph:
    values = {name: g.constant(data, name=name) for name, data in tensors.items()}
    for entry in structure["inputs"]:
        values[entry["name"]] = g.input(entry["name"], entry["dtype"], Profile(*map(tuple, entry["profile"])))
    for entry in structure["nodes"]:
        g.scope = entry["scope"]
        outputs = g.node(entry["op"], [values[name] for name in entry["inputs"]], **entry["attrs"])
        values.update(zip(entry["outputs"], outputs, strict=True))
    g.outputs = {name: values[source] for name, source in structure["outputs"].items()}
    g.taps = {name: values[source] for name, source in structure["taps"].items()}
    return g
