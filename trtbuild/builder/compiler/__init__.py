"""Graph to TensorRT plan. The only package that tells the two flavours apart."""

from trtbuild.builder.compiler.plan import compile_graph, open_network
from trtbuild.builder.compiler.targets import Toolchain, resolve_toolchain
from trtbuild.runtime.tensorrt.flavors import Toolkit, installed_flavors, toolkit

__all__ = [
    "Toolchain",
    "Toolkit",
    "compile_graph",
    "installed_flavors",
    "open_network",
    "resolve_toolchain",
    "toolkit",
]
