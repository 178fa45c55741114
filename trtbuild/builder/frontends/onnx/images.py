"""The source that an ONNX model is once its head and its preparation of images are known."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
from pydantic import ValidationError

from trtbuild.builder.compiler import Toolchain
from trtbuild.builder.compiler.network import Network
from trtbuild.builder.frontends.onnx.description import Description
from trtbuild.builder.frontends.onnx.parser import parsed_network
from trtbuild.builder.frontends.onnx.reading import Reading
from trtbuild.builder.frontends.onnx.source import OnnxSource
from trtbuild.builder.frontends.source import Signature, class_names, detector_task
from trtbuild.builder.passes.sizes import Sizes
from trtbuild.core.bundle.head import Head
from trtbuild.core.bundle.manifest import Manifest, TensorInfo
from trtbuild.core.bundle.options import BuildOptions, Needs
from trtbuild.core.bundle.preprocess import Preprocess, check_multiple
from trtbuild.core.errors import InputError
from trtbuild.core.heads.format import Adapter, DetectorFormat, OutputFormat
from trtbuild.runtime.onnx.heads import BOXES, EXTRAS, PROTOTYPES, SCORES, HeadOnCpu, with_head

if TYPE_CHECKING:
    from trtbuild.builder.samples import Samples, TensorLoader
    from trtbuild.builder.verification.run import EngineUnderTest

_DEEPSTREAM_IOU = 0.45  # DeepStream-Yolo exports a score and a label for every anchor
_PREPARATION = {
    "fit": "fit",
    "channels": "channels",
    "divide_by": "divide_by",
    "mean": "mean",
    "std": "deviation",
}


@dataclass(frozen=True, kw_only=True)
class OnnxImageSource(OnnxSource):
    letterbox: Preprocess
    reading: Reading

    def signature(self) -> Signature:
        # A library that describes its model gives it one image in each row, whatever its nodes show.
        is_described = self.reading.description.preparation is not None
        if not is_described:
            self.reading.check_values()
        head_outputs = tuple(self._head_outputs()) or None
        batchable = self.options.max_batch > 1 and (is_described or super().signature().batchable)
        outputs = head_outputs if head_outputs and self.options.nms == "kernel" else self.outputs
        return Signature(self.inputs, outputs, batchable, head_outputs=head_outputs)

    def define(self, toolchain: Toolchain, *, head: bool = False) -> AbstractContextManager[Network]:
        if not head:
            return super().define(toolchain)
        return parsed_network(self.with_head(self.given), toolchain, self.options.plugins != "off")

    def with_head(self, model: ir.Model) -> ir.Model:
        if not (self.adapter and self.head and self.head_format):
            return model
        return with_head(model, self.head_format, self.adapter, self.head, self.letterbox.size)

    def _calibration_inputs(self, samples: "Samples") -> "Sequence[TensorLoader]":
        preprocess = self.letterbox.at(self.options.size or self.letterbox.size)
        if preprocess.fit == "proportional":
            preprocess = preprocess.model_copy(update={"fit": "stretch"})
        return samples.as_inputs(self.inputs[0].name, preprocess)

    def under_test(self, manifest: Manifest, samples: "Samples | None") -> "EngineUnderTest":
        from trtbuild.builder.verification.adapted import AdaptedVerifier
        from trtbuild.builder.verification.run import RectVerifier

        plain, head = super().under_test(manifest, samples), HeadOnCpu(manifest) if self.adapter else None
        verifier = AdaptedVerifier(
            manifest, self.letterbox, self.reference.infer, head, samples, self._jumps, self._unquantised
        )
        if verifier.own_sizes:
            plain = replace(
                plain, rect=RectVerifier(partial(verifier.compare, rect=True), verifier.rect_probes)
            )
        if plain.stand_in and head and manifest.plan_is_head:
            start = plain.stand_in
            return replace(plain, verifier=verifier, stand_in=lambda: head.after(start()))
        return replace(plain, verifier=verifier)

    def _head_outputs(self) -> Iterator[TensorInfo]:
        if not (self.adapter and self.head):
            return
        adapter, own = self.adapter, {y.name: y for y in self.outputs}
        rows = [(shape[0], shape[1 + adapter.transposed]) for shape in own[adapter.output].profile]
        tails = {BOXES: (4,), SCORES: (adapter.classes,)} | (
            {EXTRAS: self.head.extra_shape} if self.head.extra else {}
        )
        for name, tail in tails.items():
            yield TensorInfo.spanning(name, "float32", *((*each, *tail) for each in rows))
        if adapter.prototypes:
            yield TensorInfo.spanning(PROTOTYPES, "float32", *own[adapter.prototypes].profile)


def with_images(source: OnnxSource, description: Description, options: BuildOptions) -> OnnxImageSource:
    """`options` are as they were given."""
    image, sizes = _image_input(source)
    if (canvas := description.canvas) and not all(map(operator.le, sizes.max_size, canvas)):
        raise InputError("size: this model pads its input to {}x{}, and takes none larger.".format(*canvas))
    for name, size in sizes._asdict().items():
        check_multiple(name, size, description.stride)
    if options.names:
        description = description.model_copy(update={"names": options.names})
    head_format, task, adapter, head = description.format, description.format.task, None, None
    preprocess = _letterbox(image, sizes, description, source.options)
    reading = Reading(source, description, preprocess.at(sizes.min_size))
    if isinstance(head_format, OutputFormat):
        notes = options.refuse(Needs.BOXES, f"only for detectors, and this model's task is {task}.")
        classes, selection = reading.classes(head_format), {}
        if head_format.is_map and (preprocess.fit in ("crop", "cover") or preprocess.zoom != (1, 1)):
            raise InputError(
                "Its images are cropped, so a map would not cover them. Use fit=stretch or fit=pad."
            )
    else:
        assert isinstance(head_format, DetectorFormat)
        adapter, head = reading.detector(head_format)
        if adapter.strides and sizes.min_size != sizes.max_size:
            raise InputError(f"head={head_format.name} decodes one size. Leave out min_size and max_size.")
        notes = (
            options.refuse(Needs.NMS, "this head is end to end and has no NMS.") if head.end_to_end else ()
        )
        classes, selection = adapter.classes, _selection(head_format, adapter, head, description, options)
        task = detector_task(head.extra) if head.extra else task
        if description.preparation is None and image.dtype != "uint8":
            preprocess = _letterbox(
                image, sizes, description, source.options, reading.colours(head_format, options)
            )
    names = class_names(description.names or None, classes, task)
    decided = {"names": names, "family": description.family, **sizes._asdict(), **selection}
    changes: dict[str, Any] = {
        "task": task,
        "options": source.options.resolved(**decided),
        "batched_inputs": (image.name,),
        "letterbox": preprocess,
        "head": head,
        "head_format": head_format.name,
        "adapter": adapter,
        "assumptions": (*description.assumptions, *_assumed(preprocess, description, options)),
        "notes": (*source.notes, *notes),
        "reading": reading,
    }
    kept: dict[str, Any] = {field.name: getattr(source, field.name) for field in fields(source)}
    return OnnxImageSource(**kept | changes)


def _image_input(source: OnnxSource) -> tuple[TensorInfo, Sizes]:
    image, *others = source.inputs
    channels, top = (3, 1) if image.dtype == "uint8" else (1, 2)
    is_image = (
        image.dtype in ("float32", "uint8") and len(image.shape) == 4 and image.shape[channels] in (1, 3, 4)
    )
    if others or not is_image:
        found = ", ".join(f"{x.name[:80]} {x.dtype} {list(x.shape)}" for x in source.inputs[:8])
        raise InputError(
            f"Images need one input of 1, 3 or 4 channels, float32 or uint8 NHWC. This model takes {found}."
        )
    if image.min_shape[0] != 1:
        raise InputError(
            f"Its batch is at least {image.min_shape[0]}. Export it with a batch of 1, or dynamic."
        )
    return image, Sizes(*((shape[top], shape[top + 1]) for shape in image.profile))


def _selection(
    head_format: DetectorFormat, adapter: Adapter, head: Head, description: Description, options: BuildOptions
) -> dict[str, Any]:
    if options.nms in ("efficient", "native") or options.max_candidates:
        name = "max_candidates" if options.max_candidates else f"nms={options.nms}"
        raise InputError(
            f"{name}: an ONNX model's NMS runs after its plan, in the selection kernel. Leave it out."
        )
    parser = {"iou": _DEEPSTREAM_IOU} if adapter.overlapping else {}
    stored = BuildOptions.parse({**head_format.thresholds, **parser, **description.thresholds})
    defaults = {"conf", "iou", "max_det", "agnostic"} - options.model_fields_set
    chosen = stored.model_dump(include=defaults) | {"nms": options.nms}
    if head.end_to_end:
        several = head_format.multi_label and not options.agnostic
        chosen |= {"iou": 1.0, "multi_label": options.multi_label or several}
    return chosen


def _letterbox(
    image: TensorInfo,
    sizes: Sizes,
    description: Description,
    options: BuildOptions,
    colours: Mapping[str, Any] = {},
) -> Preprocess:
    known = description.preparation or {**description.format.preprocessing, **colours}
    given = {field: x for name, field in _PREPARATION.items() if (x := getattr(options, name)) is not None}
    if "channels" in given:
        given["channels"] = given["channels"].upper()
    is_map = isinstance(description.format, OutputFormat) and description.format.is_map
    if "fit" in given and (is_map or given["fit"] != known.get("fit")):
        given["zoom"] = (1, 1)
    if given.get("divide_by") == 1 and description.preparation is None:  # the usual mean is for 0 to 1
        given = {"mean": (0, 0, 0), "deviation": (1, 1, 1)} | given
    form: dict[str, Any] = {"size": sizes.size, "stride": description.stride, "layout": "NCHW"}
    form["planes"] = image.shape[3 if image.dtype == "uint8" else 1]
    is_proportional = (known | given).get("fit") == "proportional"
    if is_proportional or options.rect:
        form |= {"min_size": sizes.min_size, "size": sizes.max_size if is_proportional else sizes.size}
    if form["planes"] == 4 and description.preparation:  # Ultralytics leaves them in OpenCV's order
        known = {**known, "channels": "BGR"}
    if image.dtype == "uint8":
        if options.mean or options.std or options.divide_by:
            raise InputError(
                "mean, std and divide_by: this model takes the pixels' own bytes. Leave them out."
            )
        form |= {"layout": "NHWC", "divide_by": 1, "mean": (0, 0, 0), "deviation": (1, 1, 1)}
    try:
        return Preprocess.model_validate({"channels": "RGB", "divide_by": 255} | known | given | form)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"The model's preparation of images has a bad {fault['loc'][0]}: {fault['msg']}."
        ) from None


def _assumed(preprocess: Preprocess, description: Description, options: BuildOptions) -> Iterator[str]:
    if preprocess.fit == "crop" and preprocess.size[0] != preprocess.size[1]:
        yield "The input is not square, so images are stretched to it. If training cropped them, use a square size."
    usual = [f"{name}={_written(getattr(preprocess, field))}" for name, field in _PREPARATION.items()]
    usual = [text for name, text in zip(_PREPARATION, usual, strict=True) if getattr(options, name) is None]
    if description.preparation is None and usual:
        yield (
            f"The file does not say how it takes images, so they are prepared as is usual for "
            f"head={description.kind}: {', '.join(usual)}. If training differed, set those options."
        )
    own = description.preparation or description.format.preprocessing
    if own.get("fit") == "proportional" != preprocess.fit and not options.fit:
        yield "Its own tool gives each image an input of its proportions. This one is fixed, so images are stretched."


def _written(value: Any) -> str:
    return ",".join(f"{x:g}" for x in value) if isinstance(value, tuple) else str(value).lower()
