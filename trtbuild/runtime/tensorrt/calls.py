"""Upload, letterbox, engine, selection and download as one CUDA graph.

All that differs between calls is data, in a table in pinned memory, so one graph serves each input shape.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.bundle.head import HEAD_TENSORS
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.bundle.tensors import Shape
from trtbuild.core.tasks.thresholds import MOST_DETECTIONS, Thresholds
from trtbuild.runtime.device.buffers import Allocator, DeviceBlock
from trtbuild.runtime.device.images import DeviceImage
from trtbuild.runtime.device.stream import copy_and_wait
from trtbuild.runtime.pipeline import ImageJob
from trtbuild.runtime.selection.rows import Selected, as_outputs, kernel_head, kernel_thresholds
from trtbuild.runtime.tensorrt.slot import Binding, Lane, aligned
from trtbuild.runtime.tensors import Outputs
from trtbuild_plugins.cuda import Program
from trtbuild_plugins.launch import Launch
from trtbuild_plugins.preprocessing import PICTURE, TRANSFER, letterbox_launch, paired_rows, upload_launch
from trtbuild_plugins.selection import selection_steps

_NO_PICTURE = bytes(PICTURE.size)


def preprocessing(batch: int, preprocess: Preprocess) -> Launch:
    mean, deviation = preprocess.by_plane()
    scaling = (preprocess.divide_by, *mean, *deviation) if preprocess.layout == "NCHW" else ()
    return letterbox_launch(
        batch, preprocess.size, fill=preprocess.fill, scaling=scaling, bgr=preprocess.channels == "BGR"
    )


class _Uploads:
    """Where a batch's images wait in pinned memory, and where the graph puts them."""

    def __init__(self, allocator: Allocator, size: int) -> None:
        self.size, self.block, self.pinned = size, allocator.device(size), allocator.pinned(size)
        self.pinned_address: int = self.pinned.ctypes.data


