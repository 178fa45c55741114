"""Frozen TensorFlow graphs, read without TensorFlow."""

from trtbuild.builder.frontends.tensorflow.assemble import Imported, import_graph

__all__ = ["Imported", "import_graph"]
