"""A source from a frozen TensorFlow graph."""

from pathlib import Path

from trtbuild.bundle.options import BuildOptions, Needs
from trtbuild.files import read_bytes
from trtbuild.frontends.resolve import resolve_tensors
from trtbuild.frontends.source import Source
from trtbuild.frontends.tensorflow import import_graph


def from_frozen_graph(path: Path, options: BuildOptions) -> Source:
    notes = options.refuse(Needs.CHECKPOINT, "a TensorFlow graph describes its own topology. Leave it out.")
    graph, batched, shapes = import_graph(read_bytes(path), path.name, options)
    renamed = options.model_copy(update={"shapes": shapes}) if shapes else options
    return resolve_tensors(graph, renamed, batched, notes)
