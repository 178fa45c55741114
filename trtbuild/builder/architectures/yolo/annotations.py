"""Give one layer of a state dict the classes and settings that a whole checkpoint would have."""

from dataclasses import dataclass
from itertools import count

from trtbuild.builder.architectures.module import Module


@dataclass(frozen=True)
class Layer:
    kind: str
    sources: tuple[int, ...] = (-1,)
    shortcut: bool = False
    stride: int = 2
    """Of a `Conv`."""
    linear: bool = False
    """An `SPPF` whose first convolution has no activation."""
    area: int = 1
    """Of an `A2C2f`."""


def annotate(module: Module, layer: Layer, yolo26: bool = False) -> None:
    module.kind = layer.kind
    module.attrs["f"] = layer.sources
    match layer.kind:
        case "Conv":
            module["conv"].attrs["stride"] = layer.stride
        case "SPPF":
            module.attrs["add"] = layer.shortcut
            module["cv1"]["act"].kind = "Identity" if layer.linear else ""
        case "SPPELAN":
            for name in ("cv2", "cv3", "cv4"):
                module[name].kind = "MaxPool2d"
        case "ADown":  # YOLOv9's larger scales have a second convolution
            module.kind = "ADown" if "cv2" in module else "AConv"
            module["cv1"]["conv"].attrs["stride"] = 2
        case "SCDown":
            module["cv2"]["conv"].attrs["stride"] = 2
            _depthwise(module["cv2"])
            _linear(module["cv2"])
        case "CBLinear":  # its maps double in width, from the first stage's 64 channels
            total = module["conv"].tensors["bias"].size if "bias" in module["conv"].tensors else 64
            module.attrs["c2s"] = [64 << stage for stage in range((total // 64).bit_length())]
        case "CBFuse":  # the first of the five stages reads five others, and each later one reads one fewer
            module.attrs["idx"] = [6 - len(layer.sources)] * (len(layer.sources) - 1)
        case "PSA":
            _attention(module, "Attention", "ffn")
        case "C2PSA":
            for unit in _numbered(module["m"], least=1):
                _unit(unit, layer.shortcut, attends=True)
        case "A2C2f":
            _a2c2f(module, layer.area)
        case "RepNCSPELAN4":
            _elan(module)
        case "Detect":
            _head(module, len(layer.sources), "26" if yolo26 else "")
        case _ if "m" in module:
            module.kind = "C2f_v2" if "cv0" in module else layer.kind
            for unit in _numbered(module["m"]):
                _unit(unit, layer.shortcut)


def _elan(module: Module) -> None:
    for stage in (module["cv2"], module["cv3"]):
        stage.kind = "Conv"
        if "0" in stage or "1" in stage:
            _sequence(stage, "RepCSP", "Conv")
            for unit in _numbered(stage[0]["m"], least=1):
                unit.kind, unit.attrs["add"], unit["cv1"].kind = "Bottleneck", True, "RepConv"
                _linear(unit["cv1"]["conv1"], unit["cv1"]["conv2"])


def _a2c2f(module: Module, area: int) -> None:
    for unit in _numbered(module["m"], least=1):
        if "0" not in unit and "1" not in unit:
            _unit(unit, shortcut=True)
            continue
        _sequence(unit, "ABlock", "ABlock")
        for block in unit:
            _attention(block, "AAttn", "mlp")
            block["attn"].attrs["area"] = area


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
        unit.kind = "PSABlock"
        _attention(unit, "Attention", "ffn")
    elif "cv1" in unit and "4" in unit["cv1"]:
        _cib(unit)
    elif "cv3" in unit or "m" in unit:
        unit.kind = "C3k"
        for inner in _numbered(unit["m"]):
            _unit(inner, shortcut)
    elif "0" in unit or "1" in unit:
        _sequence(unit, "Bottleneck", "PSABlock")
        _unit(unit[0], shortcut)
        _unit(unit[1], shortcut, attends=True)


def _attention(unit: Module, kind: str, feed_forward: str) -> None:
    unit["attn"].kind = kind
    _sequence(unit[feed_forward], "Conv", "Conv")
    _depthwise(unit["attn"]["pe"])
    _linear(unit["attn"]["qkv"], unit["attn"]["pe"], unit["attn"]["proj"], unit[feed_forward][1])


def _cib(unit: Module) -> None:
    """It has a shortcut in the neck too. Once fused, its `RepVGGDW` has the keys and the meaning of a `Conv`."""
    unit.kind, unit.attrs["add"], steps = "CIB", True, unit["cv1"]
    _sequence(steps, *["Conv"] * 5)
    middle = [steps[2]]
    if "conv1" in steps[2] or "conv" in steps[2]["conv"]:
        steps[2].kind, middle = "RepVGGDW", [steps[2]["conv"], steps[2]["conv1"]]
        _linear(*middle)
    for step in (steps[0], *middle, steps[4]):
        _depthwise(step)


def _linear(*blocks: Module) -> None:
    for block in blocks:
        block["act"].kind = "Identity"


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
