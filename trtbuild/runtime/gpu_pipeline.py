"""The pipeline on a GPU: images are decoded and padded there, and several batches are in flight."""

import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.bundle.tensors import Shape
from trtbuild.core.files import read_bytes
from trtbuild.core.images.decode import MAX_PIXELS, ImageInput, decode_image, read_image
from trtbuild.core.images.placement import Placement
from trtbuild.core.images.preprocessing import place
from trtbuild.core.tasks import gives_results
from trtbuild.core.tasks.results import Result
from trtbuild.core.tasks.thresholds import Thresholds
from trtbuild.runtime.batcher import Batcher
from trtbuild.runtime.device.buffers import BlockPool, DriverAllocator
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.device.images import MOST_IDLE_BYTES, DeviceImage
from trtbuild.runtime.device.jpeg import JpegDecoder, jpeg_decoder
from trtbuild.runtime.pipeline import ImageJob, Pipeline, Work
from trtbuild.runtime.tensorrt.engine import LANES
from trtbuild.runtime.tensorrt.plans import Plans
from trtbuild.runtime.tensorrt.slot import Lane
from trtbuild.runtime.tensors import TensorLike, cuda_interface

# A larger image is decoded on the CPU, so that a queue of them cannot fill the GPU's memory.
_MOST_GPU_PIXELS = 25_000_000
_DECODING_THREADS = min(os.cpu_count() or 1, 8)


def served_batches(most: int) -> list[int]:
    """On a GPU each batch size costs a context and a CUDA graph, so the service uses only these."""
    return sorted({most, *(2**n for n in range(most.bit_length()))})


