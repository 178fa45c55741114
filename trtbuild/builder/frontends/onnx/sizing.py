"""The range of sizes that an image model is built for, where its own tool gives each image an input of its own."""

import math
from typing import Any

import onnx_ir as ir

from trtbuild.builder.frontends.onnx.description import Description
from trtbuild.builder.frontends.onnx.nodes import constants, names
from trtbuild.builder.passes.sizes import SIZE_OPTIONS, Size
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.errors import InputError
from trtbuild.core.images.placement import padding_step

_LEAST_SIDE = 32
_USUAL_ROWS = 300  # that an end-to-end head keeps
_ANCHORS_OF_A_PIXEL = 1 / 8**2 + 1 / 16**2 + 1 / 32**2


def sized(description: Description, options: BuildOptions, graph: ir.Graph | None = None) -> BuildOptions:
    """With the sizes, `fit` and `rect` decided. Without a `graph`, the model is yet to be exported."""
    known = description.preparation or description.format.preprocessing
    fit, edges = options.fit or known.get("fit"), known.get("edges")
    is_open = graph is None or _is_open(graph)
    is_given = any(getattr(options, name) for name in (*SIZE_OPTIONS, "shapes"))
    may_vary = is_open and options.nms != "none" and options.rect is not False and not options.shapes
    size = options.size or options.max_size or description.size or (edges and (edges[0], edges[0]))
    changes: dict[str, Any] = {"size": size} if is_open and not is_given else {}
    if fit == "proportional" and may_vary and size and (options.fit or not is_given):
        thinnest = 2 if description.canvas else _LEAST_SIDE  # a network needs some cells, unless it pads
        thinnest += -thinnest % edges[2] if edges and not description.canvas else 0  # whole patches
        changes = {
            "min_size": options.min_size or tuple(min(thinnest, side) for side in size),
            "size": size,
        }
        if edges and not is_given:  # tuned for a photo of 4:3
            changes |= {
                "size": (edges[0], min(edges[0] * 4 // 3, edges[1])),
                "max_size": (edges[1], edges[1]),
            }
            if canvas := description.canvas:
                changes |= {name: tuple(map(min, changes[name], canvas)) for name in ("size", "max_size")}
    elif fit == "pad" and may_vary and size and graph and (options.rect or description.rect):
        least = options.min_size or _least_size(graph, padding_step(description.stride), size)
        changes |= {"rect": True, "min_size": least}
    elif options.rect or options.fit == "proportional":
        raise InputError(
            f"{'rect' if options.rect else 'fit=proportional'}: this needs a model whose height and width are open, "
            "a size and a head plan. rect also needs fit=pad."
        )
    elif fit == "proportional":
        changes["fit"] = "stretch"
    return options.model_copy(update=changes)


def _is_open(graph: ir.Graph) -> bool:
    shape = graph.inputs[0].shape if graph.inputs else None
    return shape is not None and len(shape) == 4 and not all(isinstance(side, int) for side in shape[2:])


def _least_size(graph: ir.Graph, step: int, size: Size) -> Size:
    """A head that ranks its rows needs as many anchors as it keeps."""
    fixed = constants(graph)
    counts = [fixed.get(names(node.inputs)[-1]) for node in graph if node.op_type == "TopK"]
    rows = max((_USUAL_ROWS if k is None else int(k.numpy().max()) for k in counts), default=1)
    side = math.ceil(math.sqrt(max(rows, 1) / _ANCHORS_OF_A_PIXEL) / step) * step
    return (side, side) if side <= min(size) else size
