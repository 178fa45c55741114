"""`Export`: what another runtime needs of a plan, and the files that it loads."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from trtbuild.builder.exports.common import REVERIFY, caveats, unloadable
from trtbuild.builder.graph import Graph, Value
from trtbuild.builder.passes.detection import default_candidates
from trtbuild.core.bundle.files import Bundle
from trtbuild.core.bundle.head import HEAD_TENSORS
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.errors import InputError
from trtbuild.core.tasks.task import Array
from trtbuild.runtime.selfcheck.compare import Outputs

INPUT = "images"
_NO_DETECTION = "No sample had a detection. The export command's --calibration takes images of your objects."


class Export(ABC):
    """Unless a bundle's own plan suits, the bundle is rebuilt to hold a further one: its head plan and a `tail`."""

    name: ClassVar[str]
    runtime: ClassVar[str]

    @property
    def plan_file(self) -> str:
        """That further plan's name in the rebuilt bundle."""
        return f"{self.name}.plan"

    def check(self, manifest: Manifest, how_to_rebuild: str) -> None:
        """What no rebuild would mend is refused first."""
        preprocess = manifest.letterbox
        if preprocess and not manifest.is_onnx:  # the rebuild gives it the plain input
            preprocess = preprocess.plain()
        if obstacle := self._obstacle(manifest, preprocess):
            raise InputError(f"{self.runtime} cannot use this model. {obstacle}")
        if cause := unloadable(manifest, self.runtime):
            raise InputError(f"{cause}. {how_to_rebuild}")

    def plan_in(self, bundle: Bundle) -> bytes | None:
        """`None` if it takes a rebuild."""
        if self.plan_file in bundle.manifest.files:
            return bundle.files().get(self.plan_file)
        return bundle.plan if self._suits(bundle.manifest) else None

    def rebuild_options(self, manifest: Manifest) -> dict[str, Any]:
        options = {"flavor": "tensorrt", "target": manifest.targets[0], **self._shape_options(manifest)}
        options |= {"nms": "kernel"} if manifest.head else {}
        return options if manifest.is_onnx else options | {"input": "float32", "plugins": "off"}

    def notes(self, original: Manifest, exported: Manifest) -> list[str]:
        found_nothing = self.plan_file in exported.files and exported.verification.detections == 0
        general = caveats(exported, self.runtime, _NO_DETECTION if found_nothing else REVERIFY)
        return [*general, *self._differences(original, exported)]

    @abstractmethod
    def _obstacle(self, manifest: Manifest, preprocess: Preprocess | None) -> str:
        """Why the runtime would give a wrong answer, or nothing."""

    def _suits(self, manifest: Manifest) -> bool:
        return False

    @abstractmethod
    def _shape_options(self, manifest: Manifest) -> dict[str, Any]: ...

    @abstractmethod
    def _differences(self, original: Manifest, exported: Manifest) -> Iterator[str]:
        """Where the runtime's answers will not be those of `predict`."""

    @abstractmethod
    def tail(self, g: Graph, manifest: Manifest) -> dict[str, Value]:
        """The plan's outputs, in order. The inputs of `g` are the rebuilt bundle's outputs."""

    @abstractmethod
    def read(self, manifest: Manifest, outputs: Outputs) -> Outputs:
        """What the runtime makes of those outputs, under the names that verification compares."""

    def dense_pairs(
        self, manifest: Manifest, outputs: Outputs, head: Outputs
    ) -> Iterator[tuple[str, Array, Array]]:
        """The values that `read` leaves out, each with what the head plan's outputs say that it should be."""
        yield from ()

    @abstractmethod
    def files(self, manifest: Manifest, plan: bytes) -> Mapping[str, bytes]:
        """By name. The one that a runtime is pointed at comes last."""


def head_node(g: Graph, manifest: Manifest) -> tuple[list[Value], dict[str, Any]]:
    """The inputs and attributes that a `detect` node would have after the head plan."""
    head, options = manifest.head, manifest.options
    assert head is not None
    assert options.size is not None
    usual = default_candidates(options.conf, options.max_det, math.prod(options.size), options.max_batch)
    attrs = options.model_dump(include={"conf", "iou", "max_det", "agnostic", "multi_label"})
    attrs["max_candidates"] = options.max_candidates or (options.max_det if head.end_to_end else usual)
    attrs |= {"extra": head.extra, "direct": head.direct, "decoded": head.boxes == "corners"}
    return [g.inputs[name] for name in HEAD_TENSORS if name in g.inputs], attrs
