"""A bundle's plans on one GPU. Images use the head plan, if there is one. The other waits until `infer` needs it."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from trtbuild.bundle.files import Bundle
from trtbuild.compiler.flavors import Toolkit
from trtbuild.errors import DeviceError
from trtbuild.gpu import Gpu
from trtbuild.runtime.engine import LANES, EngineExecutor
from trtbuild.runtime.lane import Lane
from trtbuild.runtime.tensors import TensorLike
from trtbuild.runtime.whole_call import SelectingCall, WholeCall
from trtbuild.tasks import gives_results


class Plans:
    def __init__(self, bundle: Bundle, kit: Toolkit, gpu: Gpu, buffers: str = "auto") -> None:
        manifest = self._manifest = bundle.manifest
        self._open: Callable[[], EngineExecutor] | None = functools.partial(
            EngineExecutor, bundle.plan, kit, gpu, manifest.inputs, manifest.outputs, buffers
        )
        self._for_tensors: EngineExecutor | None = None
        self.selects = manifest.head_outputs is not None
        if self.selects and not manifest.plan_is_head:
            plan, outputs = bundle.head_plan, manifest.head_outputs
            assert plan is not None and outputs is not None
            self.for_images = EngineExecutor(plan, kit, gpu, manifest.inputs, outputs, buffers)
        else:
            self.for_images = self._for_tensors = self._open()
            self._open = None  # it holds the plan's bytes
        self.gpu, self.device, self._opening = gpu, self.for_images.device, threading.Lock()
        self._call_kind = SelectingCall if self.selects else WholeCall
        self._calls: dict[Lane, WholeCall] = {}

    @property
    def has_one_plan(self) -> bool:
        return self._for_tensors is self.for_images

    @property
    def for_tensors(self) -> EngineExecutor:
        with self._opening:
            if self._for_tensors is None:
                if self._open is None:
                    raise DeviceError("The model is closed.")
                self._for_tensors, self._open = self._open(), None
            return self._for_tensors

    @property
    def memory_bytes(self) -> int:
        """With every lane in use. It grows when the second plan is loaded."""
        manifest = self._manifest
        around = (
            self._call_kind.device_bytes(manifest) if manifest.letterbox and gives_results(manifest) else 0
        )
        return LANES * around + sum(x.memory_bytes for x in {self.for_images, self._for_tensors} if x)

    def infer(self, inputs: Mapping[str, TensorLike], on_device: bool = False) -> dict[str, Any]:
        return self.for_tensors.infer(inputs, on_device)

    def call_of(self, lane: Lane) -> Any:
        """The `WholeCall` of one of `for_images`' lanes, which the caller holds."""
        if (call := self._calls.get(lane)) is None:
            call = self._calls[lane] = self._call_kind(lane, self.for_images.allocator, self._manifest)
        return call

    def close(self) -> None:
        """Waits for the calls that are running."""
        with self._opening:
            self._open = None
        try:
            if self._for_tensors and not self.has_one_plan:
                self._for_tensors.close()
        finally:
            self.for_images.close(self._calls.clear)
