"""Device and pinned memory, from the CUDA driver, torch or pycuda. Each block is freed when its object is dropped."""

import ctypes
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.errors import DeviceError, InputError
from trtbuild.runtime.device.gpu import Gpu, call, driver

_ALIGNMENT = 256


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


@dataclass(frozen=True)
class DeviceBlock:
    address: int
    owner: Any


class Allocator(Protocol):
    """Call it with the GPU's context current. With unified addressing, kernels reach pinned memory as it is."""

    def device(self, size: int) -> DeviceBlock: ...

    def pinned(self, size: int) -> NDArray[np.uint8]: ...

    def close(self) -> None: ...


@contextmanager
def outside_capture(gpu: Gpu) -> Iterator[None]:
    """For freeing. The garbage collector may do that in the middle of this thread's capture, which forbids it."""
    relaxed = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    with ExitStack() as stack, suppress(DeviceError):  # after a fatal error, nothing can be freed
        with suppress(DeviceError):
            stack.enter_context(gpu.current())
        _, mode = driver().cuThreadExchangeStreamCaptureMode(relaxed)
        if mode is not None:
            stack.callback(driver().cuThreadExchangeStreamCaptureMode, mode)
        yield


class MemoryMeter:
    """Adds up the GPU memory that the driver loses inside each `with`. TensorRT tells no other way."""

    _turn = threading.RLock()  # or loads that overlap would count each other's

    def __init__(self) -> None:
        self.bytes = 0

    def __enter__(self) -> None:
        self._turn.acquire()
        self._before = self._free()

    def __exit__(self, *_: object) -> None:
        self.bytes += max(self._before - self._free(), 0)
        self._turn.release()

    @staticmethod
    def _free() -> int:
        return int(driver().cuMemGetInfo()[1] or 0)


class DriverAllocator:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def device(self, size: int) -> DeviceBlock:
        block = DeviceBlock(self._allocate("cuMemAlloc", size, "on the GPU"), None)
        weakref.finalize(block, self._free, "cuMemFree", block.address).atexit = False
        return block

    def pinned(self, size: int) -> NDArray[np.uint8]:
        address = self._allocate("cuMemAllocHost", size, "of pinned memory")
        memory = (ctypes.c_uint8 * max(size, 1)).from_address(address)  # every view keeps this alive
        weakref.finalize(memory, self._free, "cuMemFreeHost", address).atexit = False
        return np.frombuffer(memoryview(memory), np.uint8)

    def close(self) -> None:
        """The driver keeps no pool."""

    def _allocate(self, function: str, size: int, where: str) -> int:
        try:
            return int(call(function, max(size, 1)))
        except DeviceError as error:
            raise DeviceError(f"Cannot allocate {size / 2**20:.1f} MiB {where}: {error}") from error

    def _free(self, function: str, address: int) -> None:
        with outside_capture(self._gpu):
            call(function, address)


class BlockPool:
    """Reuses dropped device blocks, because allocating and freeing are slow and wait for the whole GPU.

    Hold a block until the work that uses it is done. It takes no lock: a block may be dropped on any thread.
    """

    def __init__(self, allocator: Allocator, most_idle_bytes: int) -> None:
        self._allocator, self._most_idle_bytes = allocator, most_idle_bytes
        self._idle: defaultdict[int, list[DeviceBlock]] = defaultdict(list)

    def device(self, size: int) -> DeviceBlock:
        size = 1 << (size - 1).bit_length()
        try:
            block = self._idle[size].pop()
        except IndexError:
            block = self._allocate(size)
        lent = DeviceBlock(block.address, None)
        weakref.finalize(lent, self._take_back, size, block).atexit = False
        return lent

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._idle.copy().items())

    def clear(self) -> None:
        self._idle = defaultdict(list)

    def _allocate(self, size: int) -> DeviceBlock:
        with suppress(DeviceError):
            return self._allocator.device(size)
        self.clear()  # idle blocks of other sizes may be what fills the GPU
        return self._allocator.device(size)

    def _take_back(self, size: int, block: DeviceBlock) -> None:
        if self.idle_bytes + size <= self._most_idle_bytes:
            self._idle[size].append(block)


class TorchAllocator:
    def __init__(self, gpu: Gpu) -> None:
        import torch

        if not torch.cuda.is_available():
            raise DeviceError(
                f"torch {torch.__version__} cannot use the GPU. Install a CUDA build of torch that suits the "
                "driver, or use buffers=auto."
            )
        self._torch, self._index = torch, gpu.index

    def device(self, size: int) -> DeviceBlock:
        try:
            block = self._torch.empty(max(size, 1), dtype=self._torch.uint8, device=f"cuda:{self._index}")
        except RuntimeError as error:
            raise DeviceError(f"Cannot allocate {size >> 20} MiB on the GPU: {error}") from error
        # torch may hand out a block that work queued on its own stream still uses.
        self._torch.cuda.current_stream(self._index).synchronize()
        return DeviceBlock(block.data_ptr(), block)

    def pinned(self, size: int) -> NDArray[np.uint8]:
        with self._torch.cuda.device(self._index):
            return self._torch.empty(max(size, 1), dtype=self._torch.uint8, pin_memory=True).numpy()

    def close(self) -> None:
        self._torch.cuda.empty_cache()


class PycudaAllocator:
    def __init__(self, gpu: Gpu) -> None:
        try:
            import pycuda.driver
        except ImportError as error:
            raise DeviceError(f"pycuda does not import ({error}). Install the pycuda extra.") from error
        self._cuda = pycuda.driver
        self._cuda.init()
        self._context = self._cuda.Device(gpu.index).retain_primary_context()

    def device(self, size: int) -> DeviceBlock:
        block = self._in_context(self._cuda.mem_alloc, max(size, 1))
        return DeviceBlock(int(block), block)

    def pinned(self, size: int) -> NDArray[np.uint8]:
        block: NDArray[np.uint8] = self._in_context(self._cuda.pagelocked_empty, max(size, 1), np.uint8)
        return block

    def close(self) -> None:
        """pycuda keeps no pool."""

    def _in_context(self, allocate: Any, *arguments: Any) -> Any:
        self._context.push()  # pycuda tracks its own stack of contexts
        try:
            return allocate(*arguments)
        except self._cuda.Error as error:
            raise DeviceError(f"Cannot allocate {arguments[0] >> 20} MiB: {error}") from error
        finally:
            self._context.pop()


def make_allocator(buffers: str, gpu: Gpu) -> Allocator:
    kinds: dict[str, Callable[[Gpu], Allocator]] = {
        "auto": DriverAllocator,
        "torch": TorchAllocator,
        "pycuda": PycudaAllocator,
    }
    if buffers not in kinds:
        raise InputError(f"Unknown buffers {buffers!r}: use auto, torch or pycuda.")
    return kinds[buffers](gpu)
