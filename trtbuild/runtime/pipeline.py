"""Prepare, run and select: in the caller's thread for `Model`, or in shared batches for the service."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtbuild.bundle.files import source_name
from trtbuild.bundle.manifest import Manifest
from trtbuild.bundle.notation import parse_size
from trtbuild.bundle.preparation import Letterbox, check_multiple
from trtbuild.errors import InputError
from trtbuild.graph import Shape
from trtbuild.runtime.batcher import Batcher
from trtbuild.runtime.engine import LANES, EngineExecutor
from trtbuild.runtime.pictures import JpegDecoder
from trtbuild.runtime.tensors import Executor, Outputs, TensorLike, check_inputs
from trtbuild.tasks import gives_results, result_of
from trtbuild.tasks.results import Result
from trtbuild.tasks.selection import Selected, result_of_rows
from trtbuild.tasks.thresholds import Thresholds
from trtbuild.vision.decode import ImageInput, decode_image, read_image
from trtbuild.vision.letterbox import Placed, input_batch, place
from trtbuild.vision.placement import Placement

# A larger image is decoded on the CPU, so that a queue of them cannot fill the GPU's memory.
_MOST_GPU_PIXELS = 25_000_000
Work = tuple[Hashable, Any, int]
"""The kind, payload and rows of a `Job` for a pipeline's batcher."""


class ImageJob(NamedTuple):
    pixels: Any
    at: Placement
    thresholds: Thresholds


class Pipeline:
    """For an executor that takes its inputs on the host."""

    lanes = 1
    """How many batches can run at once."""

    def __init__(self, manifest: Manifest, executor: Executor) -> None:
        self.manifest, self.executor, self.device = manifest, executor, executor.device
        self.most_rows = manifest.options.max_batch if manifest.batchable else 1

    @property
    def memory_bytes(self) -> int:
        return 2 * self.manifest.files[source_name(self.manifest)].bytes  # the weights, and a packed copy

    @functools.cached_property
    def defaults(self) -> Thresholds:
        return Thresholds.of(self.manifest)

    def predict(
        self, images: Iterable[ImageInput], size: Any = None, thresholds: Thresholds | None = None
    ) -> list[Result]:
        recipe, wanted = self.recipe(size), thresholds or self.defaults
        jobs = (ImageJob(*place(read_image(x, f"Image {i}"), recipe), wanted) for i, x in enumerate(images))
        results: list[Result] = []
        while batch := list(itertools.islice(jobs, self.manifest.options.max_batch)):
            results += self._run_images(batch, recipe, len(batch))
        return results

    def infer(self, inputs: Mapping[str, TensorLike]) -> Outputs:
        self._check(inputs)
        return self.executor.infer(inputs)

    def time_engine(self, shapes: Sequence[Shape], runs: int) -> list[float]:
        """Seconds for each run of the bare engine. Only a GPU runs one."""
        return []

    def recipe(self, size: Any) -> Letterbox:
        """How to prepare pictures for an input of `size`, or of the tuned size."""
        recipe, options = self.manifest.letterbox, self.manifest.options
        if recipe is None or not gives_results(self.manifest):
            raise InputError("This engine returns raw tensors, not detections. Use infer, or /v2 over HTTP.")
        if size is None:
            return recipe
        size = parse_size(size)
        low, high = options.min_size or recipe.size, options.max_size or recipe.size
        if not all(a <= side <= b for a, side, b in zip(low, size, high, strict=True)):
            allowed = " to ".join(f"{h}x{w}" for h, w in dict.fromkeys([low, high]))
            raise InputError(f"The size {size[0]}x{size[1]} is outside what this engine takes, {allowed}.")
        check_multiple("size", size, recipe.stride)
        return recipe.model_copy(update={"size": size})

    def start_batching(self) -> Batcher:
        """Warm up, and start the threads that run `Work`. Close the batcher before the executor."""
        if gives_results(self.manifest):
            recipe = self.recipe(None)
            self._run_images([self.prepare_picture(np.zeros((1, 1, 3), np.uint8), recipe)[1]], recipe, 1)
        return Batcher([self._run_batch] * self.lanes, self.most_rows)

    def prepare_image(
        self,
        content: bytes,
        label: str,
        recipe: Letterbox,
        max_pixels: int,
        thresholds: Thresholds | None = None,
    ) -> Work:
        """From an image's file. It needs no batch, so any thread can do it. The job's answer is a `Result`."""
        return self.prepare_picture(self._decode(content, label, recipe, max_pixels), recipe, thresholds)

    def prepare_picture(self, picture: Any, recipe: Letterbox, thresholds: Thresholds | None = None) -> Work:
        """From an RGB array or, on a GPU, a `DevicePicture`. Jobs with different thresholds share a batch."""
        return recipe, ImageJob(*place(picture, recipe), thresholds or self.defaults), 1

    def prepare_tensors(self, tensors: Outputs) -> Work:
        """The job's answer is the outputs by name."""
        self._check(tensors)
        rows = {x.shape[:1] for x in tensors.values()}
        if not self.manifest.batchable or len(rows) > 1:
            return object(), tensors, self.most_rows
        return tuple(tensors[info.name].shape[1:] for info in self.manifest.inputs), tensors, rows.pop()[0]

    def _check(self, inputs: Mapping[str, TensorLike]) -> None:
        check_inputs(inputs, self.manifest.inputs)
        if recipe := self.manifest.letterbox:
            _, first, second, third = np.shape(inputs["images"])
            check_multiple(
                "images", (second, third) if recipe.layout == "NCHW" else (first, second), recipe.stride
            )

    def _run_batch(self, kind: Hashable, payloads: list[Any]) -> list[Any]:
        if isinstance(kind, Letterbox):
            return self._run_images(payloads, kind, self._compiled_batch(len(payloads)))
        return self._run_joined(payloads) if isinstance(kind, tuple) else [self.executor.infer(payloads[0])]

    def _run_joined(self, requests: list[Outputs]) -> list[Outputs]:
        ends = list(itertools.accumulate(len(next(iter(tensors.values()))) for tensors in requests))
        spare = self._compiled_batch(ends[-1]) - ends[-1]
        if len(requests) == 1 and not spare:
            return [self.executor.infer(requests[0])]
        joined = {}
        for name, first in requests[0].items():
            joined[name] = np.concatenate([*(tensors[name] for tensors in requests), *[first[:1]] * spare])
        outputs = self.executor.infer(joined)
        return [{name: y[a:b] for name, y in outputs.items()} for a, b in itertools.pairwise([0, *ends])]

    def _decode(self, content: bytes, label: str, recipe: Letterbox, max_pixels: int) -> Any:
        return decode_image(content, label, max_pixels)

    def _run_images(self, jobs: Sequence[ImageJob], recipe: Letterbox, batch: int) -> list[Result]:
        placed = [Placed(job.pixels, job.at) for job in jobs]
        if select := getattr(self.executor, "select", None):
            selected = select({"images": input_batch(placed, recipe)}, [job.thresholds for job in jobs])
            return self._results_of_rows(selected, jobs)
        return self._filtered_results(self._infer_images(placed, recipe, batch), jobs)

    def _infer_images(self, placed: Sequence[Placed], recipe: Letterbox, batch: int) -> Outputs:
        return self.executor.infer({"images": input_batch(placed, recipe)})

    def _results_of_rows(self, selected: Sequence[Selected], jobs: Sequence[ImageJob]) -> list[Result]:
        return [
            result_of_rows(*own, job.at, self.manifest, self.device)
            for own, job in zip(selected, jobs, strict=True)
        ]

    def _filtered_results(self, outputs: Outputs, jobs: Sequence[ImageJob]) -> list[Result]:
        """From a plan that has applied the built thresholds itself."""
        results = []
        for index, (_, at, wanted) in enumerate(jobs):
            result = result_of(outputs, index, at, self.manifest, self.device)
            results.append(result if wanted == self.defaults else wanted.applied(result))
        return results

    def _compiled_batch(self, rows: int) -> int:
        """`rows`, rounded up to a batch size that `start_batching` has prepared."""
        return rows


