"""Give one layer of a state dict the classes and settings that a whole checkpoint would have."""

from dataclasses import dataclass
from itertools import count

from trtbuild.architectures.module import Module


@dataclass(frozen=True)
class Layer:
    kind: str
    sources: tuple[int, ...] = (-1,)
    shortcut: bool = False
    stride: int = 2
    """Of a `Conv`."""
    linear: bool = False
    """An `SPPF` whose first convolution has no activation."""


def annotate(module: Module, layer: Layer, yolo26: bool = False) -> None:
    module.kind = layer.kind
    module.attrs["f"] = layer.sources
    if layer.kind == "Conv":
        module["conv"].attrs["stride"] = layer.stride
    elif layer.kind == "SPPF":
        module.attrs["add"] = layer.shortcut
        module["cv1"]["act"].kind = "Identity" if layer.linear else ""
    elif layer.kind == "Detect":
        _head(module, len(layer.sources), "26" if yolo26 else "")
    elif layer.kind == "C2PSA":
        for unit in _numbered(module["m"], least=1):
            _unit(unit, layer.shortcut, attends=True)
    elif "m" in module:
        for unit in _numbered(module["m"]):
            _unit(unit, layer.shortcut)


def _numbered(units: Module, least: int = 0) -> list[Module]:
    """PyTorch renumbers what follows a removed unit, so a gap is a loss. Its keys get listed as missing."""
    gap = next(index for index in count() if str(index) not in units)
    if gap < max(len(units.children), least):
        units[gap].kind = "Bottleneck"
        units.sort()
    return list(units)


def _unit(unit: Module, shortcut: bool, *, attends: bool = False) -> None:
    """Which unit a block repeats depends on the model's scale, and shows in its keys."""
    unit.kind, unit.attrs["add"] = "Bottleneck", shortcut
    if attends or "attn" in unit or "ffn" in unit:
        unit.kind, unit["attn"].kind = "PSABlock", "Attention"
        _sequence(unit["ffn"], "Conv", "Conv")
        _depthwise(unit["attn"]["pe"])
        for linear in (unit["attn"]["qkv"], unit["attn"]["pe"], unit["attn"]["proj"], unit["ffn"][1]):
            linear["act"].kind = "Identity"
    elif "cv3" in unit or "m" in unit:
        unit.kind = "C3k"
        for inner in _numbered(unit["m"]):
            _unit(inner, shortcut)
    elif "0" in unit or "1" in unit:
        _sequence(unit, "Bottleneck", "PSABlock")
        _unit(unit[0], shortcut)
        _unit(unit[1], shortcut, attends=True)


def _head(head: Module, levels: int, generation: str) -> None:
    prefixes = [prefix for prefix in ("", "one2one_") if f"{prefix}cv2" in head] or [""]
    has_extras, own_keypoints = (f"{prefixes[0]}{name}" in head for name in ("cv4", "cv4_kpts"))
    for prefix in prefixes:
        for level in range(levels):
            for name in ("cv2", "cv3", "cv4") if has_extras else ("cv2", "cv3"):
                _branch(head[prefix + name][level], complete=name != "cv4" or not own_keypoints)
            if own_keypoints:
                head[f"{prefix}cv4_kpts"][level].kind = "Conv2d"
    if "proto" in head:
        head.kind = "Segment"
        if "feat_fuse" in head["proto"]:
            head["proto"].kind = "Proto26"
            _sequence(head["proto"]["feat_refine"], *["Conv"] * (levels - 1))
    elif own_keypoints:
        head.kind = "Pose26"
    elif has_extras:
        bias = head[f"{prefixes[0]}cv4"][0][2].tensors.get("bias")
        head.kind = f"OBB{generation}" if bias is not None and bias.size == 1 else "Pose"


def _branch(branch: Module, *, complete: bool) -> None:
    """Two convolutions, each separable from YOLO11's class branch on, and then the output's."""
    _sequence(branch, "Conv", "Conv", *["Conv2d"] * complete)
    for step in (branch[0], branch[1]):
        if "0" in step or "1" in step:
            _sequence(step, "Conv", "Conv")
            _depthwise(step[0])


def _sequence(module: Module, *kinds: str) -> None:
    module.kind = "Sequential"
    for step, kind in enumerate(kinds):
        module[step].kind = kind
    module.sort()


def _depthwise(block: Module) -> None:
    weight = block["conv"].tensors.get("weight")
    if weight is not None and weight.ndim == 4 and weight.size:
        block["conv"].attrs["groups"] = len(weight)
