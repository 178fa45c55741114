"""One CUDA stream, and the few things the runtime does on it. Call with the GPU's context current."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from trtbuild.errors import DeviceError, InputError
from trtbuild.gpu import call, driver
from trtbuild.runtime.tensors import TensorLike, is_torch
from trtbuild_plugins.cuda import CudaError

_LEGACY_DEFAULT_STREAM = 1


def producer_of(tensor: TensorLike) -> Any:
    """The stream that writes a `__cuda_array_interface__` tensor. It may depend on the thread that asks."""
    if is_torch(tensor):  # torch's interface does not name its stream
        producer = sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream
    else:
        producer = tensor.__cuda_array_interface__.get("stream")
    return driver().CUstream(getattr(producer, "handle", producer) or _LEGACY_DEFAULT_STREAM)


class Event:
    """Follows the work that a stream has been given so far."""

    def __init__(self, stream: Any) -> None:
        self.handle = call("cuEventCreate", driver().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        weakref.finalize(self, driver().cuEventDestroy, self.handle).atexit = False
        call("cuEventRecord", self.handle, stream)


class Stream:
    def __init__(self) -> None:
        self._stream = call("cuStreamCreate", driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._event = call("cuEventCreate", driver().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self.handle = int(self._stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        """Between any two of device and pinned memory."""
        if size:
            call("cuMemcpyAsync", destination, source, size, self._stream)

    def copy_device_array(self, destination: int, tensor: TensorLike) -> None:
        """Copy a `__cuda_array_interface__` tensor, once the work that produces it is done."""
        interface = tensor.__cuda_array_interface__
        shape, itemsize = interface["shape"], np.dtype(interface["typestr"]).itemsize
        expected = itemsize
        for size, stride in reversed(list(zip(shape, interface.get("strides") or (), strict=False))):
            if size > 1 and stride != expected:
                raise InputError(
                    "The GPU tensor is not C-contiguous. Make a contiguous copy on the GPU first."
                )
            expected *= size
        call("cuEventRecord", self._event, producer_of(tensor))
        call("cuStreamWaitEvent", self._stream, self._event, 0)
        self.copy(destination, int(interface["data"][0]), int(np.prod(shape)) * itemsize)

    def wait_for(self, event: Event) -> None:
        call("cuStreamWaitEvent", self._stream, event.handle, 0)

    def capture(self, enqueue: Callable[[], None]) -> Any:
        """`enqueue`'s work as a CUDA graph, or `None` if it cannot be captured."""
        # Thread-local, so that other threads may go on allocating meanwhile.
        mode = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", self._stream, mode)
        captured = True
        try:
            enqueue()
        except (DeviceError, CudaError):
            captured = False
        finally:
            failed, graph = driver().cuStreamEndCapture(self._stream)
        if failed:
            return None
        try:
            return call("cuGraphInstantiate", graph, 0) if captured else None
        finally:
            driver().cuGraphDestroy(graph)

    def launch(self, graph: Any) -> None:
        call("cuGraphLaunch", graph, self._stream)

    def time(self, enqueue: Callable[[], None], runs: int) -> float:
        """Mean GPU seconds for `enqueue`'s work."""
        start, end = call("cuEventCreate", 0), call("cuEventCreate", 0)
        try:
            call("cuEventRecord", start, self._stream)
            for _ in range(runs):
                enqueue()
            call("cuEventRecord", end, self._stream)
            self.synchronize()
            return float(call("cuEventElapsedTime", start, end)) / 1000 / runs
        finally:
            driver().cuEventDestroy(start)
            driver().cuEventDestroy(end)

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self._stream)

    def close(self) -> None:
        driver().cuEventDestroy(self._event)
        driver().cuStreamDestroy(self._stream)
