"""Run a TensorRT plan. It is deserialised once, and has two lanes, so one call's copies overlap another's compute."""

import functools
import hashlib
import queue
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import numpy as np

from trtbuild.bundle.manifest import TensorInfo
from trtbuild.bundle.preparation import Letterbox
from trtbuild.compiler import Toolchain
from trtbuild.compiler.caches import ContextFactory
from trtbuild.compiler.flavors import Toolkit, reasons
from trtbuild.errors import DeviceError
from trtbuild.gpu import Gpu
from trtbuild.graph import Graph, Shape
from trtbuild.runtime.buffers import make_allocator
from trtbuild.runtime.lane import Binding, Lane, buffer_size
from trtbuild.runtime.pictures import DevicePicture, upright_view
from trtbuild.runtime.tensors import Outputs, TensorLike, is_torch
from trtbuild.vision.decode import Picture
from trtbuild.vision.placement import Placement
from trtbuild_plugins.cuda import CudaError, Program
from trtbuild_plugins.launch import Step
from trtbuild_plugins.letterbox import letterbox_steps

LANES = 2


def preprocessing(views: Sequence[tuple[int, int, int, int, int]], recipe: Letterbox) -> list[Step]:
    placements = [Placement.centred(*view[3:], recipe.size) for view in views]
    numbers = [
        (*view, at.top, at.left, at.scaled_height, at.scaled_width)
        for view, at in zip(views, placements, strict=True)
    ]
    mean, deviation = recipe.by_plane()
    scaling = (recipe.divide_by, *mean, *deviation) if recipe.layout == "NCHW" else ()
    return letterbox_steps(
        numbers, recipe.size, fill=recipe.fill, scaling=scaling, bgr=recipe.channels == "BGR"
    )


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
        self.device, self._gpu, self._inputs = f"cuda:{gpu.index}", gpu, inputs
        with gpu.current(), kit.errors() as errors:
            self._allocator = make_allocator(buffers, gpu)
            self._runtime = kit.trt.Runtime(kit.logger)
            engine = self._runtime.deserialize_cuda_engine(plan)
            if engine is None:
                raise DeviceError(
                    f"{kit.flavor} {kit.version} cannot load the plan on {gpu.name}: {reasons(errors)}"
                )
            contexts = ContextFactory(kit, engine, f"{hashlib.sha256(plan).hexdigest()[:32]}-{gpu.target}")
            self._new_lane: Any = functools.partial(Lane, kit, contexts, self._allocator, inputs, outputs)
            self.lanes: list[Lane] = [self._new_lane()]
        self.memory_bytes = len(plan) + LANES * (contexts.scratch_size + buffer_size([*inputs, *outputs]))
        # Last in, first out: a caller with one thread never pays for the second lane.
        self._idle: queue.LifoQueue[Lane | None] = queue.LifoQueue()
        for lane in [*[None] * (LANES - 1), *self.lanes]:
            self._idle.put(lane)
        self._program = functools.lru_cache(256)(lambda views, recipe: Program(preprocessing(views, recipe)))

    @classmethod
    def for_graph(cls, graph: Graph, plan: bytes, toolchain: Toolchain) -> Self:
        assert toolchain.gpu is not None
        inputs, outputs = (
            [TensorInfo.of(*item) for item in side.items()] for side in (graph.inputs, graph.outputs)
        )
        return cls(plan, toolchain.kit, toolchain.gpu, inputs, outputs)

    def infer(self, inputs: Mapping[str, TensorLike]) -> Outputs:
        tensors = {name: x.detach().contiguous() if is_torch(x) else x for name, x in inputs.items()}

        def upload(binding: Binding) -> None:
            for name, slot in binding.inputs.items():
                lane.upload(slot, tensors[name])

        with self._lane() as lane:
            return lane.infer(tuple(tuple(np.shape(tensors[info.name])) for info in self._inputs), upload)

    def infer_pictures(
        self, pictures: Sequence[Picture | DevicePicture], recipe: Letterbox, batch: int
    ) -> Outputs:
        """Letterbox on the GPU, straight into the input. Rows of `batch` beyond the pictures hold nothing of use."""

        def letterbox(binding: Binding) -> None:
            uploaded = iter(lane.upload_pictures([p for p in pictures if isinstance(p, np.ndarray)]))
            addresses = [
                p.block.address if isinstance(p, DevicePicture) else next(uploaded) for p in pictures
            ]
            views = tuple(
                p.view if isinstance(p, DevicePicture) else upright_view(*p.shape[:2]) for p in pictures
            )
            try:
                self._program(views, recipe).enqueue(
                    [*addresses, binding.inputs["images"].address], lane.stream.handle
                )
            except CudaError as error:
                raise DeviceError(f"Pre-processing failed: {error}") from error

        with self._lane() as lane:
            return lane.infer((recipe.input_shape(batch),), letterbox)

    def warm_up(self, shape_sets: Sequence[tuple[Shape, ...]]) -> None:
        """Compile and capture each set of input shapes, on every lane."""
        with ExitStack() as held:
            for lane in [held.enter_context(self._lane()) for _ in range(LANES)]:
                for shapes in shape_sets:
                    lane.binding(shapes)

    def time_engine(self, shapes: Sequence[Shape], runs: int) -> float:
        """GPU seconds for one run of the bare engine, on whatever the last call left in its inputs."""
        with self._lane() as lane:
            binding = lane.binding(tuple(shapes))
            return lane.stream.time(lambda: lane.run(binding), runs)

    def close(self) -> None:
        """Waits for the calls that are running."""
        self._new_lane = None
        for _ in range(LANES):
            self._idle.get()
        try:
            with self._gpu.current():
                while self.lanes:
                    self.lanes.pop().close()
                self._runtime = None
                self._allocator.close()
        finally:
            for _ in range(LANES):
                self._idle.put(None)

    @contextmanager
    def _lane(self) -> Iterator[Lane]:
        lane = self._idle.get()
        try:
            with self._gpu.current():
                if (new_lane := self._new_lane) is None:
                    raise DeviceError("The model is closed.")
                if lane is None:
                    self.lanes.append(lane := new_lane())
                yield lane
        finally:
            self._idle.put(lane)
