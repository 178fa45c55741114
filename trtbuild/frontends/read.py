"""Tell what the user has, and read it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtbuild.bundle.files import Bundle, is_bundle, read_source
from trtbuild.bundle.manifest import Manifest
from trtbuild.bundle.options import BuildOptions, NamesFile
from trtbuild.errors import InputError
from trtbuild.frontends.checkpoints.containers import SAVED_MODEL, file_head, is_frozen_graph
from trtbuild.frontends.checkpoints.source import from_weights
from trtbuild.frontends.graph_json import is_graph_json
from trtbuild.frontends.graph_json.source import from_document
from trtbuild.frontends.rebuild import from_bundle
from trtbuild.frontends.resolve import Source
from trtbuild.frontends.tensorflow.source import from_frozen_graph

ModelInput = str | os.PathLike[str] | Mapping[str, Any] | Bundle
WeightsInput = str | os.PathLike[str] | Mapping[str, Any]


def read_model(model: ModelInput, options: BuildOptions, weights: WeightsInput | None = None) -> Source:
    options = _with_names_read(options)
    found = _located(model, "a path, a state dict, a graph or a Bundle")
    if isinstance(found, Path) and found.is_dir() and any(found.glob("saved_model.pb*")):
        raise InputError(f"{found.name} is {SAVED_MODEL}.")
    bundled = is_rebuild(found)
    frozen = isinstance(found, Path) and not bundled and is_frozen_graph(file_head(found))
    if not bundled and not frozen and is_graph_json(found):
        return from_document(
            found, None if weights is None else _located(weights, "a path or a dict"), options
        )
    if weights is not None:
        raise InputError(
            "weights goes with graph JSON. A checkpoint, a TensorFlow graph or a bundle holds its own: leave it out."
        )
    if isinstance(found, Bundle):
        return _rebuilt(found.manifest, found.source, options)
    if frozen:
        return from_frozen_graph(found, options)
    return _rebuilt(*read_source(found), options) if bundled else from_weights(found, options)


def _with_names_read(options: BuildOptions) -> BuildOptions:
    if not isinstance(options.names, NamesFile):
        return options
    from trtbuild.frontends.checkpoints.text import read_names  # imports PyYAML

    if not os.path.exists(path := options.names[0]):  # noqa: PTH110 (it never raises)
        raise InputError(f"names: there is no file {path}. For a class with that name, give a list, or JSON.")
    return options.model_copy(update={"names": tuple(read_names(Path(path)))})


def _rebuilt(manifest: Manifest, graph: bytes, options: BuildOptions) -> Source:
    source = from_bundle(manifest, graph, options)
    return source.scaled_as(manifest.letterbox.scaling()) if manifest.letterbox else source


def is_rebuild(model: ModelInput) -> bool:
    return isinstance(model, Bundle) or (isinstance(model, str | os.PathLike) and is_bundle(Path(model)))


def _located(given: Any, expected: str) -> Any:
    if isinstance(given, str | os.PathLike):
        return Path(given)
    if not isinstance(given, Mapping | Bundle):
        raise InputError(f"Cannot build from a {type(given).__name__}: give {expected}.")
    return given
