"""An execution slot: buffers, a stream, and a context and graphs for each input shape. It runs one batch at a time."""

import functools
import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.bundle.manifest import TensorInfo
from trtbuild.core.bundle.tensors import Shape
from trtbuild.core.errors import DeviceError, InputError
from trtbuild.runtime.device.buffers import Allocator, MemoryMeter, aligned
from trtbuild.runtime.device.gpu import Gpu, driver
from trtbuild.runtime.device.stream import Stream
from trtbuild.runtime.tensorrt.contexts import ContextFactory
from trtbuild.runtime.tensorrt.flavors import Toolkit, reasons
from trtbuild.runtime.tensors import DeviceArray, Joined, Outputs, Pinned, cuda_interface, to_host
from trtbuild.runtime.user_code import UserCode

# With `rect`, a size of 640 has 39 input shapes for each batch size. All are kept, unless they take much memory.
LEAST_BINDINGS, MOST_BINDINGS, MOST_BINDING_BYTES = 32, 256, 1 << 30
_log = logging.getLogger("trtbuild.runtime")


def _bytes(shape: Shape, dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def buffer_size(tensors: Sequence[TensorInfo]) -> int:
    return sum(aligned(_bytes(info.max_shape, info.dtype)) for info in tensors)


@dataclass(frozen=True)
class Buffer:
    """A tensor's place on the device, and its pinned twin."""

    address: int
    pinned_address: int
    staged: NDArray[Any]


@dataclass
class Binding:
    """A captured graph is valid only while its context keeps its shapes, so each shape has its own."""

    context: Any
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]
    memory: MemoryMeter
    """What the context and its graphs take."""
    runs: dict[str, Callable[[], None]] = field(default_factory=dict)
    graphs: dict[str, Any] = field(default_factory=dict)
    """Of those of `runs` that could be captured."""

    def forget(self, name: str) -> None:
        self.runs.pop(name, None)
        if name in self.graphs:
            driver().cuGraphExecDestroy(self.graphs.pop(name))


def _span(buffers: Sequence[Buffer]) -> int:
    return buffers[-1].address + buffers[-1].staged.nbytes - buffers[0].address


