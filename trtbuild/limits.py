"""Check a stranger's files and options against a server's limits, before TensorRT starts."""

import math
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from trtbuild.builder import prepare
from trtbuild.files import MIB, open_archive, read_bytes
from trtbuild.frontends.graph_json import is_graph_json, read_document
from trtbuild.frontends.onnx import is_onnx_file, require_extra
from trtbuild.frontends.resolve import Source
from trtbuild.graph import Shape

if TYPE_CHECKING:
    from trtbuild.frontends.onnx.source import OnnxSource


class Limits(Protocol):
    max_pixels: int

    def check(self, name: str, amount: float, what: str) -> None:
        """Raise if `amount` is over the limit called `name`. `what` has a `{}` for the amount."""


def check_build(
    limits: Limits,
    model: Path,
    weights: Path | None,
    calibration: list[Path] | None,
    options: Mapping[str, Any],
) -> None:
    """Raises what `build` would raise for this input. The files are measured before they are read."""
    _check_files(limits, model, [*(calibration or ()), model, *([weights] if weights else ())])
    _check_source(limits, prepare(model, weights, calibration, options, limits.max_pixels).source)


def _check_files(limits: Limits, model: Path, uploads: list[Path]) -> None:
    for upload in filter(zipfile.is_zipfile, uploads):
        with open_archive(upload) as archive:
            expanded = sum(entry.file_size for entry in archive.infolist())
        limits.check("max_expanded_mb", math.ceil(expanded / MIB), f"{upload.name} expands to {{}} MiB")
    if is_graph_json(model):
        limits.check("max_graph_nodes", len(read_document(model).nodes), "The graph has {} nodes")
    elif is_onnx_file(model):
        require_extra()
        from trtbuild.reference.onnx.files import load_model
        from trtbuild.reference.onnx.nodes import all_nodes

        nodes = all_nodes(load_model(read_bytes(model)).graph)  # this refuses external data, unread
        limits.check("max_graph_nodes", len(nodes), "The graph has {} nodes")


def _check_source(limits: Limits, source: "Source | OnnxSource") -> None:
    options, nodes = source.options, source.graph.nodes if isinstance(source, Source) else source.nodes
    limits.check("max_graph_nodes", len(nodes), "The graph has {} nodes")
    if options.max_size:
        limits.check(
            "max_batch_pixels",
            options.max_batch * math.prod(options.max_size),
            "max_batch times max_size is {} pixels",
        )
    images = options.max_batch if options.max_size else 1  # a batch of pictures is bounded above
    for shape, dtype in _largest_tensors(source):
        size = math.ceil(math.prod(shape) * np.dtype(dtype).itemsize / images / MIB)
        limits.check("max_tensor_mb", size, f"A tensor of shape {list(shape)} takes {{}} MiB")


def _largest_tensors(source: "Source | OnnxSource") -> Iterable[tuple[Shape, DTypeLike]]:
    if not isinstance(source, Source):
        return source.largest_tensors()
    values = [*source.graph.inputs.values(), *(y for node in source.graph.nodes for y in node.outputs)]
    return [(x.profile.max, x.dtype) for x in values]
