"""From a kind of head and the shapes of a file's outputs, to where its boxes and scores are."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from trtbuild.builder.frontends.onnx.description import Description
from trtbuild.builder.frontends.onnx.nodes import maker
from trtbuild.builder.graph import Shape
from trtbuild.builder.passes.sizes import Size
from trtbuild.core.bundle.adapter import Adapter
from trtbuild.core.bundle.head import Head
from trtbuild.core.errors import InputError

Shapes = Mapping[str, Shape]
_YOLOX_STRIDES = ((8, 16, 32), (8, 16, 32, 64))
_EXPECTED = {
    "classifier": "one output of [batch, classes]",
    "yolo": "[batch, 4 + classes, anchors], or [batch, rows, 6] if it is end to end",
    "yolov5": "[batch, anchors, 5 + classes]",
    "yolox": "[batch, anchors, 5 + classes], with an anchor for each cell at strides 8, 16 and 32",
    "detr": "logits of [batch, queries, classes + 1] and boxes of [batch, queries, 4]",
    "rtdetr": "logits of [batch, queries, classes] and boxes of [batch, queries, 4]",
}


def misfit(description: Description, shapes: Shapes) -> InputError:
    found = ", ".join(f"{name[:80]} {list(shape)}" for name, shape in list(shapes.items())[:8])
    count = f", for {len(description.names)} class names" if description.names else ""
    return InputError(
        f"head={description.kind} gives {_EXPECTED[description.kind]}. This model gives {found}{count}."
    )


def find_adapter(
    graph: ir.Graph, description: Description, shapes: Shapes, size: Size
) -> tuple[Adapter, Head]:
    """`shapes` are the outputs' for an input of `size`."""
    tables = {name: shape for name, shape in shapes.items() if len(shape) == 3}
    if description.kind in ("detr", "rtdetr") and len(tables) > 1:
        return _queries(description, shapes, tables), Head(end_to_end=True)
    if len(tables) != 1 or description.kind == "detr":
        raise misfit(description, shapes)
    ((name, (_, *sides)),) = tables.items()
    prototypes, extra_shape = _extra(description, shapes)
    objectness, relative = description.kind in ("yolov5", "yolox"), description.kind == "rtdetr"
    others, classes = (
        4 + objectness + math.prod(extra_shape) * bool(description.extra),
        len(description.names or ()),
    )
    ranked = not objectness and sides[1] == others + 2 and _is_ranked(graph, name)
    if ranked and not classes:
        raise InputError(
            "This head gives labels, and not a score for each class. Give names, to say how many."
        )
    if ranked:
        transposed = False
    else:
        classes = classes or min(sides) - others
        transposed = sides[0] == others + classes and (sides[0] != sides[1] or description.kind == "yolo")
        if classes < 1 or others + classes not in sides:
            raise misfit(description, shapes)
        if description.kind == "yolo" and description.preparation and not transposed:
            raise misfit(description, shapes)  # Ultralytics puts a YOLO's anchors last
    strides: tuple[int, ...] = ()
    if description.kind == "yolox" and not any(node.op_type == "Exp" for node in graph):
        fitting = (
            x for x in _YOLOX_STRIDES if sum((size[0] // n) * (size[1] // n) for n in x) == sides[transposed]
        )
        if not (strides := next(fitting, ())):
            raise misfit(description, shapes)
    adapter = Adapter(
        output=name,
        classes=classes,
        prototypes=prototypes,
        transposed=transposed,
        corners=description.corners or (ranked and not relative and description.extra != "angles"),
        relative=relative,
        strides=strides,
        objectness=objectness,
        ranked=ranked,
    )
    return adapter, Head(extra=description.extra, extra_shape=extra_shape, end_to_end=ranked or relative)


def _queries(description: Description, shapes: Shapes, tables: Shapes) -> Adapter:
    """With four classes, only the names tell the boxes from the logits."""
    fours = [name for name, shape in tables.items() if shape[2] == 4]
    boxes = [name for name in fours if len(fours) == 1 or "box" in name.lower() or "det" in name.lower()]
    rest = [name for name in tables if name not in boxes]
    logits = [name for name in rest if len(rest) == 1 or name in ("logits", "pred_logits")]
    if len(boxes) != 1 or len(logits) != 1 or tables[boxes[0]][:2] != tables[logits[0]][:2]:
        raise misfit(description, shapes)
    has_no_object = description.kind == "detr"
    return Adapter(
        output=logits[0],
        box_output=boxes[0],
        classes=tables[logits[0]][2] - has_no_object,
        activation="softmax" if has_no_object else "sigmoid",
        relative=True,
    )


def _extra(description: Description, shapes: Shapes) -> tuple[str | None, Shape]:
    """The output that has the masks' prototypes, and the shape of a box's extra."""
    if description.extra != "mask_coefficients":
        return None, description.points if description.extra == "keypoints" else ()
    if len(maps := [name for name, shape in shapes.items() if len(shape) == 4]) != 1:
        raise misfit(description, shapes)
    return maps[0], shapes[maps[0]][1:2]


def _is_ranked(graph: ir.Graph, output: str) -> bool:
    """Two classes' scores are as wide as a score and a label, but are joined to the boxes as one part."""
    join = maker(next(y for y in graph.outputs if y.name == output))
    is_joined = join is not None and join.op_type == "Concat" and len(join.inputs) > 2
    return is_joined and any(node.op_type == "TopK" for node in graph)
