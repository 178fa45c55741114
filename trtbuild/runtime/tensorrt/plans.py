"""A bundle's plans on one GPU. The head plan, if there is one, serves images and `infer` alike."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from trtbuild.core.bundle.files import Bundle
from trtbuild.core.errors import DeviceError
from trtbuild.core.tasks import gives_results
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.tensorrt.calls import SelectingCall, WholeCall
from trtbuild.runtime.tensorrt.engine import LANES, EngineExecutor
from trtbuild.runtime.tensorrt.flavors import Toolkit
from trtbuild.runtime.tensorrt.slot import Lane
from trtbuild.runtime.tensors import TensorLike


class Plans:
    def __init__(
        self, bundle: Bundle, kit: Toolkit, gpu: Gpu, buffers: str = "auto", graphs: bool = True
    ) -> None:
        manifest = self._manifest = bundle.manifest

        def opener(plan: bytes, outputs: Any) -> Callable[[], EngineExecutor]:
            return functools.partial(
                EngineExecutor, plan, kit, gpu, manifest.inputs, outputs, buffers, graphs
            )

        self.selects = manifest.head_outputs is not None
        self.for_images = opener(bundle.head_plan or bundle.plan, manifest.head_outputs or manifest.outputs)()
        self.open_second = None
        """For an ONNX detector, whose `infer` gives the file's own outputs. The head plan lacks those."""
        if manifest.adapter and manifest.head_plan:
            self.open_second = opener(bundle.plan, manifest.outputs)
        self._second: EngineExecutor | None = None
        self.gpu, self.device, self._opening = gpu, self.for_images.device, threading.Lock()
        self._closed = False
        self._call_kind = SelectingCall if self.selects else WholeCall
        self._calls: dict[Lane, WholeCall] = {}

    @property
    def for_tensors(self) -> EngineExecutor:
        if self.open_second is None:
            return self.for_images
        with self._opening:
            if self._closed:
                raise DeviceError("The model is closed.")
            self._second = self._second or self.open_second()
            return self._second

    @property
    def memory_bytes(self) -> int:
        """With every lane in use."""
        manifest = self._manifest
        around = (
            self._call_kind.device_bytes(manifest) if manifest.letterbox and gives_results(manifest) else 0
        )
        return LANES * around + sum(x.memory_bytes for x in (self.for_images, self._second) if x)

    def infer(self, inputs: Mapping[str, TensorLike], on_device: bool = False) -> dict[str, Any]:
        if not self._manifest.infer_selects:
            return self.for_tensors.infer(inputs, on_device)
        return self.for_images.infer(inputs, on_device, lambda lane, *rest: self.call_of(lane).infer(*rest))

    def prepare_infer(self, lane: Lane, shapes: Any) -> None:
        """On one of `for_tensors`' lanes, compile and capture what `infer` runs at these shapes."""
        if self._manifest.infer_selects:
            self.call_of(lane).prepare_infer(shapes)
        else:
            lane.bare_run(lane.binding(shapes))

    def call_of(self, lane: Lane) -> Any:
        """The `WholeCall` of one of `for_images`' lanes, which the caller holds."""
        if (call := self._calls.get(lane)) is None:
            call = self._calls[lane] = self._call_kind(lane, self.for_images.allocator, self._manifest)
        return call

    def close(self) -> None:
        """Waits for the calls that are running."""
        with self._opening:
            self._closed = True
        try:
            if self._second:
                self._second.close()
        finally:
            self.for_images.close(self._calls.clear)
