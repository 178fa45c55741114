"""Read the metadata that Ultralytics writes into its exports, and take their NMS off."""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtbuild.builder.frontends.onnx.description import Description
from trtbuild.builder.frontends.onnx.nodes import (
    attribute,
    constants,
    downstream,
    maker,
    names,
    sized_by_data,
)
from trtbuild.core.bundle.notation import parse_names, parse_size
from trtbuild.core.errors import InputError

_EXTRAS = {"detect": None, "segment": "mask_coefficients", "pose": "keypoints", "obb": "angles"}
_MAPS: dict[str, dict[str, Any]] = {
    "semantic": {"upsampling": "bilinear_twice"},
    "depth": {"fit": "stretch", "antialias": False, "upsampling": "corners_twice"},
}
_LONGEST_ENTRY = 1 << 20
_CONF = 0.25


def describe(model: ir.Model) -> Description | None:
    """`None` if the file is not one of its exports. YOLOv5's own exporter writes only the stride and the names."""
    metadata = model.metadata_props
    if not {"stride", "names"} <= metadata.keys():
        return None
    task, fit = metadata.get("task", "detect"), "pad"
    made_as = metadata.get("head") or metadata.get("description", "").partition(" trained on ")[0]
    if task == "classify":
        kind, fit = "classifier", "crop"
    elif "rtdetr" in made_as.lower().replace("-", ""):  # its task may be written as None
        kind, fit = "rtdetr", "stretch"
    elif task in _MAPS:
        kind = task
    elif task not in _EXTRAS:
        raise InputError(f"Its task is {task[:40]!r}, which trtbuild has no results for.")
    else:
        kind = "yolo" if "task" in metadata else "yolov5"
    size = _entry(model, "imgsz")
    return Description.model_validate(
        {
            "kind": kind,
            "preparation": {"fit": fit, "antialias": kind != "rtdetr"} | _MAPS.get(kind, {}),
            "names": None if kind == "depth" else parse_names(_entry(model, "names")),
            "size": size and parse_size(size),
            "stride": 1 if kind == "classifier" else _entry(model, "stride"),
            "extra": _EXTRAS.get(task),
            "points": _entry(model, "kpt_shape") or (),
            "rect": kind in ("yolo", "semantic"),
            "thresholds": {"conf": _CONF} if kind == "rtdetr" else {},
        }
    )


def _entry(model: ir.Model, key: str) -> Any:
    """They are written as Python literals."""
    try:
        return ast.literal_eval(model.metadata_props.get(key, "None")[:_LONGEST_ENTRY])
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise InputError(f"The {key} in its metadata cannot be read.") from None


def cut_nms(model: ir.Model, description: Description) -> Description | None:
    """In place, so that the first output is what NMS read. `None` if the export has no NMS."""
    graph = model.graph
    transposes = [
        node
        for node in graph
        if node.op_type == "Transpose" and tuple(attribute(node, "perm", ())) == (0, 2, 1)
    ]
    rows = next((x for node in reversed(transposes) if (x := node.inputs[0]) and _joins_scores(x)), None)
    if not rows or not sized_by_data(graph):
        return None
    after = downstream(graph, names([rows]))
    thresholds = dict(
        _thresholds(graph, [node for node in graph if not after.isdisjoint(names(node.inputs))])
    )
    old, first = graph.outputs[0], maker(rows, through=("Concat", "Mul"))
    graph.outputs[0] = new = ir.Value(name=old.name, type=old.type)
    old.name = f"{old.name} after NMS"
    graph.append(ir.node("Cast", [rows], {"to": new.dtype}, outputs=[new], name=""))
    RemoveUnusedNodesPass()(model)
    corners = bool(first and first.op_type == "Sub")  # the anchor, less the distance to the top left
    return description.model_copy(update={"thresholds": thresholds, "corners": corners})


def _joins_scores(x: ir.Value | None) -> bool:
    if not (join := maker(x)) or join.op_type != "Concat":
        return False
    parts = [maker(each) for each in join.inputs]
    return any(part and part.op_type == "Sigmoid" for part in parts[1:]) or _joins_scores(join.inputs[0])


def _thresholds(graph: ir.Graph, nodes: Sequence[ir.Node]) -> Iterator[tuple[str, Any]]:
    """The metadata does not have them, so they are read from the constants of the NMS."""
    fixed = constants(graph)

    def number(x: ir.Value | None) -> Any:
        source = maker(x, through=("Reshape", "Unsqueeze"))
        tensor = fixed.get(str((source.outputs[0] if source else x or ir.Value()).name))
        return round(tensor.numpy().item(), 6) if tensor is not None and tensor.size == 1 else None

    comparisons = [node for node in nodes if node.op_type == "Greater" and number(node.inputs[1]) is not None]
    if comparisons:
        yield "conf", number(comparisons[0].inputs[1])
    # Rotated boxes are suppressed by plain ops.
    judges = [(node, 3) for node in nodes if node.op_type == "NonMaxSuppression" and node.inputs[3:]]
    judges = judges or [(node, 1) for node in comparisons[1:2]]
    for node, place in judges[:1]:
        if (iou := number(node.inputs[place])) is not None:
            yield "iou", iou
        labels = downstream(graph, names(each.outputs[0] for each in nodes if each.op_type == "ArgMax"))
        yield "agnostic", labels.isdisjoint(names(node.inputs[:1]))
    # What is kept is padded to `max_det` rows. The graph also subtracts from other counts, such as the batch's.
    padded = {
        maker(x, through=("Reshape",)) for node in nodes if node.op_type == "Pad" for x in node.inputs[:1]
    }
    for node in (node for node in nodes if node.op_type == "Sub" and len(node.inputs) == 2):
        rows = maker(node.inputs[1], through=("Gather", "Reshape", "Squeeze", "Unsqueeze"))
        is_of_kept = rows and rows.op_type == "Shape" and not padded.isdisjoint(map(maker, rows.inputs))
        if is_of_kept and isinstance(count := number(node.inputs[0]), int):
            yield "max_det", count
