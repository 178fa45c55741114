"""`Source`: what a build asks of a model, whatever it was read from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from numpy.typing import DTypeLike

from trtbuild.builder.compiler import Toolchain
from trtbuild.builder.compiler.network import Network
from trtbuild.builder.graph import Graph, Shape
from trtbuild.core.bundle.head import Head
from trtbuild.core.bundle.manifest import Manifest, Patches, Quantization, TensorInfo
from trtbuild.core.bundle.options import BuiltOptions
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.errors import InputError
from trtbuild.core.heads.format import Adapter
from trtbuild.core.tasks import TASKS

if TYPE_CHECKING:
    from trtbuild.builder.samples import Samples
    from trtbuild.builder.verification.run import EngineUnderTest


class Signature(NamedTuple):
    """What an engine takes and gives, as fields of its manifest."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    batchable: bool
    """Row i of each output depends on row i of the inputs alone."""
    patches: Patches | None = None
    head_outputs: tuple[TensorInfo, ...] | None = None
    """Of the head plan, if `Source.has_head_plan`."""
    head_inputs: tuple[TensorInfo, ...] | None = None
    """Where they are not `inputs`."""


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    task: str
    """A key of `TASKS`."""
    options: BuiltOptions
    """Resolved against the model. `settled` resolves the few that depend on the toolchain."""
    requested: dict[str, Any]
    defaults: dict[str, Any] = field(default_factory=dict)
    inputs: tuple[TensorInfo, ...]
    """The model's own. The engine's differ where the option `input` changes their form."""
    batched_inputs: tuple[str, ...]
    graph: Graph | None = None
    """`None` if TensorRT's parser reads the layers, and trtbuild does not."""
    letterbox: Preprocess | None = None
    """Only a model that takes images has one."""
    head: Head | None = None
    head_format: str | None = None
    adapter: Adapter | None = None
    quantization: Quantization | None = None
    assumptions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    @abstractmethod
    def node_count(self) -> int: ...

    @abstractmethod
    def largest_tensors(self) -> Iterator[tuple[Shape, DTypeLike]]: ...

    def settled(self, toolchain: Toolchain, old: Manifest | None, has_calibration: bool) -> Self:
        """With every option resolved. `old` is the manifest of the bundle being rebuilt."""
        return self

    @abstractmethod
    def check(self, toolchain: Toolchain) -> None:
        """Refuse, without building, what would otherwise be refused only during the build."""

    @property
    def needs_calibration(self) -> bool:
        return self.options.min_agreement is not None and self.quantization is None

    def calibrated(self, samples: "Samples") -> Self:
        return self

    @abstractmethod
    def signature(self) -> Signature:
        """This may run the model, so check any limit on its inputs first."""

    @abstractmethod
    def define(self, toolchain: Toolchain, *, head: bool = False) -> AbstractContextManager[Network]:
        """The network to compile. With `head`, the one that ends in `Signature.head_outputs`."""

    @property
    def has_head_plan(self) -> bool:
        return self.head is not None and self.requested.get("nms", "auto") in ("auto", "kernel")

    @abstractmethod
    def under_test(self, manifest: Manifest, samples: "Samples | None") -> "EngineUnderTest":
        """Its reference, and how a build is compared with that. This imports torch."""

    def with_fp32_layers(
        self, manifest: Manifest, under_test: "EngineUnderTest", toolchain: Toolchain
    ) -> Self | None:
        """With the layers that FP16 harms kept in FP32. `None` if there is none, or if they cannot be."""
        return None

    @abstractmethod
    def stored(self) -> tuple[str, bytes]:
        """The name and content of the file that a bundle keeps to rebuild from."""


def detector_task(extra: str | None) -> str:
    """The task whose boxes carry `extra`, such as keypoints."""
    return next(name for name, task in TASKS.items() if getattr(task, "extra", None) == (extra or ""))


def class_names(given: Sequence[Any] | None, width: int, task: str = "detect") -> tuple[str, ...] | None:
    """The names as text, or the classes' numbers if there are none. `None` for a task with no classes."""
    given, classes = TASKS[task].classes(given, width)
    if given is not None and len(given) != classes:
        raise InputError(f"names has {len(given)} entries, and the model has {classes} classes.")
    # A pickle can hold lone surrogates, which JSON cannot.
    return tuple(str(name).encode(errors="replace").decode() for name in given or range(classes)) or None
