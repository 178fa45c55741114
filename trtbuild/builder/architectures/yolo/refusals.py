"""For a model with unknown blocks: its family's name, and the way to build it all the same."""

from pathlib import PurePath
from shlex import quote

from trtbuild.builder.architectures.module import Module

_FAMILIES = {
    "Depth": "YOLO26 depth",
    "SemanticSegment": "YOLO26 semantic segmentation",
    "RTDETRDecoder": "RT-DETR",
    "WorldDetect": "YOLO-World",
    "SAVPE": "YOLOE",
    "A2C2f": "YOLO12",
    "v10Detect": "YOLOv10",
    "RepNCSPELAN4": "YOLOv9",
    **dict.fromkeys(("IDetect", "IAuxDetect", "SPPCSPC", "MP"), "YOLOv7"),
    "C3k2": "YOLO11",
    "C2f": "YOLOv8",
    "C3": "YOLOv5",
    "BottleneckCSP": "YOLOv5",
}
"""By a class that marks it. The first that a model has counts."""


def family_name(root: Module) -> str:
    modules = list(root.walk())
    kinds = {module.kind for module in modules}
    name = next((name for kind, name in _FAMILIES.items() if kind in kinds), "YOLO")
    return "YOLO26" if name == "YOLO11" and any(m.attrs.get("reg_max") == 1 for m in modules) else name


def way_round(root: Module, file: str = "model.pt") -> str:
    """The repositories from before the `ultralytics` package keep their classes in `models`."""
    weights, exported = quote(file), quote(f"{PurePath(file).stem}.onnx")
    command = f"yolo export model={weights} format=onnx"
    if root.package == "models":
        flags = "--grid" if family_name(root) == "YOLOv7" else "--include onnx"
        command = f"python export.py --weights {weights} {flags}"
    return (
        "Export it to ONNX with the code that trained it, and build that: "
        f"`{command}`, then `trtbuild build {exported}`."
    )
