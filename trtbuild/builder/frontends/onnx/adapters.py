"""Show a model's outputs to its head format, and refuse a model that does not fit."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from trtbuild.builder.frontends.onnx.description import Description
from trtbuild.builder.frontends.onnx.nodes import maker
from trtbuild.builder.graph import Shape
from trtbuild.builder.passes.sizes import Size
from trtbuild.core.bundle.head import Head
from trtbuild.core.errors import InputError
from trtbuild.core.heads.adapter import Adapter
from trtbuild.core.heads.format import DetectorFormat, RawOutputs

Shapes = Mapping[str, Shape]


def misfit(description: Description, shapes: Shapes) -> InputError:
    found = ", ".join(f"{name[:80]} {list(shape)}" for name, shape in list(shapes.items())[:8])
    count = f", for {len(description.names)} class names" if description.names else ""
    return InputError(
        f"head={description.kind} gives {description.format.layout}. This model gives {found}{count}."
    )


def find_adapter(
    head: DetectorFormat, graph: ir.Graph, description: Description, shapes: Shapes, size: Size
) -> tuple[Adapter, Head]:
    """`shapes` are the outputs' for an input of `size`."""
    prototypes, extra_shape = None, description.points if description.extra == "keypoints" else ()
    if description.extra == "mask_coefficients":
        if len(maps := [name for name, shape in shapes.items() if len(shape) == 4]) != 1:
            raise misfit(description, shapes)
        prototypes, extra_shape = maps[0], shapes[maps[0]][1:2]
    last = {str(y.name): maker(y) for y in graph.outputs}
    outputs = RawOutputs(
        shapes=shapes,
        size=size,
        ops={node.op_type for node in graph},
        parts={name: len(x.inputs) if x and x.op_type == "Concat" else 1 for name, x in last.items()},
        classes=len(description.names or ()),
        extra=description.extra,
        extra_columns=math.prod(extra_shape) if description.extra else 0,
        corners=description.corners,
        has_metadata=bool(description.preparation),
    )
    if not (adapter := head.recognise(outputs)):
        raise misfit(description, shapes)
    decoded = Head(
        extra=description.extra, extra_shape=extra_shape, end_to_end=head.end_to_end or adapter.ranked
    )
    return adapter.model_copy(update={"prototypes": prototypes}), decoded
