"""Frozen TensorFlow graphs, read without TensorFlow."""

from trtbuild.frontends.tensorflow.assemble import Imported, import_graph

__all__ = ["Imported", "import_graph"]
