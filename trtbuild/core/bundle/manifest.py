"""`manifest.json`: everything about a bundle that is not its plan or its weights."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, computed_field, model_validator

from trtbuild.core.bundle.head import Head
from trtbuild.core.bundle.older import upgraded
from trtbuild.core.bundle.options import BuildOptions, BuiltOptions, Flavor
from trtbuild.core.bundle.preprocess import Preprocess as Preprocess
from trtbuild.core.bundle.tensors import Shape
from trtbuild.core.heads.format import Adapter

FORMAT = 3
"""What this release writes. `older.py` reads the formats before it."""
PLAN, HEAD_PLAN, SELF_CHECK = "model.engine", "head.engine", "selfcheck.safetensors"
SOURCE, ONNX_SOURCE = "graph.safetensors", "model.onnx"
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
    size: tuple[int, int] | None
    calibration_images: int
    held_out_images: int
    held_out_results: int
    """How many detections, classifications or values `agreement` rests on."""
    scales: dict[str, float]
    """Each 8-bit layer, and its input's scale."""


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


class Trial(_Part):
    """A variant that tuning tried, on top of those before it that were faster."""

    name: str
    outcome: str
    milliseconds: float | None = None
    """At the opt shapes."""
    ratio: float | None = None
    """Of its time to the present plan's, as a mean over the shapes that were timed."""
    reason: str | None = None


class Tuning(_Part):
    gpu: str
    kept: tuple[str, ...]
    """The variants that are in the plan which `predict` runs."""
    ratio: float
    """Of that plan's time to the one's before this tuning."""
    trials: tuple[Trial, ...]


class Manifest(_Part):
    """What a bundle states about itself. Keys that a later release adds are ignored."""

    format: int = FORMAT
    """The one that it was written in."""
    trtbuild_version: str
    flavor: Flavor
    tensorrt_version: str
    targets: tuple[str, ...]
    plugins: tuple[str, ...]
    task: str
    """A key of `trtbuild.core.tasks.TASKS`."""
    options: BuiltOptions
    """As the build resolved them. A detector's thresholds here are each request's defaults."""
    requested: dict[str, Any]
    """The options that were given, which a rebuild starts from."""
    defaults: dict[str, Any] = {}
    """Those of the model's own tool, where they differ from the options' defaults. A rebuild keeps them."""
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    batched_inputs: tuple[str, ...]
    """The inputs whose first axis follows `max_batch`."""
    batchable: bool
    """Rows of a batch do not affect each other, so separate requests may share one."""
    names: tuple[str, ...]
    letterbox: Preprocess | None
    """How an image becomes the input. `None` if the model takes only tensors."""
    head: Head | None = None
    """What a detector's head plan gives the selection kernel."""
    head_format: str | None = None
    """For an ONNX model that takes images: a key of `trtbuild.core.heads.HEAD_FORMATS`."""
    adapter: Adapter | None = None
    """Where an ONNX detector's own outputs keep their boxes and scores."""
    assumptions: tuple[str, ...]
    notes: tuple[str, ...]
    quantization: Quantization | None = None
    patches: Patches | None = None
    tuning: Tuning | None = None
    verification: Verification
    files: dict[str, StoredFile]
    """Every file but the manifest itself, by name."""
    head_inputs: tuple[TensorInfo, ...] | None = None
    """Of the head plan, if `rect` lets it take smaller images than `inputs`."""
    head_outputs: tuple[TensorInfo, ...] | None = None
    """Of the head plan, if the bundle has one."""

    @model_validator(mode="before")
    @classmethod
    def _from_any_format(cls, fields: Any) -> Any:
        return upgraded(fields)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def head_plan(self) -> StoredFile | None:
        """A second plan, which ends in the head's raw tensors. With `nms=kernel`, the only plan is that one."""
        return self.files.get(HEAD_PLAN)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def self_check(self) -> StoredFile | None:
        """The inputs and answers for the check at load."""
        return self.files.get(SELF_CHECK)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def objects_covered(self) -> int | None:
        """About how many objects the NMS in the plan has candidates for. `None` if it has no NMS."""
        if not self.head or self.head.end_to_end or self.adapter or self.options.nms in ("none", "kernel"):
            return None
        return max((self.options.max_candidates or 0) // _CANDIDATES_OF_AN_OBJECT, 1)

    @property
    def padding(self) -> str | None:
        """What `predict` pads an image to, in words. `None` if it does not pad."""
        if not self.letterbox or self.letterbox.fit not in ("pad", "top_left"):
            return None
        size = "{}x{}".format(*self.letterbox.size)
        return (
            f"to the stride, within {size} (rect=true)"
            if self.options.rect
            else f"to all of {size} (rect=false)"
        )

    @property
    def unknown_options(self) -> list[str]:
        """Those that a later release was given."""
        return sorted(self.requested.keys() - BuildOptions.model_fields.keys())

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
