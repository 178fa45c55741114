"""Check a stranger's files and options against a server's limits, before TensorRT starts."""

import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from trtbuild.builder.frontends.read import identify
from trtbuild.builder.stages import Prepared, prepare
from trtbuild.core.files import MIB, open_archive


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
) -> Prepared:
    """Raises what `build` would raise for this input. The files are measured before they are read."""
    for upload in filter(zipfile.is_zipfile, filter(None, [*(calibration or ()), model, weights])):
        with open_archive(upload) as archive:
            expanded = sum(entry.file_size for entry in archive.infolist())
        limits.check("max_expanded_mb", math.ceil(expanded / MIB), f"{upload.name} expands to {{}} MiB")
    limits.check("max_graph_nodes", identify(model).count_nodes(), "The graph has {} nodes")
    prepared = prepare(model, weights, calibration, options, limits.max_pixels)
    source, built = prepared.source, prepared.source.options
    source.check(prepared.toolchain)
    limits.check("max_graph_nodes", source.node_count, "The graph has {} nodes")
    if built.max_size:
        pixels = built.max_batch * math.prod(built.max_size)
        limits.check("max_batch_pixels", pixels, "max_batch times max_size is {} pixels")
    images = built.max_batch if built.max_size else 1  # a batch of images is bounded above
    for shape, dtype in source.largest_tensors():
        size = math.ceil(math.prod(shape) * np.dtype(dtype).itemsize / images / MIB)
        limits.check("max_tensor_mb", size, f"A tensor of shape {list(shape)} takes {{}} MiB")
    return prepared
