"""Run a TensorRT plan. It is deserialised once, and has two slots, so one call's copies overlap another's compute."""

import functools
import hashlib
import logging
import queue
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from trtbuild.core.bundle.manifest import TensorInfo
from trtbuild.core.bundle.tensors import Shape
from trtbuild.core.errors import DeviceError
from trtbuild.runtime.device.buffers import MemoryMeter, make_allocator, outside_capture
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.tensorrt.contexts import ContextFactory
from trtbuild.runtime.tensorrt.flavors import Toolkit, reasons
from trtbuild.runtime.tensorrt.slot import ExecutionSlot, buffer_size
from trtbuild.runtime.tensors import TensorLike, is_torch, shape_and_dtype
from trtbuild.runtime.user_code import UserCode
from trtbuild_plugins.cuda import CudaError

SLOTS = 2
_T = TypeVar("_T")
_OTHER_MODEL = "different models of devices"
"""In TensorRT's warning about a plan that was built for one model of GPU alone."""


class Engine:
    def __init__(
        self,
        plan: bytes,
        kit: Toolkit,
        gpu: Gpu,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        buffers: str = "auto",
        graphs: bool = True,
        user_code: UserCode | None = None,
    ) -> None:
        self.device, self.gpu, self._inputs = f"cuda:{gpu.index}", gpu, inputs
        weights = MemoryMeter()
        with gpu.current():
            self.allocator = make_allocator(buffers, gpu)
            with weights, kit.errors() as errors, kit.errors(logging.WARNING) as warnings:
                runtime = [kit.trt.Runtime(kit.logger)]
                if (engine := runtime[0].deserialize_cuda_engine(plan)) is None:
                    raise DeviceError(
                        f"{kit.flavor} {kit.version} cannot load the plan on {gpu.name}: {reasons(errors)}"
                    )
            self.tensor_names = list(map(engine.get_tensor_name, range(engine.num_io_tensors)))
            contexts = ContextFactory(kit, engine, f"{hashlib.sha256(plan).hexdigest()[:32]}-{gpu.target}")
            del engine  # so that `contexts` decides when it goes
            self.slots: list[ExecutionSlot] = []
            self._destroy = weakref.finalize(self, _destroy, gpu, self.slots, contexts, runtime)
            self._destroy.atexit = False
            self._new_slot: Any = functools.partial(
                ExecutionSlot,
                kit,
                gpu,
                contexts,
                self.allocator,
                inputs,
                outputs,
                graphs,
                user_code or UserCode(),
            )
            self.slots.append(self._new_slot())
        self.is_for_another_model = any(_OTHER_MODEL in warning for warning in warnings)
        slot_bytes = contexts.scratch_size + buffer_size([*inputs, *outputs])
        self._fixed_bytes = max(len(plan), weights.bytes) + SLOTS * slot_bytes
        self._closing = threading.Lock()
        # Last in, first out: a caller with one thread never pays for the second slot.
        self._idle: list[ExecutionSlot | None] = [*[None] * (SLOTS - 1), *self.slots]
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()  # a semaphore, but written in C
        for _ in range(SLOTS):
            self._turns.put(None)

    @property
    def memory_bytes(self) -> int:
        """With every slot in use. It grows with each execution context and graph."""
        return self._fixed_bytes + sum(
            x.memory.bytes for slot in self.slots for x in [*slot.bindings.values()]
        )

    def infer(
        self,
        inputs: Mapping[str, TensorLike],
        on_device: bool = False,
        run: Callable[..., dict[str, Any]] = ExecutionSlot.infer,
    ) -> dict[str, Any]:
        tensors = {name: x.detach().contiguous() if is_torch(x) else x for name, x in inputs.items()}
        shapes = tuple(shape_and_dtype(tensors[info.name])[0] for info in self._inputs)
        return self.on_a_slot(run, shapes, tensors, on_device)

    def time_engine(self, shapes: Sequence[Shape], runs: int) -> float:
        """GPU seconds for one run of the bare engine, on whatever the last call left in its inputs."""

        def timed(slot: ExecutionSlot) -> float:
            return slot.stream.time(slot.bare_run(slot.binding(tuple(shapes))), runs)

        return self.on_a_slot(timed)

    def on_a_slot(self, work: Callable[..., _T], *arguments: Any) -> _T:
        """`work(slot, *arguments)`, once a slot is free, with the GPU's context current."""
        self._turns.get()
        slot = self._idle.pop()
        try:
            with self.gpu.current():
                if (new_slot := self._new_slot) is None:
                    raise DeviceError("The model is closed.")
                if slot is None:
                    self.slots.append(slot := new_slot())
                return work(slot, *arguments)
        except CudaError as error:
            raise DeviceError(f"The kernels around the engine failed: {error}") from error
        finally:
            self._idle.append(slot)
            self._turns.put(None)

    def on_every_slot(self, work: Callable[[ExecutionSlot], object]) -> None:
        """For warming up. Each slot is held until the others are done."""

        def hold(slot: ExecutionSlot, others: int) -> None:
            work(slot)
            if others:
                self.on_a_slot(hold, others - 1)

        with self._closing:  # two callers that each held one slot would wait for each other
            self.on_a_slot(hold, SLOTS - 1)

    def close(self, drop_others: Callable[[], None] | None = None) -> None:
        """Waits for the calls that are running. Then `drop_others` drops what else the allocator gave."""
        with self._closing:
            self._new_slot = None
            for _ in range(SLOTS):
                self._turns.get()
            try:
                self._idle = [None] * SLOTS
                self._destroy()
                with self.gpu.current():
                    if drop_others:
                        drop_others()
                    self.allocator.close()
            finally:
                for _ in range(SLOTS):
                    self._turns.put(None)


def _destroy(gpu: Gpu, slots: list[ExecutionSlot], contexts: ContextFactory, runtime: list[Any]) -> None:
    """In the order that TensorRT requires, whether the engine was closed or dropped."""
    with outside_capture(gpu):
        while slots:
            slots.pop().close()
        contexts.close()
        runtime.clear()
