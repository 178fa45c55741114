"""Upload, preprocessing, engine, selection and download, captured as one CUDA graph."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.bundle.head import HEAD_TENSORS
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.bundle.tensors import Shape
from trtbuild.core.images.masks import CUTS
from trtbuild.core.tasks.thresholds import MOST_DETECTIONS, Thresholds
from trtbuild.runtime.device.buffers import Allocator, aligned
from trtbuild.runtime.device.staging import Staging
from trtbuild.runtime.runner import ImageJob
from trtbuild.runtime.selection.rows import Selected, as_outputs, kernel_head, kernel_thresholds
from trtbuild.runtime.tensorrt.masks import PROTOTYPES, MaskCutter
from trtbuild.runtime.tensorrt.slot import Binding, ExecutionSlot
from trtbuild.runtime.tensors import Outputs
from trtbuild_plugins.cuda import Program
from trtbuild_plugins.selection import selection_steps


class CapturedCall:
    """For one execution slot of a plan that needs no selection. Call it with the GPU's context current."""

    def __init__(
        self, slot: ExecutionSlot, allocator: Allocator, manifest: Manifest, row_bytes: int = 0
    ) -> None:
        assert manifest.letterbox is not None
        (height, width), rows = manifest.letterbox.size, manifest.inputs[0].max_shape[0]
        self._slot = slot
        self.staging = Staging(allocator, slot.stream, rows, rows * aligned(3 * height * width), row_bytes)

    @property
    def device_bytes(self) -> int:
        return self.staging.size

    def prepare(self, preprocess: Preprocess, batch: int) -> tuple[Binding, Callable[[], None]]:
        """The binding for this input shape, and what launches the call."""
        binding = self._slot.binding((preprocess.input_shape(batch),))
        return binding, binding.runs.get("images") or self._capture(binding, preprocess, batch)

    def outputs(self, jobs: Sequence[ImageJob], preprocess: Preprocess, batch: int) -> Outputs:
        """Rows of `batch` beyond the jobs hold nothing of use."""
        return {name: y.staged.copy() for name, y in self._run(jobs, preprocess, batch).outputs.items()}

    def _run(self, jobs: Sequence[ImageJob], preprocess: Preprocess, batch: int) -> Binding:
        binding, launch = self.prepare(preprocess, batch)
        try:
            self.staging.stage(jobs, batch)
            launch()
        finally:
            self._slot.stream.synchronize()
        return binding

    def _capture(self, binding: Binding, preprocess: Preprocess, batch: int) -> Callable[[], None]:
        slot, (image,) = self._slot, binding.inputs.values()
        start, finish = (
            self.staging.kernels(preprocess, batch, image.address),
            self._ending(binding, preprocess, batch),
        )

        def enqueue() -> None:
            start()
            slot.enqueue(binding)
            finish()

        return slot.captured(binding, "images", enqueue)

    def _ending(self, binding: Binding, preprocess: Preprocess, batch: int) -> Callable[[], None]:
        """What follows the engine."""
        return functools.partial(self._slot.download, list(binding.outputs.values()))


