"""A source from a frozen TensorFlow graph."""

from pathlib import Path

from trtbuild.bundle.options import BuildOptions
from trtbuild.files import read_bytes
from trtbuild.frontends.resolve import Source, refuse, resolve_tensors
from trtbuild.frontends.tensorflow import import_graph


def from_frozen_graph(path: Path, options: BuildOptions) -> Source:
    refuse(options, ["family", "head"], "a TensorFlow graph describes its own topology. Leave it out.")
    graph, batched, shapes = import_graph(read_bytes(path), path.name, options)
    renamed = options.model_copy(update={"shapes": shapes}) if shapes else options
    return resolve_tensors(graph, renamed, batched)
