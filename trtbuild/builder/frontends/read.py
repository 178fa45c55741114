"""Tell what the user has, and read it. Only the frontend that reads it is imported."""

import os
import re
import sys
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from trtbuild.builder.frontends.checkpoints.containers import (
    SAVED_MODEL,
    file_head,
    is_frozen_graph,
    is_safetensors,
)
from trtbuild.builder.frontends.pytorch.files import is_model_folder, refuse_saved_program
from trtbuild.builder.frontends.rebuild import from_stored_graph, inherit
from trtbuild.builder.frontends.source import Source
from trtbuild.core.bundle.files import Bundle, is_bundle, read_manifest, source_files, source_name
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.options import BuildOptions, NamesFile, Needs
from trtbuild.core.bundle.text import decode_text, read_names
from trtbuild.core.errors import InputError
from trtbuild.core.files import read_bytes
from trtbuild.core.heads import HEAD_FORMATS
from trtbuild.core.install import require_extra
from trtbuild.runtime.onnx import LIBRARIES, require_onnx

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module

ModelInput: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | Bundle | Module | ExportedProgram"
WeightsInput = str | os.PathLike[str] | Mapping[str, Any]
_Format = Literal["checkpoint", "graph JSON", "TensorFlow", "ONNX", "stored graph", "torch", "folder"]
# The IR version, then the tag of the producer, domain, version, description, graph, opsets or metadata.
# A GraphDef starts with another field, a SavedModel with version 1, and safetensors with a 64-bit length.
_ONNX = re.compile(rb"(?s)\x08[\x02-\x7f][\x12\x1a\x22\x28\x32\x3a\x42\x72].(?!\0{4}).{4}")


class Identified:
    """What a model is, from its first bytes or its manifest. Nothing is read until it is asked for."""

    def __init__(self, model: ModelInput) -> None:
        expected = "a path, a state dict, a torch module, a graph or a Bundle"
        self._model: Any = model if _is_torch(model) else _located(model, expected)

    @cached_property
    def is_rebuild(self) -> bool:
        if isinstance(self._model, Path):
            return is_bundle(self._model) and not is_model_folder(self._model)
        return isinstance(self._model, Bundle)

    @cached_property
    def manifest(self) -> Manifest | None:
        if isinstance(self._model, Bundle):
            return self._model.manifest
        return read_manifest(self._model) if self.is_rebuild else None

    @cached_property
    def _format(self) -> _Format:
        model = self._model
        if self.manifest:
            return "ONNX" if self.manifest.is_onnx else "stored graph"
        if isinstance(model, Mapping):
            return "graph JSON" if isinstance(model.get("nodes"), list) else "checkpoint"
        if not isinstance(model, Path):
            return "torch"
        if is_model_folder(model):
            return "folder"
        refuse_saved_program(model)
        if model.is_dir():  # any other folder is taken for a bundle
            raise InputError(f"{model.name} is {SAVED_MODEL}.")
        if _ONNX.match(head := file_head(model)):
            return "ONNX"
        if is_frozen_graph(head):
            return "TensorFlow"
        return "graph JSON" if _is_json(model, head) else "checkpoint"

    @property
    def needs_parser(self) -> bool:
        """TensorRT's own parser reads it, so what can be built depends on the flavour."""
        return self._format in ("ONNX", "torch", "folder")

    @property
    def brings_options(self) -> bool:
        """It has options of its own, so a default that is given differs from one that is left out."""
        return self.is_rebuild or self.needs_parser

    def count_nodes(self) -> int:
        """Those that a file lists, or 0 if only reading it would tell. External data is refused, unread."""
        if self._format == "graph JSON":
            from trtbuild.builder.frontends.graph_json.document import read_document

            return len(read_document(self._model).nodes)
        if self._format == "ONNX" and not self.is_rebuild:
            require_onnx()
            from trtbuild.runtime.onnx.files import load_model

            return len(list(load_model(read_bytes(self._model)).graph.all_nodes()))
        return 0

    def read(self, options: BuildOptions, weights: WeightsInput | None = None) -> Source:
        model, old, options = self._model, self.manifest, _with_names_read(options)
        by_library = self._format == "checkpoint" and _names_a_library_model(options.family)
        if not (self.needs_parser or by_library):
            _refuse_onnx_options(options, may_embed=self._format == "checkpoint" or self.is_rebuild)
        if self._format == "graph JSON":
            from trtbuild.builder.frontends.graph_json.source import from_document

            tensors = None if weights is None else _located(weights, "a path or a dict")
            return from_document(model, tensors, options)
        if weights is not None:
            raise InputError(
                "weights goes with graph JSON. A checkpoint, an ONNX model, a TensorFlow graph or a bundle holds "
                "its own: leave it out."
            )
        if old:
            options = inherit(old, options)
            model = model.source if isinstance(model, Bundle) else source_files(model)[source_name(old)]
        if self._format == "ONNX":
            require_onnx()
            from trtbuild.builder.frontends.onnx.read import from_onnx

            return from_onnx(model, options, old.options.size if old else None)
        if self.needs_parser or by_library:
            require_extra("models", "A PyTorch model that is not a YOLO checkpoint", *LIBRARIES, "onnxscript")
            from trtbuild.builder.frontends.pytorch.source import from_folder, from_python, from_state_dict

            readers = {"checkpoint": from_state_dict, "folder": from_folder, "torch": from_python}
            return readers[self._format](model, options)
        if self._format == "TensorFlow":
            from trtbuild.builder.frontends.tensorflow.source import from_frozen_graph

            return from_frozen_graph(model, options)
        if old:
            return from_stored_graph(old, model, options)
        from trtbuild.builder.frontends.checkpoints.source import from_weights

        return from_weights(model, options)


def identify(model: ModelInput) -> Identified:
    return Identified(model)


def read_model(model: ModelInput, options: BuildOptions, weights: WeightsInput | None = None) -> Source:
    return identify(model).read(options, weights)


def _is_torch(model: Any) -> bool:
    """Whoever has one has imported torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)


def _names_a_library_model(family: str | None) -> bool:
    return family is not None and not family.lower().startswith(("yolo", "rtdetr"))


def _refuse_onnx_options(options: BuildOptions, may_embed: bool) -> None:
    reason = "only for ONNX and PyTorch models. This model says for itself which head it has and how it takes images."
    options.refuse(Needs.PARSER, reason)
    if options.head in HEAD_FORMATS and not (may_embed and options.head == "embedding"):
        raise InputError(f"head={options.head}: {reason}")


def _is_json(path: Path, head: bytes) -> bool:
    text = decode_text(head, "replace").lstrip()
    starts_like_json = text.startswith(("{", "[")) and not is_safetensors(head)
    return starts_like_json or (path.suffix.lower() == ".json" and bool(head))


def _with_names_read(options: BuildOptions) -> BuildOptions:
    if not isinstance(options.names, NamesFile):
        return options
    if not os.path.exists(path := options.names[0]):  # noqa: PTH110 (it never raises)
        raise InputError(f"names: there is no file {path}. For a class with that name, give a list, or JSON.")
    return options.model_copy(update={"names": tuple(read_names(Path(path)))})


def _located(given: Any, expected: str) -> Any:
    if isinstance(given, str | os.PathLike):
        return Path(given)
    if not isinstance(given, Mapping | Bundle):
        raise InputError(f"Cannot build from a {type(given).__name__}: give {expected}.")
    return given
