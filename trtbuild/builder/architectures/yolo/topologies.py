"""What a bare state dict lacks: each layer's class, inputs, stride and shortcuts."""

import re
from collections.abc import Collection

from trtbuild.builder.architectures.module import WRAPPER_PREFIXES, Module
from trtbuild.builder.architectures.yolo.annotations import Layer, annotate
from trtbuild.core.errors import InputError

LINEAR_SPPF = "-linear-sppf"
"""A family's suffix: some 8.4 releases of Ultralytics gave every family YOLO26's SPPF, with the same keys."""
_SPPF, _SPPF26, _PSA = Layer("SPPF"), Layer("SPPF", shortcut=True, linear=True), Layer("C2PSA", shortcut=True)


def _backbone(block: str, stages: int = 4) -> list[Layer]:
    return [Layer("Conv"), *[Layer("Conv"), Layer(block, shortcut=True)] * stages]


def _neck(block: str, *, up: tuple[int, ...], down: tuple[int, ...]) -> list[Layer]:
    """Climb to finer maps and come back, joining the layer named at each step."""
    narrow = [Layer("Conv", stride=1)] if block == "C3" else []
    steps = [([*narrow, Layer("Upsample")], at) for at in up] + [([Layer("Conv")], at) for at in down]
    after = Layer(block, shortcut=block == "C3k2")
    return [layer for resize, at in steps for layer in (*resize, Layer("Concat", (-1, at)), after)]


def _detector(body: list[Layer], block: str, *, up: tuple[int, ...], down: tuple[int, ...]) -> list[Layer]:
    """The head reads the neck's last blocks, which lie three layers apart."""
    layers = body + _neck(block, up=up, down=down)
    return [*layers, Layer("Detect", tuple(range(len(layers) - 1 - 3 * len(down), len(layers), 3)))]


def _with(layers: list[Layer], changes: dict[int, Layer]) -> list[Layer]:
    return [changes.get(index, layer) for index, layer in enumerate(layers)]


_ELAN, _DOWN, _SC_DOWN = Layer("RepNCSPELAN4"), Layer("ADown"), Layer("SCDown")
_GELAN = [Layer("Conv"), Layer("Conv"), _ELAN, *[_DOWN, _ELAN] * 3]
_YOLO12 = _with(_backbone("C3k2"), {6: Layer("A2C2f", area=4), 8: Layer("A2C2f")})


def _yolov9(body: list[Layer], *, up: tuple[int, ...], down: tuple[int, ...]) -> list[Layer]:
    layers = _detector([*body, Layer("SPPELAN")], _ELAN.kind, up=up, down=down)
    return _with(layers, {len(layers) - 7: _DOWN, len(layers) - 4: _DOWN})


def _two_backbones() -> list[Layer]:
    """YOLOv9e's second backbone reads the image again, and adds maps of the first at each size."""
    layers = [Layer("Identity"), *_GELAN, *(Layer("CBLinear", (at,)) for at in (1, 3, 5, 7, 9))]
    for stage, down in enumerate([Layer("Conv", (0,)), Layer("Conv"), _DOWN, _DOWN, _DOWN]):
        layers += [down, Layer("CBFuse", (*range(10 + stage, 15), -1)), *[_ELAN] * (stage > 0)]
    return layers


FAMILIES = {
    "yolov8": _detector([*_backbone("C2f"), _SPPF], "C2f", up=(6, 4), down=(12, 9)),
    "yolov8-p2": _detector([*_backbone("C2f"), _SPPF], "C2f", up=(6, 4, 2), down=(15, 12, 9)),
    "yolov8-p6": _detector([*_backbone("C2f", 5), _SPPF], "C2", up=(8, 6, 4), down=(17, 14, 11)),
    "yolov8-cls": [*_backbone("C2f"), Layer("Classify")],
    "yolov5u": _detector([*_backbone("C3"), _SPPF], "C3", up=(6, 4), down=(14, 10)),
    "yolov5u-p6": _detector([*_backbone("C3", 5), _SPPF], "C3", up=(8, 6, 4), down=(20, 16, 12)),
    "yolo11": _detector([*_backbone("C3k2"), _SPPF, _PSA], "C3k2", up=(6, 4), down=(13, 10)),
    "yolo11-cls": [*_backbone("C3k2"), _PSA, Layer("Classify")],
    "yolo26": _detector([*_backbone("C3k2"), _SPPF26, _PSA], "C3k2", up=(6, 4), down=(13, 10)),
    "yolo26-p2": _detector([*_backbone("C3k2"), _SPPF26, _PSA], "C3k2", up=(6, 4, 2), down=(16, 13, 10)),
    "yolo26-p6": _detector(
        [*_backbone("C3k2", 5), Layer("SPPF", linear=True), _PSA], "C3k2", up=(8, 6, 4), down=(18, 15, 12)
    ),
    "yolo26-cls": [*_backbone("C3k2"), _PSA, Layer("Classify")],
    "yolov9": _yolov9(_GELAN, up=(6, 4), down=(12, 9)),
    "yolov9e": _yolov9(_two_backbones(), up=(25, 22), down=(32, 29)),
    "yolov10": _with(
        _detector([*_backbone("C2f"), _SPPF, Layer("PSA")], "C2f", up=(6, 4), down=(13, 10)),
        dict.fromkeys((5, 7, 20), _SC_DOWN),
    ),
    "yolo12": _with(_detector(_YOLO12, "A2C2f", up=(6, 4), down=(11, 8)), {20: Layer("C3k2", shortcut=True)}),
    "yolo12-cls": [*_YOLO12, Layer("Classify")],
}
_UNSUPPORTED = {
    "RT-DETR": r"enc_score_head\.",
    "YOLO-World": r"attn\.gl\.",
    "YOLOE": r"(reprta|savpe|lrpc)\.",
    "the YOLO12 of its authors' fork": r"m\.0\.0\.attn\.qk\.",
    "YOLOv5 or YOLOv7 with anchors": r"anchors$",
}
"""Relatives whose layers line up with a family's, each with a key that only it has directly under a layer."""
_MARKS = {"yolo12": r"m\.0\.0\.mlp\.", "yolov10": r"attn\.qkv\.", "yolov9": r"cv2\.0\.m\.0\.cv1\.conv"}
"""The same, for families that have weights in the same layers as another."""
_WEIGHTLESS = ("Upsample", "Concat", "CBFuse", "Identity")