class WholeCall:
    """For one lane of a plan that needs no selection. Call it with the GPU's context current."""

    def __init__(self, lane: Lane, allocator: Allocator, manifest: Manifest, row_bytes: int = 0) -> None:
        """Each row has `row_bytes` more in the table, after the images' descriptions."""
        self._lane, self._allocator, self._most_rows = lane, allocator, manifest.inputs[0].max_shape[0]
        self._extra_at = TRANSFER.size + self._most_rows * PICTURE.size
        size = aligned(self._extra_at + self._most_rows * row_bytes)
        self._pinned_table, self._table_on_device = allocator.pinned(size), allocator.device(size)
        self._pinned_table[:] = 0
        self._table = self._pinned_table.data
        self._uploads = _Uploads(allocator, self._usual_upload_bytes(manifest))

    @classmethod
    def device_bytes(cls, manifest: Manifest) -> int:
        """What one allocates at the start, less its small table."""
        return cls._usual_upload_bytes(manifest)

    def prepare(self, preprocess: Preprocess, batch: int) -> tuple[Binding, Callable[[], None]]:
        binding = self._lane.binding((preprocess.input_shape(batch),))
        return binding, binding.runs.get("images") or self._capture(binding, preprocess, batch)

    def outputs(self, jobs: Sequence[ImageJob], preprocess: Preprocess, batch: int) -> Outputs:
        """Rows of `batch` beyond the jobs hold nothing of use."""
        return {name: slot.staged.copy() for name, slot in self._run(jobs, preprocess, batch).outputs.items()}

    def upload_is_intact(self) -> bool:
        """Whether the device holds the table and the images that the last call staged."""
        staged = self._uploads.pinned[: 16 * TRANSFER.unpack_from(self._table)[2]]
        for sent, block in ((self._pinned_table, self._table_on_device), (staged, self._uploads.block)):
            arrived = np.empty_like(sent)
            copy_and_wait(arrived.ctypes.data, block.address, sent.nbytes)
            if not np.array_equal(arrived, sent):
                return False
        return True

    @staticmethod
    def _usual_upload_bytes(manifest: Manifest) -> int:
        assert manifest.letterbox is not None
        height, width = manifest.letterbox.size
        return manifest.inputs[0].max_shape[0] * aligned(3 * height * width)

    def _run(self, jobs: Sequence[ImageJob], preprocess: Preprocess, batch: int) -> Binding:
        binding, launch = self.prepare(preprocess, batch)
        try:
            self._describe(jobs, preprocess, batch)
            launch()
        finally:
            self._lane.stream.synchronize()
        return binding

    def _describe(self, jobs: Sequence[ImageJob], preprocess: Preprocess, batch: int) -> None:
        """Fill in the table, and stage the images that are on the host."""
        # A cropped image already has the input's size, so the kernel only converts it.
        whole = None if preprocess.fit == "pad" else (0, 0, *preprocess.size)
        needed = 0
        for pixels, at, _ in jobs:
            if type(pixels) is not DeviceImage:
                height, width, _ = pixels.shape
                needed += aligned(3 * width * (height if whole else min(height, 2 * at.scaled_height)))
        if needed > self._uploads.size:
            self._uploads = _Uploads(self._allocator, 2 * needed)
        uploads, offset, entry = self._uploads, 0, TRANSFER.size
        for pixels, at, _ in jobs:
            area = whole or (at.top, at.left, at.scaled_height, at.scaled_width)
            if type(pixels) is DeviceImage:
                self._lane.stream.wait_for(pixels.written)
                origin, *walk = pixels.view
                PICTURE.pack_into(self._table, entry, pixels.block.address + origin, *walk, False, *area)
            else:
                height, width, _ = pixels.shape
                rows = min(height, 2 * area[2])  # scaling down further skips rows, and those are not sent
                staged = np.ndarray((rows, width, 3), np.uint8, uploads.pinned, offset)
                if rows < height:
                    pixels.take(paired_rows(height, area[2]), axis=0, out=staged, mode="clip")
                else:
                    staged[...] = pixels
                address, steps = uploads.block.address + offset, (3 * width, 3, 1)
                PICTURE.pack_into(self._table, entry, address, *steps, height, width, rows < height, *area)
                offset += aligned(3 * rows * width)
            entry += PICTURE.size
        if spare := batch - len(jobs):
            self._table[entry : entry + spare * PICTURE.size] = spare * _NO_PICTURE
        TRANSFER.pack_into(self._table, 0, uploads.pinned_address, uploads.block.address, offset // 16)

    def _capture(self, binding: Binding, preprocess: Preprocess, batch: int) -> Callable[[], None]:
        lane, table, pinned = self._lane, self._table_on_device.address, self._pinned_table
        upload, letterbox = Program([upload_launch(pinned.size)]), Program([preprocessing(batch, preprocess)])
        finish = self._ending(binding, batch)

        def enqueue() -> None:
            upload.enqueue([pinned.ctypes.data, table], lane.stream.handle)
            (image,) = binding.inputs.values()
            letterbox.enqueue([table + TRANSFER.size, image.address], lane.stream.handle)
            lane.enqueue(binding)
            finish()

        return lane.captured(binding, "images", enqueue)

    def _ending(self, binding: Binding, batch: int) -> Callable[[], None]:
        """What follows the engine."""
        return functools.partial(self._lane.download, list(binding.outputs.values()))


class SelectingCall(WholeCall):
    """For a head plan. The kernels write the kept rows straight to pinned memory, so no others cross the bus."""

    def __init__(self, lane: Lane, allocator: Allocator, manifest: Manifest) -> None:
        head = self._head = kernel_head(manifest)
        self._nothing = head.thresholds(1, 1, 0).tobytes()
        self._words = functools.lru_cache(256)(lambda wanted: kernel_thresholds(head, wanted).tobytes())
        super().__init__(lane, allocator, manifest, len(self._nothing))
        self._manifest, self._built = manifest, Thresholds.of(manifest)
        self._asked: tuple[list[Thresholds], int] = [], 0
        self._others = [y.name for y in manifest.head_outputs or () if y.name not in HEAD_TENSORS]
        self._workspace: DeviceBlock = allocator.device(self._workspace_bytes(manifest))
        self._summary = allocator.pinned(8 * self._most_rows).view(np.uint32).reshape(-1, 2)
        rows = allocator.pinned(4 * self._most_rows * MOST_DETECTIONS * head.columns).view(np.float32)
        self._rows: NDArray[np.float32] = rows.reshape(self._most_rows, MOST_DETECTIONS, head.columns)

    @classmethod
    def device_bytes(cls, manifest: Manifest) -> int:
        return super().device_bytes(manifest) + cls._workspace_bytes(manifest)

    def select(self, jobs: Sequence[ImageJob], preprocess: Preprocess, batch: int) -> list[Selected]:
        """The rows are good only until the lane's next call."""
        self._set_thresholds([job.thresholds for job in jobs], batch)
        slots = self._run(jobs, preprocess, batch).outputs
        return [
            Selected(
                self._rows[i, :kept], found, {name: slots[name].staged[i].copy() for name in self._others}
            )
            for i, (kept, found) in enumerate(self._summary[: len(jobs)].tolist())
        ]

    def prepare_infer(self, shapes: tuple[Shape, ...]) -> tuple[Binding, Callable[[], None]]:
        lane, binding = self._lane, self._lane.binding(shapes)
        if "tensors" not in binding.runs:
            select, table = self._selection(binding, shapes[0][0]), self._pinned_table

            def enqueue() -> None:
                lane.stream.copy(self._table_on_device.address, table.ctypes.data, table.size)
                lane.enqueue(binding)
                select()

            lane.captured(binding, "tensors", enqueue)
        return binding, binding.runs["tensors"]

    def infer(self, shapes: tuple[Shape, ...], inputs: Mapping[str, Any], on_device: bool) -> dict[str, Any]:
        """The outputs of the self-contained plan, with no bound of its own on the candidates."""
        lane, batch, (binding, launch) = self._lane, shapes[0][0], self.prepare_infer(shapes)
        self._set_thresholds([self._built] * batch, batch)
        lane.run(binding, launch, inputs)
        kept = [self._rows[i, :count] for i, count in enumerate(self._summary[:batch, 0])]
        outputs, others = (
            as_outputs(kept, self._manifest),
            {name: binding.outputs[name] for name in self._others},
        )
        if on_device:
            return lane.device_arrays({**outputs, **others})
        return outputs | (lane.read(others) if others else {})

    def _set_thresholds(self, thresholds: list[Thresholds], batch: int) -> None:
        if (thresholds, batch) != self._asked:
            words = b"".join(map(self._words, thresholds)) + (batch - len(thresholds)) * self._nothing
            self._table[self._extra_at : self._extra_at + len(words)] = words
            self._asked = thresholds, batch

    def time_selection(self, preprocess: Preprocess, batch: int, runs: int) -> float:
        """GPU seconds for the selection alone, on the tensors and thresholds that the last call left."""
        lane, (binding, _) = self._lane, self.prepare(preprocess, batch)
        select = self._selection(binding, batch)

        def repeated() -> None:  # in one graph, so that the host's launches do not count
            for _ in range(runs):
                select()

        launch = lane.captured(binding, "selection", repeated)
        launch()
        return lane.stream.time(launch, 1) / runs

    @staticmethod
    def _workspace_bytes(manifest: Manifest) -> int:
        scores = next(y for y in manifest.head_outputs or () if y.name == HEAD_TENSORS[1])
        batch, anchors, _ = scores.max_shape
        return selection_steps(kernel_head(manifest), batch, anchors, MOST_DETECTIONS)[1]

    def _selection(self, binding: Binding, batch: int) -> Callable[[], None]:
        slots = binding.outputs
        steps, _ = selection_steps(self._head, batch, slots[HEAD_TENSORS[1]].staged.shape[1], MOST_DETECTIONS)
        addresses = [
            *(slots[name].address if name in slots else 0 for name in HEAD_TENSORS),
            self._table_on_device.address + self._extra_at,
            self._summary.ctypes.data,
            self._rows.ctypes.data,
            self._workspace.address,
        ]
        return functools.partial(Program(steps).enqueue, addresses, self._lane.stream.handle)

    def _ending(self, binding: Binding, batch: int) -> Callable[[], None]:
        lane, select, others = self._lane, self._selection(binding, batch), self._others

        def finish() -> None:
            select()
            for name in others:
                lane.download([binding.outputs[name]])

        return finish
