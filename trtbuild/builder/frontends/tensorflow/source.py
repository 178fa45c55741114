"""A source from a frozen TensorFlow graph."""

from pathlib import Path

from trtbuild.builder.frontends.resolve import resolve_tensors
from trtbuild.builder.frontends.source import Source
from trtbuild.builder.frontends.tensorflow import import_graph
from trtbuild.core.bundle.options import BuildOptions, Needs
from trtbuild.core.files import read_bytes


def from_frozen_graph(path: Path, options: BuildOptions) -> Source:
    notes = options.refuse(Needs.CHECKPOINT, "a TensorFlow graph describes its own topology. Leave it out.")
    graph, batched, shapes = import_graph(read_bytes(path), path.name, options)
    renamed = options.model_copy(update={"shapes": shapes}) if shapes else options
    return resolve_tensors(graph, renamed, batched, notes)
