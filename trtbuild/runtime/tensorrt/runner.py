"""A bundle on one GPU. Images are decoded and preprocessed there, and two batches can be in flight."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trtbuild.core.bundle.files import Bundle
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.bundle.tensors import Shape
from trtbuild.core.errors import DeviceError
from trtbuild.core.images.decode import MAX_PIXELS
from trtbuild.core.images.image import Image
from trtbuild.core.tasks import task_for
from trtbuild.core.tasks.maps import MapTask
from trtbuild.core.tasks.results import Result
from trtbuild.runtime.device.buffers import BlockPool, DriverAllocator
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.device.images import MOST_IDLE_BYTES, DeviceImage
from trtbuild.runtime.device.jpeg import JpegDecoder, jpeg_decoder
from trtbuild.runtime.device.yuv import YuvImage
from trtbuild.runtime.input_pool import InputPool
from trtbuild.runtime.runner import ImageJob, PendingImage, Runner
from trtbuild.runtime.tensorrt.calls import CapturedCall, SelectingCall
from trtbuild.runtime.tensorrt.engine import SLOTS, Engine
from trtbuild.runtime.tensorrt.flavors import toolkit
from trtbuild.runtime.tensorrt.maps import MapCall
from trtbuild.runtime.tensorrt.slot import ExecutionSlot
from trtbuild.runtime.tensors import Pinned, TensorLike, cuda_interface

# A larger image is decoded on the CPU, so that a queue of them cannot fill the GPU's memory.
_MOST_GPU_PIXELS = 25_000_000


def served_batches(most: int) -> list[int]:
    """Each batch size costs a context and a CUDA graph, so shared batches are rounded up to these."""
    return sorted({most, *(2**n for n in range(most.bit_length()))})


def _pinned(gpu: Gpu, size: int) -> Pinned:
    with gpu.current():
        return DriverAllocator(gpu).pinned(size).view(Pinned)


class TensorRtRunner(Runner):
    """The head plan, if there is one, serves images and `infer` alike."""

    gpu: Gpu
    slots = SLOTS
    decodes_jpeg = True
    """The self-check turns it off if the GPU's decoder is wrong."""

    def __init__(
        self,
        bundle: Bundle,
        gpu: Gpu,
        buffers: str = "auto",
        jpeg: Callable[[Gpu], JpegDecoder | None] = jpeg_decoder,
        graphs: bool = True,
    ) -> None:
        """`jpeg` is asked once, at the first JPEG."""
        super().__init__(manifest := bundle.manifest, f"cuda:{gpu.index}")
        kit, self.gpu, self._batches = toolkit(manifest.flavor), gpu, served_batches(self.most_rows)

        def opener(plan: bytes, outputs: Any) -> Callable[[], Engine]:
            return functools.partial(
                Engine, plan, kit, gpu, manifest.inputs, outputs, buffers, graphs, self.user_code
            )

        self.engine = opener(bundle.head_plan or bundle.plan, manifest.head_outputs or manifest.outputs)()
        self.open_second = None
        """For an ONNX detector, whose `infer` gives the file's own outputs. The head plan lacks those."""
        if manifest.adapter and manifest.head_plan:
            self.open_second = opener(bundle.plan, manifest.outputs)
        self._second: Engine | None = None
        self._calls: dict[ExecutionSlot, Any] = {}
        self._jpeg, self._opening, self._closed = functools.cache(jpeg), threading.Lock(), False
        self._copies = BlockPool(DriverAllocator(gpu), MOST_IDLE_BYTES)
        self.input_pool = InputPool(functools.partial(_pinned, gpu))

    @property
    def memory_bytes(self) -> int:
        engines = sum(engine.memory_bytes for engine in (self.engine, self._second) if engine)
        return engines + self._copies.idle_bytes + sum(call.device_bytes for call in [*self._calls.values()])

    def take(self, source: Any, label: str, copy: bool = False, bgr: bool = False) -> PendingImage:
        if cuda_interface(source):
            image = DeviceImage.of(source, label, self.gpu, self._copies if copy else None)
            return image.swapped() if bgr else image
        return super().take(source, label, copy, bgr)

    def decode(self, content: bytes, label: str, max_pixels: int = MAX_PIXELS) -> Image:
        if self.decodes_jpeg and content.startswith(b"\xff\xd8"):
            with self._opening:
                decoder = self._jpeg(self.gpu)
            if decoder and (on_gpu := decoder.decode(content, min(max_pixels, _MOST_GPU_PIXELS))):
                return on_gpu
        return super().decode(content, label, max_pixels)

    def distrust_jpeg(self) -> str:
        """Stop using the first decoder that is tried. Returns where JPEG will be decoded."""
        if (decoder := self._jpeg(self.gpu)) and decoder.hardware is not None:
            decoder.hardware = None
            return "without the GPU's hardware decoder"
        self.decodes_jpeg = False
        return "on the CPU"

    def share(self, image: Image) -> Image:
        if image.gpu and image.gpu.index == self.gpu.index:
            return image
        if isinstance(image, YuvImage) and not image.gpu:
            return image.uploaded(self.gpu, self._copies)
        return DeviceImage.uploaded(image, self.gpu, self._copies)

    def batch_for(self, rows: int) -> int:
        return next((n for n in self._batches if n >= rows), rows)

    def predict(self, jobs: Sequence[ImageJob], preprocess: Preprocess, batch: int) -> list[Result]:
        return self.engine.on_a_slot(self._predict_on, jobs, preprocess, batch)

    def infer(self, inputs: Mapping[str, TensorLike], on_device: bool = False) -> dict[str, Any]:
        if self.manifest.infer_selects:
            return self.engine.infer(inputs, on_device, lambda slot, *rest: self.call_of(slot).infer(*rest))
        return self._for_tensors().infer(inputs, on_device)

    def infer_head(self, inputs: Mapping[str, TensorLike]) -> dict[str, Any]:
        return self.engine.infer(inputs)

    def warm_up(self, preprocess: Preprocess, batches: Sequence[int] = ()) -> None:
        wanted = batches or self._batches
        self.engine.on_every_slot(lambda x: [self.call_of(x).prepare(preprocess, rows) for rows in wanted])

    def warm_up_infer(self) -> None:
        def prepare(slot: ExecutionSlot) -> None:
            for rows in self._batches:
                batch = (rows,) * self.manifest.batchable
                shapes = tuple(batch + x.opt_shape[len(batch) :] for x in self.manifest.inputs)
                if self.manifest.infer_selects:
                    self.call_of(slot).prepare_infer(shapes)
                else:
                    slot.bare_run(slot.binding(shapes))

        self._for_tensors().on_every_slot(prepare)

    def time_engine(self, shapes: Sequence[Shape], runs: int) -> list[float]:
        return [self._for_tensors().time_engine(shapes, 10) for _ in range(runs)]

    def call_of(self, slot: ExecutionSlot) -> Any:
        """The `CapturedCall` of one of `engine`'s slots, which the caller holds."""
        if (call := self._calls.get(slot)) is None:
            plain = MapCall if isinstance(task_for(self.manifest), MapTask) else CapturedCall
            kind = SelectingCall if self.manifest.head_outputs else plain
            call = self._calls[slot] = kind(slot, self.engine.allocator, self.manifest)
        return call

    def close(self) -> None:
        with self._opening:
            self._closed = True
        try:
            if self._second:
                self._second.close()
        finally:
            self.engine.close(self._calls.clear)
            self._jpeg.cache_clear()
            self._copies.clear()
            self.input_pool.clear()

    def _for_tensors(self) -> Engine:
        if self.open_second is None:
            return self.engine
        if self._second is None:
            with self._opening:
                if self._closed:
                    raise DeviceError("The model is closed.")
                self._second = self._second or self.open_second()
        return self._second

    def _predict_on(
        self, slot: ExecutionSlot, jobs: Sequence[ImageJob], preprocess: Preprocess, batch: int
    ) -> list[Result]:
        if self.manifest.head_outputs:
            return self._results_of_rows(self.call_of(slot).select(jobs, preprocess, batch), jobs)
        return self._results_of_outputs(self.call_of(slot).outputs(jobs, preprocess, batch), jobs)
