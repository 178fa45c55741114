"""Resolve every default of the options against a graph, and refuse those that cannot apply to it."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from trtbuild.builder.frontends.graphs import GraphSource, described_inputs
from trtbuild.builder.frontends.source import class_names
from trtbuild.builder.graph import Graph, GraphError
from trtbuild.builder.passes.detection import default_candidates
from trtbuild.builder.passes.inputs import as_one_image, rebatch
from trtbuild.builder.passes.resize import is_global_pool
from trtbuild.builder.passes.sizes import (
    SIZE_OPTIONS,
    Size,
    at_shapes,
    at_sizes,
    down_to_stride,
    image_axes,
    own_size,
    size_range,
)
from trtbuild.core.bundle.head import Head
from trtbuild.core.bundle.options import BuildOptions, Needs
from trtbuild.core.bundle.preprocess import Preprocess, check_multiple
from trtbuild.core.errors import InputError
from trtbuild.core.tasks import TASKS


class ImageModel(NamedTuple):
    """What a frontend knows about a model that takes images, beside its graph. Options override most of it."""

    task: str
    stride: int
    size: Size
    scaling: dict[str, Any]
    """The fields of `Preprocess` that training fixed."""
    names: Any = None
    family: str | None = None
    assumptions: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = {}
    """The options that its own tool sets."""


def resolve_tensors(
    graph: Graph, options: BuildOptions, batched: tuple[str, ...], notes: tuple[str, ...] = ()
) -> GraphSource:
    """A graph with no head."""
    notes += options.refuse(Needs.IMAGES, "only for detectors, and this graph has no Detect.")
    before, shapes, resolved = graph, options.shapes or {}, {}
    sized = [name for name in SIZE_OPTIONS if getattr(options, name)]
    if shapes and sized:
        raise InputError(f"{', '.join(sized)}: shapes is given too. Use one or the other.")
    if shapes:
        graph = at_shapes(graph, shapes)
    elif sized:
        axes = image_axes(graph)
        sizes = size_range(options, own_size(graph, axes))
        graph, resolved = at_sizes(graph, axes, sizes), sizes._asdict()
    assumptions = _pooling_assumptions(before, graph)
    if own_batch := [name for name in batched if shapes.get(name, (1,))[0] not in (1, -1)]:
        if options.max_batch > 1:
            raise InputError(f"max_batch: shapes sets the batch of {own_batch[0]!r} too. Write -1 there.")
        batched = ()
    if options.max_batch > 1 and not batched:
        raise InputError(
            "max_batch needs an input with a batch axis. Write -1 as the first size in its shape."
        )
    try:
        graph = rebatch(graph, batched, options.batch)
    except GraphError as error:
        raise InputError(
            f"The graph does not hold with max_batch={options.max_batch} as the first size of "
            f"{', '.join(batched)}: {error}. Write -1 as the first size of just the inputs that have a batch, "
            "and 0 for the batch in a reshape, or leave out max_batch."
        ) from None
    return GraphSource(
        task="tensors",
        graph=graph,
        options=options.resolved(opt_batch=options.batch[1], **resolved),
        requested=options.given(),
        inputs=described_inputs(graph, graph),
        batched_inputs=batched,
        assumptions=assumptions,
        notes=notes,
    )


def _pooling_assumptions(before: Graph, after: Graph) -> tuple[str, ...]:
    kept = {node.scope for node in after.nodes if is_global_pool(node)}
    return tuple(
        f"The pool at {node.scope} covered its whole input, so it is taken as global and grows with the size."
        for node in before.nodes
        if is_global_pool(node) and node.scope not in kept
    )


def resolve_images(
    graph: Graph, model: ImageModel, options: BuildOptions, notes: tuple[str, ...] = ()
) -> GraphSource:
    head = head_of(graph)
    notes += options.refuse(Needs.TENSORS, "this model takes images, so use size and max_batch.")
    for name in SIZE_OPTIONS:
        check_multiple(name, getattr(options, name) or (model.stride, model.stride), model.stride)
    sizes, task = size_range(options, model.size), TASKS[model.task]
    fit = model.scaling.get("fit", "crop" if task.ranks_classes else "pad")
    resized = at_sizes(as_one_image(graph), {"images": (2, 3)}, sizes)
    if head is None:
        notes += options.refuse(Needs.BOXES, f"only for detectors, and this model's task is {task.name}.")
    elif head.end_to_end:
        notes += options.refuse(Needs.NMS, "this head is end to end and has no NMS. head=one2many has.")
    if options.nms == "kernel" and options.max_candidates:
        notes += ("max_candidates had no effect: it is for the NMS in a plan, and nms=kernel has none.",)
    width = graph.taps["class_logits"].shape[-1] if head else graph.outputs[task.outputs[0]].shape[1]
    names = class_names(options.names, width, task.name)
    if options.names is None and isinstance(model.names, list | tuple):
        with suppress(InputError):  # they may be left from before the head was changed
            names = class_names(model.names, width, task.name)
    own = options.over(model.defaults if head else {"rect": model.defaults.get("rect")})
    obstacle = _obstacle_to_rect(resized, fit, model.stride, options)
    if own.rect and obstacle:
        if options.rect:
            raise InputError(f"rect does not apply: {obstacle}. Leave it out.")
        if options.nms != "none":
            notes += (f"predict pads to all of size, and not to the stride as Ultralytics does: {obstacle}.",)
    if own.rect and not obstacle and not head:  # it has one plan, so that one takes the smaller inputs
        sizes, resized = (
            sizes._replace(min_size=(model.stride, model.stride)),
            down_to_stride(resized, model.stride),
        )
    resolved = own.resolved(
        **sizes._asdict(),
        **(_selection(head, own, sizes.max_size, options.max_det) if head else {"nms": "none"}),
        rect=bool(own.rect) and not obstacle,
        opt_batch=options.batch[1],
        names=names,
        family=model.family,
    )
    has_four = resized.inputs["images"].shape[1] == 4  # in OpenCV's order, as Ultralytics trains on them
    if has_four and (options.input != "float32" or options.is_quantized):
        raise InputError("input and precision: a model of four channels takes float32, and is FP16 or FP32.")
    letterbox = Preprocess(
        size=sizes.size,
        stride=model.stride,
        fit=fit,
        layout="NCHW" if options.input == "float32" else "NHWC",
        channels="BGR" if options.input == "uint8_bgr" or has_four else "RGB",
        planes=4 if has_four else 3,
        divide_by=255 if options.input == "float32" else 1,
    )
    batched = rebatch(resized, ["images"], options.batch)
    return GraphSource(
        task=model.task,
        graph=batched,
        options=resolved,
        requested=options.given(),
        defaults=dict(model.defaults),
        inputs=described_inputs(batched, batched),
        batched_inputs=("images",),
        letterbox=letterbox.model_copy(update=model.scaling),
        head=head,
        assumptions=model.assumptions + _pooling_assumptions(graph, resized),
        notes=notes,
    )


def _obstacle_to_rect(graph: Graph, fit: str, stride: int, options: BuildOptions) -> str:
    if fit != "pad":
        return "this model's images are not padded"
    if options.nms not in ("auto", "kernel") and head_of(graph):
        return f"nms={options.nms} makes no head plan"
    if options.patches not in (None, (1, 1)):
        return "patches need one size"
    try:
        down_to_stride(graph, stride)
    except GraphError as error:
        return f"the model does not hold at other sizes, since {error}"
    return ""


def head_of(source: Graph) -> Head | None:
    """`None` for a graph that finds no boxes."""
    if (decode := next((node for node in source.nodes if node.op == "decode"), None)) is None:
        return None
    if decode.attrs.get("decoded"):
        return Head(end_to_end=decode.attrs.get("end_to_end", False))
    boxes, _, _, *extras = decode.inputs
    shape = extras[0].shape[2:] if extras else ()
    return Head(boxes="distances", bins=boxes.shape[2] // 4, logits=True, extra_shape=shape, **decode.attrs)


def _selection(head: Head, options: BuildOptions, largest: Size, asked_max_det: int) -> dict[str, Any]:
    """How this head's boxes are chosen."""
    chosen: dict[str, Any] = {}
    if head.end_to_end:
        chosen = {"iou": 1.0, "multi_label": options.multi_label or not options.agnostic}
    if head.extra or head.end_to_end:
        if options.nms == "efficient":
            why = "this head needs no NMS" if head.end_to_end else f"it cannot carry {head.extra}"
            raise InputError(f"nms=efficient does not apply: {why}. Leave it out: the outputs are the same.")
        chosen["nms"] = "native" if options.nms == "auto" else options.nms
    # Room beyond max_det costs its square in NMS, so only a max_det that the user chose gets it.
    usual = default_candidates(options.conf, asked_max_det, math.prod(largest), options.max_batch)
    candidates = options.max_det if head.end_to_end else usual
    return chosen | {"max_candidates": options.max_candidates or candidates}
