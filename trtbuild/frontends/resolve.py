"""Resolve every default of the options against a graph, and refuse those that cannot apply to it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from trtbuild.bundle.options import BuildOptions
from trtbuild.bundle.preparation import Letterbox
from trtbuild.errors import InputError
from trtbuild.frontends.sizes import (
    SIZE_OPTIONS,
    at_shapes,
    at_sizes,
    check_multiple,
    image_axes,
    own_size,
    size_range,
)
from trtbuild.graph import Graph, GraphError
from trtbuild.passes.detection import default_candidates, is_detector
from trtbuild.passes.inputs import as_one_image, rebatch
from trtbuild.passes.resize import is_global_pool

_NMS_OPTIONS = ("conf", "iou", "max_det", "max_candidates", "agnostic", "multi_label", "nms")
_TASKS = {"prototypes": "segment", "keypoints": "pose", "angles": "obb", "probabilities": "classify"}


@dataclass(frozen=True)
class Source:
    graph: Graph
    options: BuildOptions
    """Resolved, except for what depends on the toolchain."""
    requested: dict[str, Any]
    letterbox: Letterbox | None = None
    """Only a model that takes pictures has one."""
    assumptions: tuple[str, ...] = ()
    batched_inputs: tuple[str, ...] = ("images",)

    @property
    def task(self) -> str:
        if self.letterbox is None:
            return "tensors"
        return next((task for name, task in _TASKS.items() if name in self.graph.outputs), "detect")

    def scaled_as(self, scaling: dict[str, Any]) -> Self:
        """With these fields of the letterbox in place of the defaults."""
        return replace(self, letterbox=self.letterbox and self.letterbox.model_copy(update=scaling))


def _batch(options: BuildOptions) -> tuple[int, int, int]:
    return 1, options.opt_batch or options.max_batch, options.max_batch


def refuse(options: BuildOptions, names: Iterable[str], reason: str) -> None:
    """An option that cannot apply is refused, never ignored."""
    if changed := [
        name for name in names if getattr(options, name) != BuildOptions.model_fields[name].default
    ]:
        raise InputError(f"{', '.join(changed)}: {reason}")


def resolve_tensors(graph: Graph, options: BuildOptions, batched: tuple[str, ...]) -> Source:
    """A graph with no head."""
    refuse(
        options,
        ("names", "input", "head", *_NMS_OPTIONS),
        "only for detectors, and this graph has no Detect.",
    )
    resolved: dict[str, Any] = {"opt_batch": _batch(options)[1]}
    before, shapes = graph, options.shapes or {}
    if shapes:
        refuse(options, SIZE_OPTIONS, "shapes is given too. Use one or the other.")
        graph = at_shapes(graph, shapes)
    elif any(getattr(options, name) for name in SIZE_OPTIONS):
        axes = image_axes(graph)
        low, size, high = sizes = size_range(options, own_size(graph, axes))
        graph, resolved = (
            at_sizes(graph, axes, sizes),
            resolved | {"min_size": low, "size": size, "max_size": high},
        )
    assumptions = _pooling_assumptions(before, graph)
    if own_batch := [name for name in batched if shapes.get(name, (1,))[0] not in (1, -1)]:
        refuse(options, ["max_batch"], f"shapes sets the batch of {own_batch[0]!r} too. Write -1 there.")
        batched = ()
    if options.max_batch > 1 and not batched:
        raise InputError(
            "max_batch needs an input with a batch axis. Write -1 as the first size in its shape."
        )
    try:
        graph = rebatch(graph, batched, _batch(options))
    except GraphError as error:
        raise InputError(
            f"The graph does not hold with max_batch={options.max_batch} as the first size of "
            f"{', '.join(batched)}: {error}. Write -1 as the first size of just the inputs that have a batch, "
            "and 0 for the batch in a reshape, or leave out max_batch."
        ) from None
    return Source(graph, options.model_copy(update=resolved), options.given(), None, assumptions, batched)


def _pooling_assumptions(before: Graph, after: Graph) -> tuple[str, ...]:
    kept = {node.scope for node in after.nodes if is_global_pool(node)}
    return tuple(
        f"The pool at {node.scope} covered its whole input, so it is taken as global and grows with the size."
        for node in before.nodes
        if is_global_pool(node) and node.scope not in kept
    )


def resolve_pictures(
    graph: Graph, stride: int, options: BuildOptions, defaults: dict[str, Any], assumptions: tuple[str, ...]
) -> Source:
    refuse(options, ["shapes"], "this model takes pictures, so use size and max_batch.")
    for name in SIZE_OPTIONS:
        check_multiple(name, getattr(options, name) or (stride, stride), stride)
    min_size, size, max_size = sizes = size_range(options, defaults["size"])
    resized = at_sizes(as_one_image(graph), {"images": (2, 3)}, sizes)
    resolved = {
        "size": size,
        "min_size": min_size,
        "max_size": max_size,
        "opt_batch": _batch(options)[1],
        **_selection(graph, options),
        "names": _names(options.names, defaults["names"], classes=graph.taps["class_logits"].shape[-1]),
        "family": defaults["family"],
    }
    letterbox = Letterbox(
        size=size,
        stride=stride,
        fit="pad" if is_detector(graph) else "crop",
        layout="NCHW" if options.input == "float32" else "NHWC",
        channels="BGR" if options.input == "uint8_bgr" else "RGB",
        divide_by=255 if options.input == "float32" else 1,
    )
    assumptions += _pooling_assumptions(graph, resized)
    graph = rebatch(resized, ["images"], _batch(options))
    return Source(graph, options.model_copy(update=resolved), options.given(), letterbox, assumptions)


def _selection(graph: Graph, options: BuildOptions) -> dict[str, Any]:
    """How this head's boxes are chosen."""
    head = next((node.attrs for node in graph.nodes if node.op == "decode"), None)
    if head is None:
        refuse(options, _NMS_OPTIONS, "only for detectors, and this model is a classifier.")
        return {"nms": "none"}
    chosen: dict[str, Any] = {"max_candidates": default_candidates(options.conf, options.max_det)}
    if head.get("end_to_end"):
        refuse(options, ["iou"], "this head is end to end and has no NMS. head=one2many has.")
        chosen = {"iou": 1.0, "multi_label": options.multi_label or not options.agnostic}
        chosen["max_candidates"] = options.max_det
    if head.keys() & {"extra", "end_to_end"}:
        if options.nms == "efficient":
            why = "this head needs no NMS" if head.get("end_to_end") else f"it cannot carry {head['extra']}"
            raise InputError(f"nms=efficient does not apply: {why}. Leave it out: the outputs are the same.")
        chosen["nms"] = "native" if options.nms == "auto" else options.nms
    return chosen | {"max_candidates": options.max_candidates or chosen["max_candidates"]}


def _names(given: tuple[str, ...] | None, stored: Any, classes: int) -> tuple[str, ...]:
    if given is not None and len(given) != classes:
        raise InputError(f"names has {len(given)} entries, and the model has {classes} classes.")
    names = given or (
        stored if isinstance(stored, list | tuple) and len(stored) == classes else range(classes)
    )
    # A pickle can hold lone surrogates, which JSON cannot.
    return tuple(str(name).encode(errors="replace").decode() for name in names)
