"""The server's limits on what a build may be, checked in the child before TensorRT starts."""

import math
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from trtbuild.files import MIB, open_archive, read_bytes
from trtbuild.frontends.graph_json import is_graph_json, read_document
from trtbuild.frontends.onnx import is_onnx_file, require_extra
from trtbuild.frontends.resolve import Source
from trtbuild.graph import Shape
from trtbuild_api.settings import Limits

if TYPE_CHECKING:
    from trtbuild.frontends.onnx.source import OnnxSource


def check_uploads(limits: Limits, model: Path, uploads: list[Path]) -> None:
    for upload in filter(zipfile.is_zipfile, uploads):
        with open_archive(upload) as archive:
            expanded = sum(entry.file_size for entry in archive.infolist())
        limits.check("max_expanded_mb", math.ceil(expanded / MIB), f"{upload.name} expands to {{}} MiB")
    if is_graph_json(model):
        limits.check("max_graph_nodes", len(read_document(model).nodes), "The graph has {} nodes")
    elif is_onnx_file(model):
        require_extra()
        from trtbuild.frontends.onnx.files import load_model
        from trtbuild.frontends.onnx.nodes import all_nodes

        nodes = all_nodes(load_model(read_bytes(model)).graph)  # this refuses external data, unread
        limits.check("max_graph_nodes", len(nodes), "The graph has {} nodes")


def check_source(limits: Limits, source: "Source | OnnxSource") -> None:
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
