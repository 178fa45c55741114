"""From an ONNX file and the options to a source: of images if its head is known, and otherwise of tensors."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
from pydantic import ValidationError

from trtbuild.builder.frontends.onnx import ultralytics
from trtbuild.builder.frontends.onnx.description import METADATA_KEY, Description
from trtbuild.builder.frontends.onnx.edits import add_output, supply_inputs, take_planar_floats
from trtbuild.builder.frontends.onnx.images import with_images
from trtbuild.builder.frontends.onnx.sizing import sized
from trtbuild.builder.frontends.onnx.source import OnnxSource, of_tensors
from trtbuild.builder.passes.sizes import Size
from trtbuild.core.bundle.options import BuildOptions, Needs
from trtbuild.core.errors import InputError
from trtbuild.core.heads import HEAD_FORMATS
from trtbuild.core.heads.format import DetectorFormat, HeadFormat, OutputFormat
from trtbuild.core.tasks.classify import PROBABILITIES
from trtbuild.runtime.onnx.files import load_model, read_file

_LACKS = {
    Needs.CHECKPOINT: "only for checkpoints and state dicts.",
    Needs.TENSORFLOW: (
        "an ONNX engine has the file's own inputs and outputs. To cut a model, use onnx.utils.extract_model."
    ),
    Needs.GRAPH: "an ONNX model goes to TensorRT's parser whole, so it cannot run in patches.",
}
_NO_HEAD = f"this model gives raw tensors. For results on images, say which head it has: head={'|'.join(HEAD_FORMATS)}."
_NMS_CUT = (
    "The export's NMS gives shapes that depend on the image, so it was cut off. The engine's first output is the "
    "tensor before it, and predict uses its thresholds as defaults: {}."
)


def refuse_options(options: BuildOptions, family: bool = False) -> tuple[str, ...]:
    """Those that no model on this route takes."""
    if options.input != "float32":
        raise InputError("input: an ONNX engine has the file's own input. Leave it out.")
    taken = {"head": options.head in HEAD_FORMATS, "family": family}
    rest = BuildOptions.model_construct(
        **{name: getattr(options, name) for name in options.model_fields_set if not taken.get(name)}
    )
    return tuple(note for lacking, reason in _LACKS.items() for note in rest.refuse(lacking, reason))


def from_onnx(
    file: Path | bytes,
    options: BuildOptions,
    old_size: Size | None = None,
    one_logit: bool = False,
    channels_last: bool = False,
) -> OnnxSource:
    """`old_size` is that of the bundle being rebuilt."""
    content, model = read_file(file) if isinstance(file, Path) else (file, load_model(file))
    marks, fields = options.marks(Needs), BuildOptions.model_fields
    insists = options.head in HEAD_FORMATS or any(
        needs & Needs.IMAGES and getattr(options, name) not in (fields[name].default, "none")
        for name, needs in marks.items()
    )
    notes: list[str] = []
    description = None
    try:
        description = _description(model)
    except InputError as error:
        notes.append(_only_tensors(error))
    notes += refuse_options(options, family=bool(description and description.family))
    if options.head in HEAD_FORMATS and not (description and description.kind == options.head):
        kept = {name: getattr(description, name) for name in ("names", "size", "family") if description}
        description, notes = Description.model_validate({"kind": options.head, **kept}), []
    if description is None:
        notes += options.refuse(Needs.IMAGES, _NO_HEAD)
        return of_tensors(content, model, options, old_size, notes)

    description, edits = _edit(model, description, options, one_logit, channels_last)
    if edits:
        content, notes = ir.to_proto(model).SerializeToString(), notes + edits
    source = of_tensors(
        content,
        model,
        sized(description, options, model.graph),
        old_size or description.size,
        notes,
        fp32_convolutions=description.format.fp32_convolutions,
    )
    is_detector = isinstance(description.format, DetectorFormat)
    if edits and not is_detector and not one_logit and source.smallest_outputs().get(PROBABILITIES) == (1, 1):
        # The softmax of one logit is always 1. Only now are the shapes known.
        return from_onnx(file, options, old_size, one_logit=True)
    if edits and not channels_last and _has_channels_last(source, description.format):
        return from_onnx(file, options, old_size, channels_last=True)
    source = replace(source, requested=options.given())
    if options.nms == "none" and is_detector:
        return source
    try:
        return with_images(source, description, options)
    except InputError as error:
        if insists:
            raise
        return replace(source, notes=(*source.notes, _only_tensors(error)))


def _has_channels_last(source: OnnxSource, head: HeadFormat) -> bool:
    """Whether a map fits the head only with its last axis taken for the channels, as TensorFlow's do."""
    if not (isinstance(head, OutputFormat) and head.is_map and len((image := source.inputs[0]).shape) == 4):
        return False
    size = image.min_shape[1:3] if image.dtype == "uint8" else image.min_shape[2:]
    if len(shape := source.smallest_outputs().get(head.output, ())) != 4:
        return False
    first, last = (
        head.count_classes({head.output: x}, "", (size[0], size[1]))
        for x in (shape, (1, shape[3], *shape[1:3]))
    )
    return bool(last and not first)


def _only_tensors(error: InputError) -> str:
    return f"The engine gives raw tensors only, and predict cannot use it. {error}"


def _description(model: ir.Model) -> Description | None:
    try:
        stored = model.metadata_props.get(METADATA_KEY)
        return Description.model_validate_json(stored) if stored else ultralytics.describe(model)
    except ValidationError as error:
        raise InputError(f"Its metadata is damaged: {error.errors()[0]['msg']}.") from None


def _edit(
    model: ir.Model, description: Description, options: BuildOptions, one_logit: bool, channels_last: bool
) -> tuple[Description, list[str]]:
    """A file that builds as it is keeps its outputs, unless `head` is given or it gives a map."""
    notes: list[str | None] = []
    head = description.format
    may_have_nms = isinstance(head, DetectorFormat) and head.may_have_nms and description.preparation
    if may_have_nms and (cut := ultralytics.cut_nms(model, description)):
        found = ", ".join(f"{name}={str(value).lower()}" for name, value in cut.thresholds.items())
        description, notes = cut, [_NMS_CUT.format(found or "none was found")]
        model.metadata_props[METADATA_KEY] = description.model_dump_json()
    is_asked = options.head in HEAD_FORMATS or METADATA_KEY in model.metadata_props
    if is_asked or options.nms != "none":
        notes += [*supply_inputs(model), take_planar_floats(model)]
    if isinstance(head, OutputFormat) and (is_asked or head.is_map):
        notes.append(add_output(model, head, description.sigmoid or one_logit, channels_last))
    return description, [note for note in notes if note]
