"""A source from graph JSON."""

from collections.abc import Mapping
from typing import Any

from trtbuild.builder.architectures.yolo.strides import largest_stride
from trtbuild.builder.frontends.checkpoints.checkpoint import read_checkpoint
from trtbuild.builder.frontends.graph_json.assemble import assemble_document
from trtbuild.builder.frontends.graph_json.document import Document, read_document
from trtbuild.builder.frontends.resolve import ImageModel, head_of, resolve_images, resolve_tensors
from trtbuild.builder.frontends.source import Source, detector_task
from trtbuild.core.bundle.options import BuildOptions, Needs
from trtbuild.core.bundle.preprocess import check_multiple
from trtbuild.core.errors import InputError

_TRIAL_SIDE = 3840  # a multiple of every likely stride


def from_document(model: Any, weights: Any, options: BuildOptions) -> Source:
    document = read_document(model)
    tensors = None if weights is None else read_checkpoint(weights).root.state_dict()
    notes = options.refuse(
        Needs.CHECKPOINT | Needs.TENSORFLOW, "graph JSON describes its own topology. Leave it out."
    )
    try:
        graph = assemble_document(document, tensors, half=options.precision != "fp32")
    except InputError:
        _blame_size(document, tensors)
        raise
    if not (head := head_of(graph)):
        return resolve_tensors(graph, options, tuple(document.batched_inputs()), notes)
    (image,) = graph.inputs.values()
    if -1 in image.shape[2:]:
        raise InputError(
            "A detector's range of sizes comes from the options min_size and max_size, not its input."
        )
    stride, size = largest_stride(graph), (image.shape[2], image.shape[3])
    check_multiple(f"the input {image.name!r}", size, stride)
    return resolve_images(
        graph, ImageModel(detector_task(head.extra), stride, size, scaling={}), options, notes
    )


def _blame_size(document: Document, tensors: Mapping[str, Any] | None) -> None:
    """A detector that assembles at another size failed because of its own, so name the sizes that work."""
    image = document.inputs[0]
    sides = [side for side in image.shape[2:] if side and side > 0]
    if len(sides) != 2 or all(node.op != "Detect" for node in document.nodes):
        return
    trial = image.model_copy(update={"shape": [*image.shape[:2], _TRIAL_SIDE, _TRIAL_SIDE]})
    try:
        graph = assemble_document(document.model_copy(update={"inputs": [trial]}), tensors, half=False)
    except InputError:
        return
    check_multiple(f"the input {image.name!r}", (sides[0], sides[1]), largest_stride(graph))