class GpuPipeline(Pipeline):
    lanes = LANES
    executor: Plans

    def __init__(
        self, manifest: Manifest, executor: Plans, jpeg: Callable[[Gpu], JpegDecoder | None] = jpeg_decoder
    ) -> None:
        """`jpeg` is asked once, at the first JPEG."""
        super().__init__(manifest, executor)
        self._gpu, self._batches = executor.gpu, served_batches(self.most_rows)
        self._jpeg, self._starting_jpeg = functools.cache(jpeg), threading.Lock()
        self._captured: set[Preprocess] = set()
        self._copies = BlockPool(DriverAllocator(self._gpu), MOST_IDLE_BYTES)

    @property
    def memory_bytes(self) -> int:
        return self.executor.memory_bytes

    def predict(
        self, images: Iterable[ImageInput], size: Any = None, thresholds: Thresholds | None = None
    ) -> list[Result]:
        preprocess, wanted = self.preprocess(size), thresholds or self.defaults
        if isinstance(images, (list, tuple)) and self._needs_no_threads(images):
            jobs = [self._job(self.taken(x, i), preprocess, wanted) for i, x in enumerate(images)]
            return self._run_images(jobs, preprocess, len(jobs)) if jobs else []
        # An iterator may fill one buffer again and again, and is read before the last image has run.
        copy = not isinstance(images, (list, tuple))
        taken = (self.taken(x, i, copy) for i, x in enumerate(images))
        return list(self.run_pictures(taken, preprocess, wanted))

    def read_picture(self, image: ImageInput, index: int, preprocess: Preprocess) -> Any:
        taken = self.taken(image, index)
        return self.decode(taken[0], taken[1], preprocess, MAX_PIXELS) if isinstance(taken, tuple) else taken

    def shared(self, image: Any, preprocess: Preprocess) -> Any:
        with self._gpu.current():
            if isinstance(image, DeviceImage):
                return image if preprocess.fit == "pad" else image.to_host()  # only the CPU can crop
            return DeviceImage.uploaded(image, self._copies) if preprocess.fit == "pad" else image

    def infer(self, inputs: Mapping[str, TensorLike], on_device: bool = False) -> dict[str, Any]:
        self._check(inputs)
        return self.executor.infer(inputs, on_device)

    def time_engine(self, shapes: Sequence[Shape], runs: int) -> list[float]:
        return [self.executor.for_tensors.time_engine(shapes, 10) for _ in range(runs)]

    def start_batching(self) -> Batcher:
        if gives_results(self.manifest):
            self.executor.for_images.on_every_lane(self._warm_up_images)
        return super().start_batching()

    def warm_up_infer(self) -> None:
        """A server is ready only when a first request for tensors would neither load a plan nor compile."""
        self.executor.for_tensors.on_every_lane(self._warm_up_tensors)

    def prepare_picture(
        self, image: Any, preprocess: Preprocess, thresholds: Thresholds | None = None
    ) -> Work:
        return preprocess, self._job(image, preprocess, thresholds or self.defaults), 1

    def decode_on_cpu(self) -> None:
        """From now on."""
        self._jpeg = functools.cache(lambda _: None)

    def close(self) -> None:
        super().close()
        self._jpeg.cache_clear()
        self._copies.clear()

    def _warm_up_images(self, lane: Lane) -> None:
        for rows in self._batches:
            self.executor.call_of(lane).prepare(self.preprocess(None), rows)

    def _warm_up_tensors(self, lane: Lane) -> None:
        for rows in self._batches:
            batch = (rows,) * self.manifest.batchable
            shapes = tuple(batch + x.opt_shape[len(batch) :] for x in self.manifest.inputs)
            self.executor.prepare_infer(lane, shapes)

    def _capture_now(self, preprocess: Preprocess, rows: int) -> None:
        """In the caller's thread. Its iterator may wait for the whole device, which CUDA forbids during a capture."""
        if preprocess not in self._captured:
            plans = self.executor
            plans.for_images.on_every_lane(lambda lane: plans.call_of(lane).prepare(preprocess, rows))
            self._captured.add(preprocess)

    def _needs_no_threads(self, images: Sequence[Any]) -> bool:
        return len(images) <= 1 or (
            len(images) <= self.manifest.options.max_batch
            and not any(isinstance(x, (str, bytes, os.PathLike)) for x in images)
        )

    def taken(self, image: Any, index: int, copy: bool = False) -> Any:
        """What only the caller's thread can do: pixels, or a file's content and its label."""
        label = f"Image {index}"
        if isinstance(image, np.ndarray):
            return read_image(image.copy() if copy else image, label)
        if isinstance(image, (str, os.PathLike)):
            return read_bytes(Path(image)), str(image)
        if isinstance(image, (bytes, bytearray, memoryview)):
            return bytes(image), label
        if cuda_interface(image):
            with self._gpu.current():
                return DeviceImage.of(image, label, self._gpu, self._copies if copy else None)
        return read_image(image, label)

    def _job(self, taken: Any, preprocess: Preprocess, wanted: Thresholds) -> ImageJob:
        if isinstance(taken, tuple):
            content, label = taken
            taken = self.decode(content, label, preprocess, MAX_PIXELS)
        elif preprocess.fit != "pad" and isinstance(taken, DeviceImage):  # only the CPU can crop
            with self._gpu.current():
                taken = taken.to_host()
        elif preprocess.fit == "pad" and type(taken) is np.ndarray:  # the usual frame, quickly
            return ImageJob(taken, Placement.centred(taken.shape[0], taken.shape[1], preprocess.size), wanted)
        return ImageJob(*place(taken, preprocess), wanted)

    def run_pictures(
        self, images: Iterator[Any], preprocess: Preprocess, wanted: Thresholds
    ) -> Iterator[Result]:
        """In order. It reads only far enough ahead to keep every lane and every decoder busy."""
        most = self.manifest.options.max_batch
        flights: deque[Future[list[Result]]] = deque()

        def start(taken: Any) -> ImageJob | Future[ImageJob]:
            if isinstance(taken, tuple) or preprocess.fit != "pad":
                return decoding.submit(self._job, taken, preprocess, wanted)
            return self._job(taken, preprocess, wanted)

        def run(batch: list[ImageJob | Future[ImageJob]]) -> list[Result]:
            jobs = [job.result() if isinstance(job, Future) else job for job in batch]
            return self._run_images(jobs, preprocess, len(jobs))

        with ThreadPoolExecutor(_DECODING_THREADS) as decoding, ThreadPoolExecutor(LANES) as running:
            while batch := list(map(start, itertools.islice(images, most))):
                if len(batch) == most:
                    self._capture_now(preprocess, most)
                flights.append(running.submit(run, batch))
                if len(flights) > LANES + _DECODING_THREADS // most:
                    yield from flights.popleft().result()
            while flights:
                yield from flights.popleft().result()

    def decode(self, content: bytes, label: str, preprocess: Preprocess, max_pixels: int) -> Any:
        if preprocess.fit == "pad" and content.startswith(b"\xff\xd8"):
            with self._starting_jpeg:
                decoder = self._jpeg(self._gpu)
            if decoder and (on_gpu := decoder.decode(content, min(max_pixels, _MOST_GPU_PIXELS))):
                return on_gpu
        return decode_image(content, label, max_pixels)

    def _run_images(self, jobs: Sequence[ImageJob], preprocess: Preprocess, batch: int) -> list[Result]:
        return self.executor.for_images.on_a_lane(self._run_on, jobs, preprocess, batch)

    def _run_on(
        self, lane: Lane, jobs: Sequence[ImageJob], preprocess: Preprocess, batch: int
    ) -> list[Result]:
        call = self.executor.call_of(lane)
        if self.executor.selects:
            return self._results_of_rows(call.select(jobs, preprocess, batch), jobs)
        return self._filtered_results(call.outputs(jobs, preprocess, batch), jobs)

    def _compiled_batch(self, rows: int) -> int:
        return next((n for n in self._batches if n >= rows), rows)
