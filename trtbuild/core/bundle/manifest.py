"""`manifest.json`: everything about a bundle that is not its plan or its weights."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ModelWrapValidatorHandler, model_validator

from trtbuild.core.bundle.adapter import Adapter
from trtbuild.core.bundle.head import Head
from trtbuild.core.bundle.options import BuildOptions, BuiltOptions, Flavor
from trtbuild.core.bundle.preprocess import Preprocess as Preprocess
from trtbuild.core.bundle.tensors import Shape

FORMAT = 2
"""The newest that this release reads. A bundle is written in the oldest that can describe it."""
ONNX_SOURCE = "model.onnx"
_CANDIDATES_OF_AN_OBJECT = 10  # YOLO's training assigns each object this many anchors


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True)


class StoredFile(_Part):
    sha256: str
    bytes: int


class TensorInfo(_Part):
    name: str
    dtype: str
    shape: tuple[int, ...]
    """-1 where it varies between `min_shape` and `max_shape`."""
    min_shape: tuple[int, ...]
    opt_shape: tuple[int, ...]
    max_shape: tuple[int, ...]
    minimum: float | None = None
    """The lowest legal value, if there is one."""

    @classmethod
    def of(cls, name: str, x: Any, minimum: float | None = None) -> Self:
        """`x` is a graph's value: it has a `dtype` and a `profile`."""
        return cls.spanning(name, x.dtype, *x.profile).model_copy(update={"minimum": minimum})

    @classmethod
    def spanning(cls, name: str, dtype: str, low: Shape, tuned: Shape, high: Shape) -> Self:
        shape = tuple(a if a == b else -1 for a, b in zip(low, high, strict=True))
        return cls(name=name, dtype=dtype, shape=shape, min_shape=low, opt_shape=tuned, max_shape=high)

    @property
    def profile(self) -> tuple[Shape, Shape, Shape]:
        return self.min_shape, self.opt_shape, self.max_shape


class Check(_Part):
    """One comparison with the reference. It passes when `measured` is at most `limit`."""

    what: str
    metric: str
    measured: float
    limit: float


class Verification(_Part):
    status: Literal["passed", "inconclusive", "skipped"]
    engine_run: bool = Field(
        default=False, description="Whether the engine itself ran, on a GPU, when it was built."
    )
    network_run: bool = Field(
        default=False, description="Whether, in its place, the network that TensorRT compiled ran on the CPU."
    )
    batches: tuple[int, ...] = Field(default=(), description="The batch sizes that were compared.")
    ran_on: str | None = None
    samples: str | None = None
    detections: int | None = None
    checks: tuple[Check, ...] = ()
    notes: tuple[str, ...] = ()


class Quantization(_Part):
    """What calibration chose and measured. The scales are all that a rebuild needs."""

    agreement: float | None
    """With the FP32 model, simulated on the held-out images. `None` if it found nothing in them."""
    metric: str
    share: float
    """Of the model's multiply-adds, those in 8 bits."""
    sensitive_layers: tuple[str, ...]
    """Left in FP16 for accuracy, worst first."""
    unsuited_layers: tuple[str, ...]
    """Always in FP16: the head's last convolutions, and those that TensorRT has no 8-bit kernel for."""
    size: tuple[int, int]
    calibration_images: int
    held_out_images: int
    held_out_results: int
    """How many detections or classifications `agreement` rests on."""
    scales: dict[str, float]
    """Each 8-bit convolution, and its input's scale."""


class Patches(_Part):
    """The stage that runs tile by tile. The figures are trtbuild's own analysis, at the tuned-for shape."""

    grid: tuple[int, int]
    layers: int
    last_layer: str
    peak_bytes: int
    """Of activations, without the inputs and outputs."""
    whole_peak_bytes: int
    multiply_adds: int
    whole_multiply_adds: int


def objects_covered(options: BuildOptions, head: Head | None) -> int | None:
    if head is None or head.end_to_end or options.nms in ("none", "kernel"):
        return None
    return max((options.max_candidates or 0) // _CANDIDATES_OF_AN_OBJECT, 1)


class Manifest(_Part):
    format: int = 1
    trtbuild_version: str
    flavor: Flavor
    tensorrt_version: str
    targets: tuple[str, ...]
    plugins: tuple[str, ...]
    task: str
    """A key of `trtbuild.core.tasks.TASKS`."""
    options: BuiltOptions
    requested: dict[str, Any]
    """The options that were given, which a rebuild starts from."""
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    batched_inputs: tuple[str, ...]
    """The inputs whose first axis follows `max_batch`."""
    batchable: bool
    """Rows of a batch do not affect each other, so separate requests may share one."""
    names: tuple[str, ...]
    letterbox: Preprocess | None
    head: Head | None = None
    adapter: Adapter | None = None
    """How an ONNX detector's own outputs become the head plan's."""
    assumptions: tuple[str, ...]
    notes: tuple[str, ...]
    quantization: Quantization | None = None
    patches: Patches | None = None
    verification: Verification
    files: dict[str, StoredFile]
    self_check: StoredFile | None = None
    """The inputs and answers for the check at load. The first release allows no third entry in `files`."""
    head_plan: StoredFile | None = None
    """A second plan, which ends in the head's raw tensors. With `nms=kernel`, the only plan is that one."""
    head_outputs: tuple[TensorInfo, ...] | None = None
    """Of the head plan, if the bundle has one."""
    objects_covered: int | None = None
    """About how many objects the NMS in the plan has candidates for. `None` if it has no NMS."""
    _unknown_options: tuple[str, ...] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _allow_later_options(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """A later release may add options. Unknown keys elsewhere are ignored as they are."""
        if not isinstance(fields, dict) or not isinstance(stored := fields.get("options"), dict):
            return validate(fields)
        manifest = validate(fields)
        if "head" not in fields and manifest.letterbox:
            manifest = manifest.model_copy(update={"head": manifest._decoded_head()})
        if "objects_covered" not in fields:
            covered = objects_covered(manifest.options, manifest.head)
            manifest = manifest.model_copy(update={"objects_covered": covered})
        manifest._unknown_options = tuple(name for name in stored if name not in BuildOptions.model_fields)
        return manifest

    def _decoded_head(self) -> Head | None:
        """The first release stored no head, and its plans decode their own. A box's extra follows its label."""
        others = [y for y in self.outputs if y.name not in ("num_dets", "bboxes", "scores", "labels")]
        if len(others) == len(self.outputs):
            return None
        extra, shape = (others[0].name, others[0].shape[2:]) if others else (None, ())
        return Head(extra=extra, extra_shape=shape, end_to_end=self.options.iou == 1)

    @property
    def unknown_options(self) -> list[str]:
        """Those that a later release stored."""
        return sorted({*self._unknown_options, *self.requested} - BuildOptions.model_fields.keys())

    @property
    def plan_is_head(self) -> bool:
        """The only plan is the head plan, so `outputs` are the head's raw tensors."""
        return self.options.nms == "kernel"

    @property
    def infer_selects(self) -> bool:
        """`outputs` are detections, which `infer` gets from the head plan and the selection kernel."""
        return self.head_plan is not None and self.adapter is None

    @property
    def shares_batches(self) -> bool:
        """Requests for tensors can be joined and split along the first axis, which a head's `anchors` lack."""
        return self.batchable and not self.plan_is_head

    @property
    def is_onnx(self) -> bool:
        """Built from an ONNX model, which ONNX Runtime runs on the CPU."""
        return ONNX_SOURCE in self.files
