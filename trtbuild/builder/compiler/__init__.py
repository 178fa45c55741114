"""Graph to TensorRT plan. The only package that tells the two flavours apart."""

from trtbuild.builder.compiler.plan import compile_graph, graph_network
from trtbuild.builder.compiler.targets import Toolchain, resolve_toolchain
from trtbuild.runtime.tensorrt.flavors import installed_flavors, toolkit

__all__ = ["Toolchain", "compile_graph", "graph_network", "installed_flavors", "resolve_toolchain", "toolkit"]
