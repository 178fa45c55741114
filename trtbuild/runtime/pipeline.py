"""Prepare, run and select: in the caller's thread for `Model`, or in shared batches for the service."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtbuild.core.bundle.files import source_name
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.notation import parse_size
from trtbuild.core.bundle.preprocess import Preprocess, check_multiple
from trtbuild.core.bundle.tensors import Shape
from trtbuild.core.errors import InputError
from trtbuild.core.images.decode import ImageInput, decode_image, read_image
from trtbuild.core.images.placement import Placement
from trtbuild.core.images.preprocessing import Placed, input_batch, place
from trtbuild.core.tasks import gives_results, result_of
from trtbuild.core.tasks.results import Result
from trtbuild.core.tasks.thresholds import Thresholds
from trtbuild.runtime.batcher import Batcher
from trtbuild.runtime.selection.rows import Selected, result_of_rows
from trtbuild.runtime.tensors import Executor, Outputs, TensorLike, check_inputs, shape_and_dtype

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
        self._preprocess = manifest.letterbox if gives_results(manifest) else None

    @property
    def memory_bytes(self) -> int:
        return 2 * self.manifest.files[source_name(self.manifest)].bytes  # the weights, and a packed copy

    @functools.cached_property
    def defaults(self) -> Thresholds:
        return Thresholds.of(self.manifest)

    def predict(
        self, images: Iterable[ImageInput], size: Any = None, thresholds: Thresholds | None = None
    ) -> list[Result]:
        preprocess, wanted = self.preprocess(size), thresholds or self.defaults
        return list(
            self.run_pictures((read_image(x, f"Image {i}") for i, x in enumerate(images)), preprocess, wanted)
        )

    def run_pictures(
        self, images: Iterator[Any], preprocess: Preprocess, wanted: Thresholds
    ) -> Iterator[Result]:
        """In order, a batch at a time."""
        jobs = (ImageJob(*place(image, preprocess), wanted) for image in images)
        while batch := list(itertools.islice(jobs, self.manifest.options.max_batch)):
            yield from self._run_images(batch, preprocess, len(batch))

    def read_picture(self, image: ImageInput, index: int, preprocess: Preprocess) -> Any:
        """An RGB array or, on a GPU, perhaps a `DevicePicture`."""
        return read_image(image, f"Image {index}")

    def shared(self, image: Any, preprocess: Preprocess) -> Any:
        """The image, put where many jobs can each take a window of it."""
        return image

    def infer(self, inputs: Mapping[str, TensorLike], on_device: bool = False) -> dict[str, Any]:
        if on_device:
            raise InputError(
                "on_device needs a GPU, and this model runs on the CPU. Load it with device=cuda."
            )
        self._check(inputs)
        return self.executor.infer(inputs)

    def time_engine(self, shapes: Sequence[Shape], runs: int) -> list[float]:
        """Seconds for each run of the bare engine. Only a GPU runs one."""
        return []

    def preprocess(self, size: Any) -> Preprocess:
        """How to prepare images for an input of `size`, or of the tuned size."""
        if (preprocess := self._preprocess) is None:
            raise InputError("This engine returns raw tensors, not detections. Use infer, or /v2 over HTTP.")
        if size is None:
            return preprocess
        size, options = parse_size(size), self.manifest.options
        low, high = options.min_size or preprocess.size, options.max_size or preprocess.size
        if not all(a <= side <= b for a, side, b in zip(low, size, high, strict=True)):
            allowed = " to ".join(f"{h}x{w}" for h, w in dict.fromkeys([low, high]))
            raise InputError(f"The size {size[0]}x{size[1]} is outside what this engine takes, {allowed}.")
        check_multiple("size", size, preprocess.stride)
        return preprocess.model_copy(update={"size": size})

    def start_batching(self) -> Batcher:
        """Warm up, and start the threads that run `Work`. Close the batcher before the executor."""
        if gives_results(self.manifest):
            preprocess = self.preprocess(None)
            self._run_images(
                [self.prepare_picture(np.zeros((1, 1, 3), np.uint8), preprocess)[1]], preprocess, 1
            )
        return Batcher([self._run_batch] * self.lanes, self.most_rows)

    def prepare_image(
        self,
        content: bytes,
        label: str,
        preprocess: Preprocess,
        max_pixels: int,
        thresholds: Thresholds | None = None,
    ) -> Work:
        """From an image's file. It needs no batch, so any thread can do it. The job's answer is a `Result`."""
        return self.prepare_picture(
            self.decode(content, label, preprocess, max_pixels), preprocess, thresholds
        )

    def prepare_picture(
        self, image: Any, preprocess: Preprocess, thresholds: Thresholds | None = None
    ) -> Work:
        """From an RGB array or, on a GPU, a `DevicePicture`. Jobs with different thresholds share a batch."""
        return preprocess, ImageJob(*place(image, preprocess), thresholds or self.defaults), 1

    def prepare_tensors(self, tensors: Outputs) -> Work:
        """The job's answer is the outputs by name."""
        self._check(tensors)
        rows = {x.shape[:1] for x in tensors.values()}
        if not self.manifest.shares_batches or len(rows) > 1:
            return object(), tensors, self.most_rows
        return tuple(tensors[info.name].shape[1:] for info in self.manifest.inputs), tensors, rows.pop()[0]

    def close(self) -> None:
        self.executor.close()

    def _check(self, inputs: Mapping[str, TensorLike]) -> None:
        check_inputs(inputs, self.manifest.inputs)
        if preprocess := self.manifest.letterbox:
            _, first, second, third = shape_and_dtype(inputs[self.manifest.inputs[0].name])[0]
            check_multiple(
                "images",
                (second, third) if preprocess.layout == "NCHW" else (first, second),
                preprocess.stride,
            )

    def _run_batch(self, kind: Hashable, payloads: list[Any]) -> list[Any]:
        if isinstance(kind, Preprocess):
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

    def decode(self, content: bytes, label: str, preprocess: Preprocess, max_pixels: int) -> Any:
        return decode_image(content, label, max_pixels)

    def _run_images(self, jobs: Sequence[ImageJob], preprocess: Preprocess, batch: int) -> list[Result]:
        pixels = input_batch([Placed(job.pixels, job.at) for job in jobs], preprocess)
        inputs = {self.manifest.inputs[0].name: pixels}
        if select := getattr(self.executor, "select", None):
            return self._results_of_rows(select(inputs, [job.thresholds for job in jobs]), jobs)
        return self._filtered_results(self.executor.infer(inputs), jobs)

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
