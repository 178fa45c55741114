"""Run a TensorRT plan. It is deserialised once, and has two lanes, so one call's copies overlap another's compute."""

import functools
import hashlib
import logging
import queue
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

from trtbuild.builder.compiler import Toolchain
from trtbuild.builder.compiler.caches import ContextFactory
from trtbuild.builder.graph import Graph
from trtbuild.core.bundle.manifest import TensorInfo
from trtbuild.core.bundle.tensors import Shape
from trtbuild.core.errors import DeviceError
from trtbuild.runtime.device.buffers import MemoryMeter, make_allocator, outside_capture
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.tensorrt.flavors import Toolkit, reasons
from trtbuild.runtime.tensorrt.slot import Lane, buffer_size
from trtbuild.runtime.tensors import TensorLike, is_torch, shape_and_dtype
from trtbuild_plugins.cuda import CudaError

LANES = 2
_T = TypeVar("_T")
_OTHER_MODEL = "different models of devices"
"""In TensorRT's warning about a plan that was built for one model of GPU alone."""


class EngineExecutor:
    def __init__(
        self,
        plan: bytes,
        kit: Toolkit,
        gpu: Gpu,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        buffers: str = "auto",
        graphs: bool = True,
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
            contexts = ContextFactory(kit, engine, f"{hashlib.sha256(plan).hexdigest()[:32]}-{gpu.target}")
            del engine  # so that `contexts` decides when it goes
            self.lanes: list[Lane] = []
            self._destroy = weakref.finalize(self, _destroy, gpu, self.lanes, contexts, runtime)
            self._destroy.atexit = False
            self._new_lane: Any = functools.partial(
                Lane, kit, gpu, contexts, self.allocator, inputs, outputs, graphs
            )
            self.lanes.append(self._new_lane())
        self.is_for_another_model = any(_OTHER_MODEL in warning for warning in warnings)
        lane_bytes = contexts.scratch_size + buffer_size([*inputs, *outputs])
        self._fixed_bytes = max(len(plan), weights.bytes) + LANES * lane_bytes
        self._closing = threading.Lock()
        # Last in, first out: a caller with one thread never pays for the second lane.
        self._idle: list[Lane | None] = [*[None] * (LANES - 1), *self.lanes]
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()  # a semaphore, but written in C
        for _ in range(LANES):
            self._turns.put(None)

    @classmethod
    def for_graph(cls, graph: Graph, plan: bytes, toolchain: Toolchain) -> Self:
        assert toolchain.gpu is not None
        inputs, outputs = (
            [TensorInfo.of(*item) for item in side.items()] for side in (graph.inputs, graph.outputs)
        )
        return cls(plan, toolchain.kit, toolchain.gpu, inputs, outputs)

    @property
    def memory_bytes(self) -> int:
        """With every lane in use. It grows with each execution context and graph."""
        return self._fixed_bytes + sum(
            x.memory.bytes for lane in self.lanes for x in [*lane.bindings.values()]
        )

    def infer(
        self,
        inputs: Mapping[str, TensorLike],
        on_device: bool = False,
        run: Callable[..., dict[str, Any]] = Lane.infer,
    ) -> dict[str, Any]:
        tensors = {name: x.detach().contiguous() if is_torch(x) else x for name, x in inputs.items()}
        shapes = tuple(shape_and_dtype(tensors[info.name])[0] for info in self._inputs)
        return self.on_a_lane(run, shapes, tensors, on_device)

    def time_engine(self, shapes: Sequence[Shape], runs: int) -> float:
        """GPU seconds for one run of the bare engine, on whatever the last call left in its inputs."""

        def timed(lane: Lane) -> float:
            return lane.stream.time(lane.bare_run(lane.binding(tuple(shapes))), runs)

        return self.on_a_lane(timed)

    def on_a_lane(self, work: Callable[..., _T], *arguments: Any) -> _T:
        """`work(lane, *arguments)`, once a lane is free, with the GPU's context current."""
        self._turns.get()
        lane = self._idle.pop()
        try:
            with self.gpu.current():
                if (new_lane := self._new_lane) is None:
                    raise DeviceError("The model is closed.")
                if lane is None:
                    self.lanes.append(lane := new_lane())
                return work(lane, *arguments)
        except CudaError as error:
            raise DeviceError(f"The kernels around the engine failed: {error}") from error
        finally:
            self._idle.append(lane)
            self._turns.put(None)

    def on_every_lane(self, work: Callable[[Lane], object]) -> None:
        """For warming up. Each lane is held until the others are done."""

        def hold(lane: Lane, others: int) -> None:
            work(lane)
            if others:
                self.on_a_lane(hold, others - 1)

        with self._closing:  # two callers that each held one lane would wait for each other
            self.on_a_lane(hold, LANES - 1)

    def close(self, drop_others: Callable[[], None] | None = None) -> None:
        """Waits for the calls that are running. Then `drop_others` drops what else the allocator gave."""
        with self._closing:
            self._new_lane = None
            for _ in range(LANES):
                self._turns.get()
            try:
                self._idle = [None] * LANES
                self._destroy()
                with self.gpu.current():
                    if drop_others:
                        drop_others()
                    self.allocator.close()
            finally:
                for _ in range(LANES):
                    self._turns.put(None)


def _destroy(gpu: Gpu, lanes: list[Lane], contexts: ContextFactory, runtime: list[Any]) -> None:
    """In the order that TensorRT requires, whether the executor was closed or dropped."""
    with outside_capture(gpu):
        while lanes:
            lanes.pop().close()
        contexts.close()
        runtime.clear()