class ExecutionSlot:
    """Call it with the GPU's context current."""

    def __init__(
        self,
        kit: Toolkit,
        gpu: Gpu,
        contexts: ContextFactory,
        allocator: Allocator,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        graphs: bool,
        user_code: UserCode,
    ) -> None:
        self._kit, self._gpu, self._contexts, self._allocator = kit, gpu, contexts, allocator
        self._inputs, self._outputs, self._graphs, self._user_code = inputs, outputs, graphs, user_code
        size = buffer_size([*inputs, *outputs])
        self._on_device, self._pinned = allocator.device(size), allocator.pinned(size)
        self._scratch = allocator.device(contexts.scratch_size)
        self.stream = Stream()
        # TensorRT's own would block on the legacy stream, so any use of that would spoil a capture.
        self._aux_streams = [Stream() for _ in range(contexts.aux_streams)]
        self.bindings: OrderedDict[tuple[Shape, ...], Binding] = OrderedDict()

    def binding(self, shapes: tuple[Shape, ...]) -> Binding:
        if shapes not in self.bindings:
            held = sum(binding.memory.bytes for binding in self.bindings.values())
            if len(self.bindings) >= (LEAST_BINDINGS if held > MOST_BINDING_BYTES else MOST_BINDINGS):
                self._evict()
            memory = MemoryMeter()
            with memory, self._contexts.lock:  # the contexts share one runtime cache
                binding = self._bind(shapes, memory)
                self.enqueue(binding)  # the first run does set-up that cannot be captured
                self.stream.synchronize()
                self._contexts.save_cache()
            self.bindings[shapes] = binding
        self.bindings.move_to_end(shapes)
        return self.bindings[shapes]

    def captured(self, binding: Binding, name: str, enqueue: Callable[[], None]) -> Callable[[], None]:
        """`enqueue`, which runs the engine, as one launch. It is kept in `binding.runs` under `name`."""
        binding.forget(name)
        binding.runs[name] = enqueue
        if not self._graphs:
            return enqueue
        graph = None

        def try_again() -> None:
            self.captured(binding, name, enqueue)
            enqueue()

        with binding.memory, self._contexts.lock, self._user_code.held_back() as may_capture:
            if not may_capture:
                binding.runs[name] = try_again
                return enqueue
            if self._contexts.can_capture(binding.context, self.stream.handle):
                # Twice, because another thread's wait for the whole device spoils a capture.
                graph = self.stream.capture(enqueue) or self.stream.capture(enqueue)
        if graph is None:
            shapes = [buffer.staged.shape for buffer in binding.inputs.values()]
            _log.warning("The engine cannot be captured in a CUDA graph at %s, and runs without one", shapes)
        else:
            binding.graphs[name], binding.runs[name] = graph, functools.partial(self.stream.launch, graph)
        return binding.runs[name]

    def bare_run(self, binding: Binding) -> Callable[[], None]:
        """What launches the engine alone."""
        return binding.runs.get("engine") or self.captured(binding, "engine", lambda: self.enqueue(binding))

    def run(self, binding: Binding, launch: Callable[[], None], inputs: Mapping[str, Any]) -> None:
        """Upload the inputs, launch and wait."""
        try:
            for name, buffer in binding.inputs.items():
                if cuda_interface(tensor := inputs[name]):
                    self.stream.copy_device_array(buffer.address, tensor, f"The input {name}", self._gpu)
                else:
                    self._upload(buffer, tensor.parts if isinstance(tensor, Joined) else [tensor])
            launch()
        finally:
            self.stream.synchronize()

    def download(self, buffers: Sequence[Buffer]) -> None:
        """The buffers are neighbours, so one copy fetches all."""
        if buffers:
            self.stream.copy(buffers[0].pinned_address, buffers[0].address, _span(buffers))

    def read(self, buffers: Mapping[str, Buffer]) -> Outputs:
        """What the buffers hold on the device now."""
        self.download(list(buffers.values()))
        self.stream.synchronize()
        return {name: buffer.staged.copy() for name, buffer in buffers.items()}

    def infer(self, shapes: tuple[Shape, ...], inputs: Mapping[str, Any], on_device: bool) -> dict[str, Any]:
        binding = self.binding(shapes)
        engine = self.bare_run(binding)
        if on_device:
            self.run(binding, engine, inputs)
            return self.device_arrays(binding.outputs)

        def launch() -> None:
            engine()
            self.download(list(binding.outputs.values()))

        self.run(binding, launch, inputs)
        return {name: buffer.staged.copy() for name, buffer in binding.outputs.items()}

    def device_arrays(self, outputs: Mapping[str, Buffer | NDArray[Any]]) -> dict[str, Any]:
        """Copies that the caller keeps, of buffers or of C-contiguous arrays."""
        sources = {
            name: (y.staged, y.address) if isinstance(y, Buffer) else (y, y.ctypes.data)
            for name, y in outputs.items()
        }
        # Not from a pool: freeing waits for whatever still reads the block, on any of the caller's streams.
        block = self._allocator.device(sum(aligned(y.nbytes) for y, _ in sources.values()))
        arrays, address = {}, block.address
        for name, (y, source) in sources.items():
            self.stream.copy(address, source, y.nbytes)
            arrays[name] = DeviceArray(y.shape, y.dtype, address, block)
            address += aligned(y.nbytes)
        self.stream.synchronize()
        return arrays

    def close(self) -> None:
        while self.bindings:
            self._evict()
        for stream in (self.stream, *self._aux_streams):
            stream.close()

    def enqueue(self, binding: Binding) -> None:
        with self._kit.errors() as errors:
            if self._aux_streams:  # they hold for one run
                binding.context.set_aux_streams([stream.handle for stream in self._aux_streams])
            if not binding.context.execute_async_v3(self.stream.handle):
                raise DeviceError(f"The engine failed to run: {reasons(errors)}")

    def _upload(self, buffer: Buffer, parts: Sequence[Any]) -> None:
        """Pinned parts go as they are. The others are first copied to the buffer's pinned twin."""
        offset = sent = 0
        staged = buffer.staged.reshape(-1)
        for part in parts:
            if isinstance(part, Pinned) and part.flags.c_contiguous:
                self.stream.copy(buffer.address + sent, buffer.pinned_address + sent, offset - sent)
                self.stream.copy(buffer.address + offset, part.ctypes.data, part.nbytes)
                offset = sent = offset + part.nbytes
            else:
                array = to_host(part)
                np.copyto(staged[offset // staged.itemsize :][: array.size].reshape(array.shape), array)
                offset += array.size * staged.itemsize
        self.stream.copy(buffer.address + sent, buffer.pinned_address + sent, offset - sent)

    def _bind(self, shapes: tuple[Shape, ...], memory: MemoryMeter) -> Binding:
        with self._kit.errors() as errors:
            context = self._contexts.create()
            if context is None:
                raise DeviceError(f"TensorRT cannot run the plan on this GPU: {reasons(errors)}")
            context.set_device_memory(self._scratch.address, self._contexts.scratch_size)
            sizes = None
            if all(
                context.set_input_shape(x.name, shape) for x, shape in zip(self._inputs, shapes, strict=True)
            ):
                with suppress(RuntimeError, ValueError):  # two inputs with different batch sizes, say
                    sizes = [tuple(context.get_tensor_shape(y.name)) for y in self._outputs]
            if sizes is None or any(-1 in shape for shape in sizes):
                raise InputError(f"The input shapes {list(shapes)} do not fit together: {reasons(errors)}")
        for y, shape in zip(self._outputs, sizes, strict=True):
            if math.prod(shape) > math.prod(y.max_shape):  # an output need not grow with the inputs
                raise InputError(
                    f"{y.name} would have the shape {list(shape)}, and the engine has room for "
                    f"{list(y.max_shape)}. Build it with size or shapes set to these inputs."
                )
        buffers, offset = [], 0
        for info, shape in zip([*self._inputs, *self._outputs], [*shapes, *sizes], strict=True):
            staged = self._pinned[offset : offset + _bytes(shape, info.dtype)].view(info.dtype).reshape(shape)
            buffers.append(
                (
                    info.name,
                    Buffer(self._on_device.address + offset, self._pinned.ctypes.data + offset, staged),
                )
            )
            context.set_tensor_address(info.name, self._on_device.address + offset)
            offset += aligned(staged.nbytes)
        return Binding(context, dict(buffers[: len(shapes)]), dict(buffers[len(shapes) :]), memory)

    def _evict(self) -> None:
        _, binding = self.bindings.popitem(last=False)
        for name in list(binding.runs):
            binding.forget(name)
        binding.context = None  # after its graphs, and even if a traceback still holds the binding
