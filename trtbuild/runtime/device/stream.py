"""One CUDA stream, and the few things the runtime does on it. Call with the GPU's context current."""

import sys
import weakref
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from trtbuild.core.errors import DeviceError, InputError
from trtbuild.runtime.device.gpu import Gpu, call, driver
from trtbuild.runtime.tensors import DeviceArray, TensorLike, is_torch
from trtbuild_plugins.cuda import CudaError

_LEGACY_DEFAULT_STREAM = 1


class Event:
    """Follows the work that a stream has been given so far."""

    def __init__(self, stream: Any) -> None:
        self.handle = call("cuEventCreate", driver().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        weakref.finalize(self, driver().cuEventDestroy, self.handle).atexit = False
        call("cuEventRecord", self.handle, stream)


def legacy_stream_event() -> Event:
    """For another library that writes on that stream. Our captures do not block on it, so this spoils none."""
    return Event(driver().CUstream(_LEGACY_DEFAULT_STREAM))


def when_written(tensor: TensorLike, label: str, gpu: Gpu) -> Event | None:
    """What to wait for before reading a `__cuda_array_interface__` tensor. Ask on the thread that made it."""
    interface = tensor.__cuda_array_interface__
    if not all(interface["shape"]):
        return None
    # Another GPU's streams cannot be followed from here, and a kernel that read its memory would be a fatal error.
    ordinal = driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    failed, index = driver().cuPointerGetAttribute(ordinal, int(interface["data"][0]))
    if failed or index != gpu.index:
        where = "not in a GPU's memory" if failed else f"on cuda:{index}"
        raise InputError(f"{label} is {where}, and the model is on cuda:{gpu.index}. Copy it there.")
    if isinstance(tensor, DeviceArray):
        return None
    if is_torch(tensor):  # torch's interface does not name its stream
        producer = sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream
    else:
        producer = interface.get("stream")
    # PyCUDA names no stream, and writes on the legacy one.
    return Event(driver().CUstream(getattr(producer, "handle", producer) or _LEGACY_DEFAULT_STREAM))


def copy_and_wait(destination: int, source: int, size: int, after: Event | None = None) -> None:
    """In place of `cuMemcpy`, whose legacy stream spoils other threads' captures."""
    with closing(Stream()) as stream:
        stream.wait_for(after)
        stream.copy(destination, source, size)
        stream.synchronize()


class Stream:
    """It does not block on the legacy stream."""

    def __init__(self) -> None:
        self._stream = call("cuStreamCreate", driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.handle = int(self._stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        """Between any two of device and host memory."""
        if size:
            call("cuMemcpyAsync", destination, source, size, self._stream)

    def copy_device_array(self, destination: int, tensor: TensorLike, label: str, gpu: Gpu) -> None:
        """Copy a `__cuda_array_interface__` tensor, once the work that produces it is done."""
        interface = tensor.__cuda_array_interface__
        shape, itemsize = interface["shape"], np.dtype(interface["typestr"]).itemsize
        expected = itemsize
        for size, stride in reversed(list(zip(shape, interface.get("strides") or (), strict=False))):
            if size > 1 and stride != expected:
                raise InputError(f"{label} is not C-contiguous. Make a contiguous copy on the GPU first.")
            expected *= size
        self.wait_for(when_written(tensor, label, gpu))
        self.copy(destination, int(interface["data"][0]), int(np.prod(shape)) * itemsize)

    def wait_for(self, event: Event | None) -> None:
        if event:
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
        failed, executable = driver().cuGraphInstantiate(graph, 0) if captured else (True, None)
        driver().cuGraphDestroy(graph)
        return None if failed else executable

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
        driver().cuStreamDestroy(self._stream)
