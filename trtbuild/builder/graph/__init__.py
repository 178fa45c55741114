"""The typed graph between readers, passes, the compiler and the reference executor."""

from trtbuild.builder.graph.core import Graph, Node, Profile, Value
from trtbuild.builder.graph.op import Op, Trait
from trtbuild.builder.graph.rewrite import expand, prune, rewrite
from trtbuild.builder.graph.types import GraphError, Shape

__all__ = [
    "Graph", "GraphError", "Node", "Op", "Profile", "Shape", "Trait", "Value", "expand", "prune", "rewrite",
]  # fmt: skip