def has_linear_twin(family: str) -> bool:
    return _SPPF in FAMILIES.get(family, ())


def check_family(family: str | None) -> None:
    if family is None or family in FAMILIES or has_linear_twin(family.removesuffix(LINEAR_SPPF)):
        return
    raise InputError(f"Unknown family {family!r}. The families are {', '.join(FAMILIES)}.")


def restore(bare: Module, family: str | None) -> tuple[Module, str]:
    """Rebuild the module tree that a state dict came from. Returns it and its family."""
    tensors = bare.state_dict()
    root = Module.from_state_dict({_canonical(key): array for key, array in tensors.items()})
    if len(root.state_dict()) < len(tensors):
        raise InputError("The state dict has the same keys under several prefixes. Save one model only.")
    layers = root["model"]
    _refuse_relatives(layers.state_dict())
    family = family or _infer_family(layers, example=next(iter(tensors)))
    if classifies := any("linear" in layer for layer in layers):
        family = f"{family}-cls" if f"{family}-cls" in FAMILIES else family
    for index, layer in enumerate(FAMILIES[family.removesuffix(LINEAR_SPPF)]):
        linear = layer == _SPPF and family.endswith(LINEAR_SPPF)
        annotate(layers[index], Layer("SPPF", linear=True) if linear else layer, family.startswith("yolo26"))
    if classifies:  # Ultralytics leaves a classifier's BatchNorm as PyTorch makes it
        for module in layers.walk():
            module.attrs["eps"] = 1e-5
    layers.sort()
    return root, family


def _canonical(key: str) -> str:
    while key.startswith(WRAPPER_PREFIXES):
        key = key.partition(".")[2]
    return f"model.{key}"


def _refuse_relatives(keys: Collection[str]) -> None:
    for name, pattern in _UNSUPPORTED.items():
        if key := _key_like(pattern, keys):
            raise InputError(
                f"The state dict is from {name} (it has {key[:80]!r}), which needs more than its weights. "
                "Build from the full checkpoint, or export the model to ONNX."
            )


def _key_like(pattern: str, keys: Collection[str]) -> str | None:
    return next(filter(re.compile(rf"model\.\d+\.{pattern}").match, keys), None)


def _infer_family(layers: Module, example: str) -> str:
    # YOLO11 and YOLO26 have weights in the same layers, but only YOLO26 has attention in its neck.
    keys = layers.state_dict()
    attends_in_neck = any(".m.0.1.attn." in key or ".m.0.0.cv1." in key for key in keys)
    marked = tuple(name for name, pattern in _MARKS.items() if _key_like(pattern, keys))
    candidates = [
        x for x in FAMILIES if (x.startswith(marked) if marked else not x.startswith(tuple(_MARKS)))
    ]

    def differences(family: str) -> tuple[int, bool]:
        weighted = {str(i) for i, layer in enumerate(FAMILIES[family]) if layer.kind not in _WEIGHTLESS}
        return len(weighted ^ set(layers.children)), family.startswith("yolo26") != attends_in_neck

    closest = min(candidates, key=differences)
    # Allow a lost layer or two: the list of missing keys then says more than a refusal here could.
    if differences(closest)[0] > 2:
        raise InputError(
            f"The state dict's keys (such as {example[:80]!r}) match none of {', '.join(FAMILIES)}. "
            "Use the full checkpoint, which carries its own topology, or set family."
        )
    return closest
