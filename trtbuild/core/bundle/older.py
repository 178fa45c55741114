"""The one reader of older manifests. It gives them today's fields, so no other code knows of old formats.

Format 1 came with 0.1.0, and 0.2.0 added fields to it. Format 2 has the same fields as 0.2.0's format 1.
"""

from contextlib import suppress
from typing import Any

# The fields that described these files, while `files` had only the plan and the source.
_FILE_FIELDS = {"head.engine": "head_plan", "selfcheck.safetensors": "self_check"}
_NMS_OUTPUTS = ("num_dets", "bboxes", "scores", "labels")


def upgraded(fields: Any) -> Any:
    """A manifest's JSON in today's form. `format` stays as it was stored."""
    with suppress(LookupError, TypeError, AttributeError):  # validation then says where it is damaged
        if fields["format"] < 3:
            head = fields["head"] if "head" in fields else _head(fields)
            return fields | {
                "files": fields["files"]
                | {name: fields[x] for name, x in _FILE_FIELDS.items() if fields.get(x)},
                "head": head and head | {"keeps_empty_masks": fields["task"] == "segment"},
                "head_format": _head_format(fields),
                "defaults": _onnx_defaults(fields) if fields.get("adapter") else {},
            }
    return fields


def _head(fields: dict[str, Any]) -> dict[str, Any] | None:
    """0.1.0 stored no head, and its plans decode their own. A box's extra follows its label."""
    others = [y for y in fields["outputs"] if y["name"] not in _NMS_OUTPUTS]
    if not fields["letterbox"] or len(others) == len(fields["outputs"]):
        return None
    extra = {"extra": others[0]["name"], "extra_shape": others[0]["shape"][2:]} if others else {}
    return {"end_to_end": fields["options"]["iou"] == 1, **extra}


def _onnx_defaults(fields: dict[str, Any]) -> dict[str, Any]:
    """What an ONNX detector took before each family had defaults of its own."""
    options, letterbox = fields["options"], fields["letterbox"]
    thresholds = ("conf", "max_det", "agnostic", *["iou"] * (not fields["head"]["end_to_end"]))
    defaults = {name: options[name] for name in thresholds} | {"fit": letterbox["fit"], "rect": False}
    if _head_format(fields) == "rtdetr" and letterbox["layout"] == "NCHW":
        defaults |= {"mean": letterbox.get("mean", 0), "std": letterbox.get("deviation", 1)}
    return defaults


def _head_format(fields: dict[str, Any]) -> str | None:
    """It was stored only if the user had given it. The layout tells apart those that a file can state."""
    if not fields["letterbox"] or "model.onnx" not in fields["files"]:
        return None
    if (given := fields["options"]["head"]) != "auto":
        return str(given)
    if not (adapter := fields["adapter"]):
        return "classifier"
    if adapter["relative"]:
        return "detr" if adapter["activation"] == "softmax" else "rtdetr"
    return "yolov5" if adapter["objectness"] else "yolo"