class SelectingCall(CapturedCall):
    """For a head plan. The kernels write the kept rows straight to pinned memory, so no others cross the bus."""

    def __init__(self, slot: ExecutionSlot, allocator: Allocator, manifest: Manifest) -> None:
        head = self._head = kernel_head(manifest)
        self._nothing = head.thresholds(1, 1, 0).tobytes()
        self._words = functools.lru_cache(256)(lambda wanted: kernel_thresholds(head, wanted).tobytes())
        super().__init__(slot, allocator, manifest, len(self._nothing))
        self._manifest, self._built = manifest, Thresholds.of(manifest)
        self._asked: tuple[list[Thresholds], int] = [], 0
        tensors = {y.name: y for y in manifest.head_outputs or ()}
        self._others = [name for name in tensors if name not in HEAD_TENSORS]
        batch, anchors, _ = tensors[HEAD_TENSORS[1]].max_shape
        self._cutter = MaskCutter(allocator, batch) if PROTOTYPES in tensors else None
        self._downloaded = [name for name in self._others if name != PROTOTYPES]
        self._workspace_bytes = selection_steps(head, batch, anchors, MOST_DETECTIONS)[1]
        self._workspace = allocator.device(self._workspace_bytes)
        self._summary = allocator.pinned(8 * batch).view(np.uint32).reshape(-1, 2)
        rows = allocator.pinned(4 * batch * MOST_DETECTIONS * head.columns).view(np.float32)
        self._rows: NDArray[np.float32] = rows.reshape(batch, MOST_DETECTIONS, head.columns)

    @property
    def device_bytes(self) -> int:
        return super().device_bytes + self._workspace_bytes

    def select(self, jobs: Sequence[ImageJob], preprocess: Preprocess, batch: int) -> list[Selected]:
        """The rows are good only until the slot's next call."""
        self._set_thresholds([job.thresholds for job in jobs], batch)
        outputs = self._run(jobs, preprocess, batch).outputs
        selected = [
            Selected(self._rows[i, :kept], found, {x: outputs[x].staged[i].copy() for x in self._downloaded})
            for i, (kept, found) in enumerate(self._summary[: len(jobs)].tolist())
        ]
        if cutter := self._cutter:
            prototypes = outputs[PROTOTYPES]
            cuts = [cutter.cuts(prototypes, i, len(selected[i].rows), job.at) for i, job in enumerate(jobs)]
            whole = self._slot.read({PROTOTYPES: prototypes})[PROTOTYPES] if None in cuts else np.empty(0)
            for i, own in enumerate(cuts):
                selected[i].others.update({PROTOTYPES: whole[i]} if own is None else {CUTS: own})
        return selected

    def prepare_infer(self, shapes: tuple[Shape, ...]) -> tuple[Binding, Callable[[], None]]:
        slot, staging, binding = self._slot, self.staging, self._slot.binding(shapes)
        if "tensors" not in binding.runs:
            select = self.selection(binding, shapes[0][0])

            def enqueue() -> None:
                staging.copy_table()
                slot.enqueue(binding)
                select()

            slot.captured(binding, "tensors", enqueue)
        return binding, binding.runs["tensors"]

    def infer(self, shapes: tuple[Shape, ...], inputs: Mapping[str, Any], on_device: bool) -> dict[str, Any]:
        """The outputs of the self-contained plan, without its bound on the candidates."""
        slot, batch, (binding, launch) = self._slot, shapes[0][0], self.prepare_infer(shapes)
        self._set_thresholds([self._built] * batch, batch)
        slot.run(binding, launch, inputs)
        kept = [self._rows[i, :count] for i, count in enumerate(self._summary[:batch, 0])]
        outputs, others = as_outputs(kept, self._manifest), {x: binding.outputs[x] for x in self._others}
        if on_device:
            return slot.device_arrays({**outputs, **others})
        return outputs | (slot.read(others) if others else {})

    def selection(self, binding: Binding, batch: int) -> Callable[[], None]:
        """What enqueues the selection kernels."""
        head = binding.outputs
        steps, _ = selection_steps(self._head, batch, head[HEAD_TENSORS[1]].staged.shape[1], MOST_DETECTIONS)
        addresses = [
            *(head[name].address if name in head else 0 for name in HEAD_TENSORS),
            self.staging.extras_address,
            self._summary.ctypes.data,
            self._rows.ctypes.data,
            self._workspace.address,
        ]
        return functools.partial(Program(steps).enqueue, addresses, self._slot.stream.handle)

    def _set_thresholds(self, thresholds: list[Thresholds], batch: int) -> None:
        if (thresholds, batch) != self._asked:
            words = b"".join(map(self._words, thresholds)) + (batch - len(thresholds)) * self._nothing
            self.staging.extras[: len(words)] = words
            self._asked = thresholds, batch

    def _ending(self, binding: Binding, preprocess: Preprocess, batch: int) -> Callable[[], None]:
        slot, select = self._slot, self.selection(binding, batch)
        steps = [select]
        steps += [functools.partial(slot.download, [binding.outputs[name]]) for name in self._downloaded]
        if self._cutter:
            selected = self._summary.ctypes.data, self._rows.ctypes.data
            where = selected, self._workspace.address, slot.stream.handle
            steps.append(self._cutter.kernel(binding.outputs[PROTOTYPES], preprocess.size[0], *where))

        def finish() -> None:
            for step in steps:
                step()

        return finish
