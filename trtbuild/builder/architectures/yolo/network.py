"""Wire a checkpoint's layers together."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtbuild.builder.architectures.module import Module, Step
from trtbuild.builder.architectures.yolo.assembly import Assembly
from trtbuild.builder.architectures.yolo.blocks import BLOCKS
from trtbuild.builder.architectures.yolo.heads import HEADS, choose_branches, embedding, own_defaults
from trtbuild.builder.architectures.yolo.joins import JOINS, Maps
from trtbuild.builder.architectures.yolo.layers import apply
from trtbuild.builder.architectures.yolo.prompts import hold_prompts
from trtbuild.builder.architectures.yolo.refusals import family_name, way_round
from trtbuild.builder.architectures.yolo.strides import largest_stride
from trtbuild.builder.architectures.yolo.topologies import check_family, restore
from trtbuild.builder.architectures.yolo.transform import Transform, follow
from trtbuild.builder.graph import Graph, GraphError, Value
from trtbuild.core.errors import InputError

# Shapes are only inferred here. The graph is resized afterwards, once its stride is known.
_NOMINAL_SIDE = 1024
_LUMA = (0.299, 0.587, 0.114)  # BT.601, as OpenCV and Pillow make grey


@dataclass(frozen=True)
class Yolo:
    graph: Graph
    task: str
    stride: int
    """The largest stride: input heights and widths must be multiples of it."""
    family: str | None
    """The family assumed for a bare state dict."""
    transform: Transform
    """A classifier's own, or what its head states. Its normalisation is in the graph."""
    is_grey: bool
    """It was trained on one channel, which the graph makes from three."""
    defaults: dict[str, Any]
    """The options that its own tool predicts with."""


def assemble(
    root: Module,
    *,
    family: str | None,
    half: bool,
    head: str = "auto",
    transforms: Sequence[Step] = (),
    file: str = "model.pt",
) -> Yolo:
    check_family(family)
    if not root.is_complete:
        root, family = restore(root, family)
    elif family:
        raise InputError(
            "family is for bare state dicts. This checkpoint carries its own topology: leave it out."
        )
    layers = list(root.children.get("model", root))
    if not layers or not all("f" in layer.attrs for layer in layers if layer.kind):
        raise InputError(
            f"The checkpoint holds a {root.kind}, which is not an Ultralytics YOLO model. "
            "Export it with `torch.onnx.export`, and build the ONNX file."
        )
    classifies, is_grey = layers[-1].kind == "Classify", (channels := _channels(layers)) == 1
    if channels == 2 or channels > 4:
        raise InputError(
            f"The model was trained on {channels} channels, and images have 1, 3 or 4. "
            "Export it to ONNX, build that, and give infer your own tensors."
        )
    g, transform = Assembly(half=half, blocks=BLOCKS), follow(transforms if classifies else ())
    if own := HEADS.get(layers[-1].kind):
        transform.scaling |= own.scaling
    if classifies:
        transform.scaling.setdefault("fit", "crop")
    name = family_name(root)
    try:
        g.problems += choose_branches(layers[-1], head)
        hold_prompts(g, root)
        _wire(g, layers, _image(g, transform, channels), embeds=head == "embedding")
        g.note_unused(root)
    except (GraphError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
        if isinstance(error, InputError) and not isinstance(error, GraphError):
            raise
        for layer in layers:  # wiring stopped early, so name the unknown layers that it did not reach
            if layer.kind not in (*BLOCKS, *HEADS, *JOINS, ""):
                g.note_unknown(layer)
        if not (g.problems or g.unknown):  # otherwise it follows from a stand-in
            plain = isinstance(error, GraphError)
            g.problems.append(str(error) if plain else f"{g.scope} has an unusable setting ({error})")
    if g.unknown:
        g.raise_problems(f"This {name} model cannot be built from its checkpoint", way_round(root, file))
    g.raise_problems()
    # A classifier joins no maps of different strides, so it takes any size, unless it cuts them into areas.
    any_size = classifies and not any(layer.kind == "A2C2f" for layer in layers)
    stride = 1 if any_size else largest_stride(g)
    task = "embedding" if head == "embedding" else HEADS[layers[-1].kind].task
    return Yolo(g, task, stride, family, transform, is_grey, own_defaults(layers[-1]))


def _channels(layers: list[Module]) -> int:
    """Of the image, by the first filter."""
    first = next((layer for layer in layers if layer.kind != "Identity"), layers[0])
    for module in first.walk():
        if (weight := module.tensors.get("weight")) is not None and weight.ndim == 4:
            grouped = module.attrs.get("groups", 1) != 1
            return 3 if grouped else int(weight.shape[1]) // (4 if first.kind == "Focus" else 1)
    return 3


def _image(g: Assembly, transform: Transform, channels: int) -> Value:
    image = g.input("images", "float32", (1, max(channels, 3), _NOMINAL_SIDE, _NOMINAL_SIDE))
    if transform.normalisation:
        mean, deviation = transform.normalisation
        if mean.any() or (deviation != 1).any():
            image = g.mul(g.sub(image, g.constant(mean)), g.constant(1 / deviation))
    if channels == 1:
        g.scope = "grey"
        return g.op("conv", image, g.constant(np.reshape(_LUMA, (1, 3, 1, 1)), "float32"))
    return image


def _wire(g: Assembly, layers: list[Module], image: Value, *, embeds: bool) -> None:
    outputs: list[Maps] = []
    for layer in layers:
        g.scope = layer.path
        sources = layer.attrs.get("f", -1)
        sources = sources if isinstance(sources, list | tuple) else [sources]
        inputs: list[Any] = [outputs[i] for i in sources] if outputs else [image]
        if layer.kind in HEADS and layer is layers[-1] and embeds:
            g.outputs = embedding(g, outputs[-1], layer)
        elif layer.kind in HEADS and layer is layers[-1]:
            strides = layer.attrs.get("stride")
            if not strides or min(strides) <= 0:
                strides = [_NOMINAL_SIDE / x.shape[2] for x in inputs]
            wire = functools.partial(HEADS[layer.kind].wire, g, inputs, strides, layer)
            g.outputs = g.checked(layer, wire) or {}
        elif layer.kind in JOINS:
            made = g.checked(layer, functools.partial(JOINS[layer.kind], g, inputs, layer))
            outputs.append(made or g.guessed(inputs[0]))
        else:
            outputs.append(apply(g, inputs[0], layer))
    if not (g.outputs or g.problems or g.unknown):
        g.problems.append(f"{layers[-1].path} is a {layers[-1].kind}, and the last layer must be a head")
