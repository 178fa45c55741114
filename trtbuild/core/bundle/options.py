"""Build options: one model behind Python keywords, command-line flags and HTTP form fields."""

import difflib
import os
import re
from collections.abc import Mapping
from enum import Enum, Flag, auto
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from trtbuild.core.aliases import in_place_of
from trtbuild.core.bundle import notation
from trtbuild.core.bundle.preprocess import Fit
from trtbuild.core.bundle.tensors import MAX_TOP_K
from trtbuild.core.errors import InputError, listed
from trtbuild.core.heads import HEAD_FORMATS

DEFAULT_MIN_AGREEMENT = 0.97
_PARTIAL = "partial"
_Mark = TypeVar("_Mark")


class NamesFile(tuple[str]):
    """A path in place of the names. Only a local build reads it: parsing options never touches the disk."""


def _names_or_file(given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    return NamesFile([os.fsdecode(given).strip()]) if notation.is_names_file(given) else validate(given)


def _heads() -> list[str]:
    return ["auto", "one2one", "one2many", *HEAD_FORMATS]


def _known_head(name: str) -> str:
    if name not in _heads():
        raise ValueError(f"{name!r:.80} is not one of {', '.join(_heads())}")
    return name


Size = Annotated[tuple[int, int], BeforeValidator(notation.parse_size)]
Names = Annotated[tuple[str, ...], BeforeValidator(notation.parse_names)]
Shapes = Annotated[dict[str, tuple[notation.Side, ...]], BeforeValidator(notation.parse_shapes)]
Grid = Annotated[tuple[int, int], BeforeValidator(notation.parse_grid)]
Colours = Annotated[tuple[float, float, float], BeforeValidator(notation.parse_colours)]
Spreads = Annotated[
    tuple[PositiveFloat, PositiveFloat, PositiveFloat], BeforeValidator(notation.parse_colours)
]
Flavor = Literal["tensorrt", "rtx"]


class Needs(Flag):
    """What a model must be, or have, for an option to apply. An option with none applies to every model."""

    CHECKPOINT = auto()
    TENSORFLOW = auto()
    GRAPH = auto()
    """Layers that trtbuild itself rewrites."""
    PARSER = auto()
    """Layers that TensorRT's parser reads: ONNX, and PyTorch through it."""
    TENSORS = auto()
    IMAGES = auto()
    BOXES = auto()
    NMS = auto()


class Rebuild(Enum):
    """A rebuild keeps the options that a bundle was given, and may change them, unless they have one of these."""

    FORGETS = auto()
    """It describes the machine, not the model."""
    CANNOT_CHANGE = auto()


class Replaces(tuple[str, ...]):
    """The options that a rebuild forgets when it is given this one."""


_DETECTOR = Needs.IMAGES | Needs.BOXES
_PREPARATION = Needs.IMAGES | Needs.PARSER


class BuildOptions(BaseModel):
    """What to build. `None` stands for a default that depends on the model or on another option."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    precision: Literal["fp32", "fp16", "int8", "fp8"] = Field(
        "fp16", description="fp32, fp16, or with calibration images, int8 or fp8."
    )
    min_agreement: float | None = Field(
        None,
        ge=0,
        le=1,
        description=f"int8 and fp8: leave layers in FP16 until results agree this well with FP32's. "
        f"Default: {DEFAULT_MIN_AGREEMENT}.",
    )
    size: Annotated[Size | None, Replaces(["min_size", "max_size", "shapes"])] = Field(
        None, description="Input size: 640, or height x width as 384x640. Default: the model's."
    )
    min_size: Annotated[Size | None, Replaces(["size"])] = Field(
        None, description="Smallest size of a dynamic engine. Default: size."
    )
    max_size: Annotated[Size | None, Replaces(["size"])] = Field(
        None, description="Largest size of a dynamic engine. Default: size."
    )
    rect: Annotated[bool | None, Needs.IMAGES] = Field(
        None,
        description="predict pads only to the stride, if the model's own tool does. false pads to all of size.",
    )
    max_batch: Annotated[int, Replaces(["opt_batch"])] = Field(
        1, ge=1, le=4096, description="The engine takes batches from 1 up to this."
    )
    opt_batch: int | None = Field(
        None, ge=1, description="The batch that TensorRT optimises for. Default: max_batch."
    )
    conf: Annotated[float, _DETECTOR] = Field(
        0.25, ge=0, lt=1, description="Keep detections that score above this."
    )
    iou: Annotated[float, _DETECTOR | Needs.NMS] = Field(
        0.7, ge=0, le=1, description="Suppress a box that overlaps a better one above this."
    )
    max_det: Annotated[int, _DETECTOR] = Field(
        300, ge=1, le=MAX_TOP_K, description="Most detections for one image."
    )
    max_candidates: Annotated[int | None, _DETECTOR] = Field(
        None,
        ge=1,
        le=MAX_TOP_K,
        description="How many boxes the NMS in the plan considers. Default: by size and conf.",
    )
    names: Annotated[Annotated[Names, WrapValidator(_names_or_file)] | None, Needs.IMAGES] = Field(
        None,
        description="Class names, split by commas or lines, or a local file of them. Default: the checkpoint's.",
    )
    family: Annotated[str | None, Needs.CHECKPOINT, Rebuild.CANNOT_CHANGE] = Field(
        None,
        description="A state dict's architecture, such as timm/resnet50. A YOLO's is inferred.",
    )
    head: Annotated[str, AfterValidator(_known_head), Needs.CHECKPOINT, Rebuild.CANNOT_CHANGE] = Field(
        "auto",
        description="What an ONNX model's or a module's outputs mean, or which branches of YOLO26 or YOLOv10 "
        "to build.",
        json_schema_extra=lambda schema: schema.update(enum=[*_heads()]),
    )
    agnostic: Annotated[bool, _DETECTOR] = Field(False, description="Suppress across classes.")
    multi_label: Annotated[bool, _DETECTOR] = Field(
        False, description="Allow several classes for one anchor."
    )
    nms: Annotated[Literal["auto", "efficient", "native", "kernel", "none"], _DETECTOR] = Field(
        "auto",
        description="efficient (EfficientNMS_TRT) and native (plain layers) put NMS in the plan. kernel runs it "
        "after the plan, with thresholds for each request. auto builds both plans. none gives raw boxes and scores.",
    )
    plugins: Literal["auto", "off"] = Field("auto", description="off makes a plan that needs no plugin.")
    input: Annotated[Literal["float32", "uint8", "uint8_bgr"], Needs.IMAGES] = Field(
        "float32",
        description="float32 is RGB NCHW in [0, 1]. uint8 and uint8_bgr are NHWC.",
    )
    inputs: Annotated[Names | None, Needs.TENSORFLOW, Rebuild.CANNOT_CHANGE] = Field(
        None, description="TensorFlow: the input nodes, split by commas. Default: found."
    )
    outputs: Annotated[Names | None, Needs.TENSORFLOW, Rebuild.CANNOT_CHANGE] = Field(
        None, description="TensorFlow: the output nodes, split by commas. Default: found."
    )
    shapes: Annotated[Shapes | None, Needs.TENSORS, Replaces(["size", "min_size", "max_size"])] = Field(
        None, description="Input shapes by name, as x:1x224x224x3,y:1x10. An axis may be a range, as 1..8."
    )
    patches: Annotated[Grid | None, Needs.GRAPH, Replaces(["patch_layers"])] = Field(
        None, description="Save memory by running the first layers in patches, as 2x2."
    )
    patch_layers: Annotated[int | None, Needs.GRAPH] = Field(
        None, ge=1, description="How many layers run in patches. Default: by memory use."
    )
    fit: Annotated[Fit | None, _PREPARATION] = Field(
        None,
        description="How an image is scaled to the input. Default: the head's.",
    )
    channels: Annotated[Literal["rgb", "bgr"] | None, _PREPARATION] = Field(
        None,
        description="The order that the model takes, rgb or bgr. Default: the head's.",
    )
    divide_by: Annotated[int | None, _PREPARATION] = Field(
        None,
        ge=1,
        description="Pixels are first divided by this. Default: the head's.",
    )
    mean: Annotated[Colours | None, _PREPARATION] = Field(
        None,
        description="Subtracted after divide_by, as red,green,blue. Default: the head's.",
    )
    std: Annotated[Spreads | None, _PREPARATION] = Field(
        None,
        description="The divisor after mean, as red,green,blue. Default: the head's.",
    )
    flavor: Annotated[Literal["auto", "tensorrt", "rtx"], Rebuild.FORGETS] = Field(
        "auto", description="Build with tensorrt, or rtx for TensorRT-RTX."
    )
    target: Annotated[str, Rebuild.FORGETS] = Field(
        "auto", description="GPUs to build for: auto, current, portable, or a generation such as sm89."
    )
    verify: Annotated[bool, Rebuild.FORGETS] = Field(
        True, description="Compare with the FP32 reference, and fail if they disagree."
    )
    tune: Annotated[bool, Rebuild.FORGETS] = Field(
        False, description="Time variants of the plan on this GPU, and keep the fastest that verifies."
    )

    @model_validator(mode="after")
    def _check_together(self, info: ValidationInfo) -> Self:
        whole = info.context != _PARTIAL
        if whole and self.opt_batch is not None and self.opt_batch > self.max_batch:
            raise ValueError(f"opt_batch {self.opt_batch} is above max_batch {self.max_batch}")
        if whole and self.patch_layers and not self.patches:
            raise ValueError("patch_layers needs patches, such as patches=2x2")
        if self.nms == "efficient" and self.plugins == "off":
            raise ValueError("nms=efficient is a plugin, which plugins=off forbids: use nms=native")
        if self.tune and not self.verify:
            raise ValueError("tune keeps only what verifies, and verify is off: leave out one of the two")
        if "," in self.target:
            raise ValueError("a bundle has one target. Build once for each, or ask the service for several")
        if not re.fullmatch(r"auto|current|portable|sm[0-9]{2,3}", self.target):
            raise ValueError(f"target {self.target!r} is not auto, current, portable or a name like sm89")
        return self

    @classmethod
    def parse(cls, values: Mapping[str, Any], *, partial: bool = False) -> Self:
        """Validate `values`, reporting every fault in one `InputError`. `None` means not given.

        `partial` is for a rebuild, where the option that another one needs may come from the bundle.
        """
        given = {
            name: value for name, value in values.items() if value is not None or name not in cls.model_fields
        }
        try:
            return cls.model_validate(given, context=_PARTIAL if partial else None)
        except ValidationError as error:
            raise InputError(listed("Invalid build options", map(_describe, error.errors()))) from None

    @property
    def is_quantized(self) -> bool:
        return self.precision in ("int8", "fp8")

    @property
    def batch(self) -> tuple[int, int, int]:
        """The smallest, the opt and the largest."""
        return 1, self.opt_batch or self.max_batch, self.max_batch

    @classmethod
    def marks(cls, kind: type[_Mark]) -> dict[str, _Mark]:
        """For each option that declares one, its `Needs`, `Rebuild` or `Replaces`."""
        fields = cls.model_fields.items()
        return {name: mark for name, field in fields for mark in field.metadata if isinstance(mark, kind)}

    def refuse(self, lacking: Needs, reason: str) -> tuple[str, ...]:
        """Refuse the given options that need what a model lacks. One given at its default gets a note instead."""
        marks, fields = self.marks(Needs), BuildOptions.model_fields
        given = [name for name, needs in marks.items() if needs & lacking and name in self.model_fields_set]
        if changed := [name for name in given if getattr(self, name) != fields[name].default]:
            raise InputError(f"{', '.join(changed)}: {reason}")
        return (f"{', '.join(given)} had no effect: {reason}",) if given else ()

    def over(self, defaults: Mapping[str, Any]) -> "BuiltOptions":
        """With a model's own `defaults` in place of the options that were not given."""
        return self.resolved(**{name: defaults[name] for name in defaults.keys() - self.model_fields_set})

    def resolved(self, **decided: Any) -> "BuiltOptions":
        return BuiltOptions.model_construct(**dict(self) | decided)

    def given(self) -> dict[str, Any]:
        """Only the options that the caller set, as data that means the same on any machine."""
        if isinstance(self.names, NamesFile):
            raise InputError(
                f"names: {self.names[0]!r:.80} is a file's name, and no file is read here. Send its content, as "
                "in curl -F 'names=<classes.txt'. For a class with that name, send a JSON list."
            )
        return self.model_dump(mode="json", exclude_unset=True)


class BuiltOptions(BuildOptions):
    """The options as a build resolved them, and as its manifest stores them. A later release may add more."""

    model_config = ConfigDict(extra="ignore")


def _describe(fault: Mapping[str, Any]) -> str:
    name = str(fault["loc"][0]) if fault["loc"] else ""
    if fault["type"] == "extra_forbidden":
        known = BuildOptions.model_fields
        if advice := in_place_of(name, [*known, "calibration"]):
            return f"{name!r} is not an option. {advice}"
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known)}"
        return f"{name!r} is not an option; {hint}"
    if fault["type"] == "value_error":
        return f"{name}: {fault['ctx']['error']}".removeprefix(": ")
    return f"{name}: {fault['msg']}, not {fault['input']!r:.80}"
