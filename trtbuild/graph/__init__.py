"""The typed graph between readers, passes, the compiler and the reference executor."""

from trtbuild.graph.builder import Graph
from trtbuild.graph.core import Node, Profile, Value
from trtbuild.graph.op import Op, Trait
from trtbuild.graph.rewrite import expand, prune, rewrite
from trtbuild.graph.types import GraphError, Shape

__all__ = [
    "Graph", "GraphError", "Node", "Op", "Profile", "Shape", "Trait", "Value", "expand", "prune", "rewrite",
]  # fmt: skip