class GpuPipeline(Pipeline):
    """Images are padded on the GPU, and shared batches come in a few sizes."""

    lanes = LANES
    executor: EngineExecutor

    def __init__(self, manifest: Manifest, executor: Executor, jpeg: JpegDecoder | None = None) -> None:
        super().__init__(manifest, executor)
        self._jpeg, self._batches = jpeg, served_batches(self.most_rows)

    @property
    def memory_bytes(self) -> int:
        return self.executor.memory_bytes

    def time_engine(self, shapes: Sequence[Shape], runs: int) -> list[float]:
        return [self.executor.time_engine(shapes, 10) for _ in range(runs)]

    def start_batching(self) -> Batcher:
        batches = [(n,) for n in self._batches] if self.manifest.batchable else [()]
        self.executor.warm_up(
            [tuple(rows + x.opt_shape[len(rows) :] for x in self.manifest.inputs) for rows in batches]
        )
        return super().start_batching()

    def _decode(self, content: bytes, label: str, recipe: Letterbox, max_pixels: int) -> Any:
        decoder = self._jpeg if recipe.fit == "pad" else None  # only the CPU can crop
        on_gpu = decoder and decoder.decode(content, min(max_pixels, _MOST_GPU_PIXELS))
        return on_gpu or decode_image(content, label, max_pixels)

    def _infer_images(self, placed: Sequence[Placed], recipe: Letterbox, batch: int) -> Outputs:
        # A cropped image already has the input's size, so the kernel only converts it.
        return self.executor.infer_pictures([pixels for pixels, _ in placed], recipe, batch)

    def _compiled_batch(self, rows: int) -> int:
        return next((n for n in self._batches if n >= rows), rows)


def pipeline_for(manifest: Manifest, executor: Executor, jpeg: JpegDecoder | None = None) -> Pipeline:
    on_gpu = executor.device.startswith("cuda")
    return GpuPipeline(manifest, executor, jpeg) if on_gpu else Pipeline(manifest, executor)


def served_batches(most: int) -> list[int]:
    """On a GPU each batch size costs a context and a CUDA graph, so the service uses only these."""
    return sorted({most, *(2**n for n in range(most.bit_length()))})
