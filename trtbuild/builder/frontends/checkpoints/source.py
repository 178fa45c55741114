"""A source from a checkpoint or a state dict."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtbuild.builder.architectures.leftovers import apply_masks, drop_counters, drop_quantisers
from trtbuild.builder.architectures.yolo import Yolo, assemble
from trtbuild.builder.architectures.yolo.topologies import LINEAR_SPPF, has_linear_twin
from trtbuild.builder.frontends.checkpoints.checkpoint import read_checkpoint
from trtbuild.builder.frontends.resolve import ImageModel, resolve_images
from trtbuild.builder.frontends.source import Source
from trtbuild.core.bundle.notation import parse_names, parse_size
from trtbuild.core.bundle.options import BuildOptions, Needs
from trtbuild.core.errors import InputError
from trtbuild.core.images.placement import padding_step

_DEFAULT_SIZE, _CLASSIFIER_SIZE = (640, 640), (224, 224)
_MASK_COEFFICIENTS = 32
_SCALES_DROPPED = (
    "The checkpoint is from quantisation-aware training. Its scales were dropped, and its weights are used as "
    "they are. precision=int8 finds new scales; to keep the trained ones, export to ONNX and build that."
)
_GREY = (
    "The model was trained on one channel. The engine takes three, and makes grey from them as OpenCV does."
)


def from_weights(weights: Path | Mapping[str, Any], options: BuildOptions) -> Source:
    notes = options.refuse(Needs.TENSORFLOW, "only for TensorFlow graphs. A checkpoint has its own.")
    checkpoint = read_checkpoint(weights)
    apply_masks(checkpoint.root)
    drop_counters(checkpoint.root)
    had_scales = drop_quantisers(checkpoint.root) or checkpoint.has_scales
    yolo = assemble(
        checkpoint.root,
        family=options.family,
        head=options.head,
        half=options.precision != "fp32",
        transforms=checkpoint.transforms,
        file=weights.name if isinstance(weights, Path) else "model.pt",
    )
    crops = yolo.transform.scaling.get("fit") == "crop"
    size, names = yolo.transform.size or (_CLASSIFIER_SIZE if crops else _DEFAULT_SIZE), None
    with suppress(InputError):  # metadata is a convenience: the options can replace it
        size = parse_size(checkpoint.size)
    with suppress(InputError):
        names = parse_names(checkpoint.names)
    # Ultralytics records the size as typed, and trains at the next multiple of the stride.
    step = yolo.stride if crops or yolo.transform.size else padding_step(yolo.stride)
    size = (size[0] + -size[0] % step, size[1] + -size[1] % step)
    assumptions = (*[_SCALES_DROPPED] * had_scales, *[_GREY] * yolo.is_grey, *_assumptions(yolo, options))
    model = ImageModel(
        yolo.task, yolo.stride, size, yolo.transform.scaling, names, yolo.family, assumptions, yolo.defaults
    )
    return resolve_images(yolo.graph, model, options, notes)


def _assumptions(yolo: Yolo, options: BuildOptions) -> Iterator[str]:
    if not yolo.family:
        return
    yield (
        "A bare state dict has no topology. Strides, shortcuts, activations and BatchNorm's epsilon are "
        f"those of {yolo.family}, {'as asked' if options.family else 'inferred from the keys'}."
    )
    if yolo.transform.scaling.get("fit") == "crop":
        yield (
            "It has no transforms either. Images are prepared as Ultralytics does by default: the centre of "
            "the image, with no mean or deviation. If training differed, use the full checkpoint."
        )
    if has_linear_twin(yolo.family):
        yield (
            "Some 8.4 releases of Ultralytics train without SPPF's first activation, and the keys do not "
            f"show it. For their weights, set family={yolo.family}{LINEAR_SPPF}, or use the full checkpoint."
        )
    if (points := yolo.graph.outputs.get("keypoints")) and points.shape[2] * points.shape[3] % 6 == 0:
        yield f"The keypoints are taken as {points.shape[2]} with a score each, not as more with none."
    if points and points.shape[2] * points.shape[3] == _MASK_COEFFICIENTS:
        yield (
            "The head is taken as 16 keypoints. A segmentation head has the same keys, apart from proto: "
            "if this is one, those are missing."
        )
