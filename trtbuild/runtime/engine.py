"""Run a TensorRT plan. It is deserialised once, and has two lanes, so one call's copies overlap another's compute."""

import functools
import hashlib
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

from trtbuild.bundle.manifest import TensorInfo
from trtbuild.compiler import Toolchain
from trtbuild.compiler.caches import ContextFactory
from trtbuild.compiler.flavors import Toolkit, reasons
from trtbuild.errors import DeviceError
from trtbuild.gpu import Gpu
from trtbuild.graph import Graph, Shape
from trtbuild.runtime.buffers import make_allocator
from trtbuild.runtime.lane import Lane, buffer_size
from trtbuild.runtime.tensors import TensorLike, is_torch, shape_and_dtype

LANES = 2
_T = TypeVar("_T")


class EngineExecutor:
    def __init__(
        self,
        plan: bytes,
        kit: Toolkit,
        gpu: Gpu,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        buffers: str = "auto",
    ) -> None:
        self.device, self.gpu, self._inputs = f"cuda:{gpu.index}", gpu, inputs
        with gpu.current(), kit.errors() as errors:
            self.allocator = make_allocator(buffers, gpu)
            self._runtime = kit.trt.Runtime(kit.logger)
            engine = self._runtime.deserialize_cuda_engine(plan)
            if engine is None:
                raise DeviceError(
                    f"{kit.flavor} {kit.version} cannot load the plan on {gpu.name}: {reasons(errors)}"
                )
            contexts = ContextFactory(kit, engine, f"{hashlib.sha256(plan).hexdigest()[:32]}-{gpu.target}")
            self._new_lane: Any = functools.partial(Lane, kit, contexts, self.allocator, inputs, outputs)
            self.lanes: list[Lane] = [self._new_lane()]
        self.memory_bytes = len(plan) + LANES * (contexts.scratch_size + buffer_size([*inputs, *outputs]))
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

    def infer(self, inputs: Mapping[str, TensorLike], on_device: bool = False) -> dict[str, Any]:
        tensors = {name: x.detach().contiguous() if is_torch(x) else x for name, x in inputs.items()}
        shapes = tuple(shape_and_dtype(tensors[info.name])[0] for info in self._inputs)
        return self.on_a_lane(Lane.infer, shapes, tensors, on_device)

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
                with self.gpu.current():
                    while self.lanes:
                        self.lanes.pop().close()
                    if drop_others:
                        drop_others()
                    self._runtime = None
                    self.allocator.close()
            finally:
                for _ in range(LANES):
                    self._turns.put(None)
