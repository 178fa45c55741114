"""One set of buffers with its own stream, and a CUDA graph for each input shape. One thread uses it at a time."""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.bundle.manifest import TensorInfo
from trtbuild.compiler.caches import ContextFactory
from trtbuild.compiler.flavors import Toolkit, reasons
from trtbuild.errors import DeviceError, InputError
from trtbuild.gpu import driver
from trtbuild.graph import Shape
from trtbuild.runtime.buffers import Allocator, DeviceBlock
from trtbuild.runtime.stream import Stream
from trtbuild.runtime.tensors import cuda_interface, to_host

MAX_CUDA_GRAPHS = 32
_ALIGNMENT = 256
_UPLOAD_PIECE = 1 << 19
_log = logging.getLogger("trtbuild.runtime")


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _bytes(shape: Shape, dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def buffer_size(tensors: Sequence[TensorInfo]) -> int:
    return sum(_aligned(_bytes(info.max_shape, info.dtype)) for info in tensors)


@dataclass(frozen=True)
class Slot:
    """A tensor's place on the device, and its pinned twin."""

    address: int
    pinned_address: int
    staged: NDArray[Any]


@dataclass
class Binding:
    """A captured graph is valid only while its context keeps its shapes, so each shape has its own."""

    context: Any
    inputs: dict[str, Slot]
    outputs: dict[str, Slot]
    graph: Any = None


class Lane:
    """Call it with the GPU's context current."""

    def __init__(
        self,
        kit: Toolkit,
        contexts: ContextFactory,
        allocator: Allocator,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
    ) -> None:
        self._kit, self._contexts, self._allocator = kit, contexts, allocator
        self._inputs, self._outputs = inputs, outputs
        size = buffer_size([*inputs, *outputs])
        self._on_device, self._pinned = allocator.device(size), allocator.pinned(size)
        self._scratch = allocator.device(contexts.scratch_size)
        self._arena: tuple[DeviceBlock, NDArray[np.uint8]] | None = None
        self.stream = Stream()
        self.bindings: OrderedDict[tuple[Shape, ...], Binding] = OrderedDict()

    def binding(self, shapes: tuple[Shape, ...]) -> Binding:
        if shapes not in self.bindings:
            if len(self.bindings) >= MAX_CUDA_GRAPHS:
                self._evict()
            with self._contexts.lock:  # the contexts share one runtime cache
                binding = self._bind(shapes)
                self._enqueue(binding.context)  # the first run does set-up that cannot be captured
                self.stream.synchronize()
                binding.graph = self.stream.capture(lambda: self._enqueue(binding.context))
                self._contexts.save_cache()
            if binding.graph is None:
                _log.warning(
                    "The engine cannot be captured in a CUDA graph at %s, and runs without one", shapes
                )
            self.bindings[shapes] = binding
        self.bindings.move_to_end(shapes)
        return self.bindings[shapes]

    def upload(self, slot: Slot, tensor: Any) -> None:
        if cuda_interface(tensor):
            self.stream.copy_device_array(slot.address, tensor)
        else:
            np.copyto(slot.staged, to_host(tensor))
            self.stream.copy(slot.address, slot.pinned_address, slot.staged.nbytes)

    def upload_pictures(self, pictures: Sequence[NDArray[np.uint8]]) -> list[int]:
        """Their addresses on the device. The space for them grows to the largest batch seen."""
        needed = sum(_aligned(picture.nbytes) for picture in pictures)
        if self._arena is None or len(self._arena[1]) < needed:
            self._arena = self._allocator.device(2 * needed), self._allocator.pinned(2 * needed)
        (block, pinned), offset, addresses = self._arena, 0, []
        pinned_address = pinned.ctypes.data
        for picture in pictures:
            addresses.append(block.address + offset)
            flat = picture.reshape(-1)
            for start in range(0, flat.size, _UPLOAD_PIECE):  # one piece travels while the next is staged
                piece, at = flat[start : start + _UPLOAD_PIECE], offset + start
                pinned[at : at + piece.size] = piece
                self.stream.copy(block.address + at, pinned_address + at, piece.size)
            offset += _aligned(flat.size)
        return addresses

    def run(self, binding: Binding) -> None:
        if binding.graph is None:
            self._enqueue(binding.context)
        else:
            self.stream.launch(binding.graph)

    def infer(
        self, shapes: tuple[Shape, ...], fill_inputs: Callable[[Binding], None]
    ) -> dict[str, NDArray[Any]]:
        binding = self.binding(shapes)
        try:
            fill_inputs(binding)
            self.run(binding)
            slots = list(binding.outputs.values())
            first, last = slots[0], slots[-1]  # they lie together, so one copy fetches all
            self.stream.copy(
                first.pinned_address, first.address, last.address + last.staged.nbytes - first.address
            )
        finally:
            self.stream.synchronize()
        return {name: slot.staged.copy() for name, slot in binding.outputs.items()}

    def close(self) -> None:
        while self.bindings:
            self._evict()
        self.stream.close()

    def _enqueue(self, context: Any) -> None:
        with self._kit.errors() as errors:
            if not context.execute_async_v3(self.stream.handle):
                raise DeviceError(f"The engine failed to run: {reasons(errors)}")

    def _bind(self, shapes: tuple[Shape, ...]) -> Binding:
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
        slots, offset = [], 0
        for info, shape in zip([*self._inputs, *self._outputs], [*shapes, *sizes], strict=True):
            staged = self._pinned[offset : offset + _bytes(shape, info.dtype)].view(info.dtype).reshape(shape)
            slots.append(
                (info.name, Slot(self._on_device.address + offset, self._pinned.ctypes.data + offset, staged))
            )
            context.set_tensor_address(info.name, self._on_device.address + offset)
            offset += _aligned(staged.nbytes)
        return Binding(context, dict(slots[: len(shapes)]), dict(slots[len(shapes) :]))

    def _evict(self) -> None:
        _, binding = self.bindings.popitem(last=False)
        if binding.graph is not None:
            driver().cuGraphExecDestroy(binding.graph)
