"""Wire a checkpoint's layers together."""

from collections.abc import Sequence
from dataclasses import dataclass

from trtbuild.architectures.module import Module, Step
from trtbuild.architectures.yolo.assembly import Assembly
from trtbuild.architectures.yolo.blocks import BLOCKS, apply
from trtbuild.architectures.yolo.heads import HEADS, choose_branches
from trtbuild.architectures.yolo.strides import largest_stride
from trtbuild.architectures.yolo.topologies import check_family, restore
from trtbuild.architectures.yolo.transform import Transform, follow
from trtbuild.errors import InputError
from trtbuild.graph import Graph, GraphError, Value

# Shapes are only inferred here. The graph is resized afterwards, once its stride is known.
_NOMINAL_SIDE = 1024


@dataclass(frozen=True)
class Yolo:
    graph: Graph
    stride: int
    """The largest stride: input heights and widths must be multiples of it."""
    family: str | None
    """The family assumed for a bare state dict."""
    transform: Transform
    """A classifier's own. Its normalisation is in the graph."""


def assemble(
    root: Module, *, family: str | None, half: bool, head: str = "auto", transforms: Sequence[Step] = ()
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
        raise InputError(f"The checkpoint holds a {root.kind}, which is not an Ultralytics YOLO model.")
    classifies = layers[-1].kind == "Classify"
    g, transform = Assembly(half=half), follow(transforms if classifies else ())
    try:
        g.problems += choose_branches(layers[-1], head)
        _wire(g, layers, transform)
        g.note_unused(root)
    except GraphError as error:
        if not g.problems:  # otherwise it follows from a stand-in
            g.problems.append(str(error))
        _note_unknown_layers(g, layers)
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        g.problems.append(f"{g.scope} has an unusable setting ({error})")
    g.raise_problems()
    # A classifier joins no maps of different strides, so it takes any size.
    return Yolo(g, 1 if classifies else largest_stride(g), family, transform)


def _wire(g: Assembly, layers: list[Module], transform: Transform) -> None:
    image = g.input("images", "float32", (1, 3, _NOMINAL_SIDE, _NOMINAL_SIDE))
    if transform.normalisation:
        mean, deviation = transform.normalisation
        if mean.any() or (deviation != 1).any():
            image = g.mul(g.sub(image, g.constant(mean)), g.constant(1 / deviation))
    outputs: list[Value] = []
    for layer in layers:
        g.scope = layer.path
        sources = layer.attrs.get("f", -1)
        inputs = (
            [outputs[i] for i in (sources if isinstance(sources, list | tuple) else [sources])]
            if outputs
            else [image]
        )
        if layer.kind in HEADS and layer is layers[-1]:
            strides = layer.attrs.get("stride")
            if not strides or min(strides) <= 0:
                strides = [_NOMINAL_SIDE / x.shape[2] for x in inputs]
            g.outputs = HEADS[layer.kind](g, inputs, strides, layer)
        elif layer.kind == "Concat":
            outputs.append(g.concat(inputs, axis=layer.attrs.get("d", 1)))
        else:
            outputs.append(apply(g, inputs[0], layer))
    if not g.outputs and not g.problems:
        g.problems.append(f"{layers[-1].path} is a {layers[-1].kind}, and the last layer must be a head")


def _note_unknown_layers(g: Assembly, layers: list[Module]) -> None:
    """Wiring stopped early, so name the unknown layers that it did not reach."""
    for layer in layers:
        problem = f"{layer.path} is a {layer.kind}, which is not supported"
        if layer.kind not in (*BLOCKS, *HEADS, "Concat", "") and problem not in g.problems:
            g.problems.append(problem)
