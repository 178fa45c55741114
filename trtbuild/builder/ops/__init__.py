"""The table of ops. Each family's module has its shape rules and lowerings side by side, then its records."""

from trtbuild.builder.graph import Graph, Op
from trtbuild.builder.graph.storage import read_graph
from trtbuild.builder.ops import (
    arithmetic,
    detection,
    elementwise,
    geometry,
    indexing,
    quantized,
    shaping,
    sizing,
    tensorflow,
    transformers,
    windows,
)  # fmt: skip
from trtbuild.builder.ops.plugins import records as plugins

_FAMILIES = (
    elementwise, arithmetic, shaping, indexing, sizing, windows, quantized, detection, tensorflow, geometry,
    transformers, plugins,
)  # fmt: skip
OPS: dict[str, Op] = {op.name: op for family in _FAMILIES for op in family.RECORDS}


def load_graph(content: bytes) -> Graph:
    return read_graph(content, OPS)
