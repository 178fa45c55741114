"""A runner takes a batch, and gives its results or tensors. It is chosen once, when a bundle is loaded."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtbuild.core.bundle.files import source_name
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.bundle.tensors import Shape
from trtbuild.core.errors import InputError
from trtbuild.core.files import read_bytes
from trtbuild.core.images.decode import MAX_PIXELS, open_image
from trtbuild.core.images.image import HostImage, Image
from trtbuild.core.images.placement import Placement
from trtbuild.core.images.preprocessing import input_batch
from trtbuild.core.tasks import result_of
from trtbuild.core.tasks.results import Result
from trtbuild.core.tasks.thresholds import Thresholds
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.input_pool import InputPool
from trtbuild.runtime.selection.cpu import select
from trtbuild.runtime.selection.rows import Selected, as_outputs, kernel_head, result_of_rows
from trtbuild.runtime.tensors import Outputs, TensorLike
from trtbuild.runtime.user_code import UserCode

PendingImage = Image | Callable[[], Image]
"""An image, or the work of decoding one, which any thread may do."""
Network = Callable[[Mapping[str, TensorLike]], Outputs]


class ImageJob(NamedTuple):
    image: Image
    at: Placement
    thresholds: Thresholds


class Runner(ABC):
    """Any thread may call it."""

    gpu: Gpu | None = None
    slots = 1
    """How many batches it is worth having in flight."""

    def __init__(self, manifest: Manifest, device: str) -> None:
        self.manifest, self.device = manifest, device
        self.most_rows = manifest.options.max_batch if manifest.batchable else 1
        """Of a batch that separate requests share."""
        self.input_pool = InputPool(lambda size: np.empty(size, np.uint8))
        self.user_code = UserCode()

    @property
    @abstractmethod
    def memory_bytes(self) -> int: ...

    @abstractmethod
    def predict(self, jobs: Sequence[ImageJob], preprocess: Preprocess, batch: int) -> list[Result]:
        """`batch` may have more rows than there are jobs."""

    @abstractmethod
    def infer(self, inputs: Mapping[str, TensorLike], on_device: bool = False) -> dict[str, Any]: ...

    @abstractmethod
    def infer_head(self, inputs: Mapping[str, TensorLike]) -> Outputs:
        """The outputs of the head plan, or else of the only plan."""

    def outputs_of_head(self, head: Outputs) -> Outputs:
        """`infer`'s outputs, from `infer_head`'s. Those of an ONNX detector's file do not follow from them."""
        manifest = self.manifest
        if manifest.infer_selects:
            built = [self.built_thresholds] * len(head["class_logits"])
            head = head | as_outputs([x.rows for x in select(kernel_head(manifest), head, built)], manifest)
        return {y.name: head[y.name].astype(y.dtype, copy=False) for y in manifest.outputs}

    @abstractmethod
    def warm_up(self, preprocess: Preprocess, batches: Sequence[int] = ()) -> None:
        """Do now what a first `predict` would wait for: at these batch sizes, or at all that `batch_for` gives."""

    def warm_up_infer(self) -> None:  # noqa: B027
        """Likewise for `infer`."""

    def take(self, source: Any, label: str, copy: bool = False, bgr: bool = False) -> PendingImage:
        """From what a caller gave, on the caller's thread. With `copy`, the caller may then reuse its array.

        `bgr` is the order of an array's channels. Everything else states its own.
        """
        if isinstance(source, Image):
            return source
        if isinstance(source, np.ndarray):
            image = open_image(source.copy() if copy else source, label)
            return image.swapped() if bgr else image
        if isinstance(source, (str, os.PathLike)):
            return functools.partial(self.decode, read_bytes(Path(source)), str(source))
        if isinstance(source, (bytes, bytearray, memoryview)):
            return functools.partial(self.decode, bytes(source), label)
        return open_image(source, label)

    def decode(self, content: bytes, label: str, max_pixels: int = MAX_PIXELS) -> Image:
        return open_image(content, label, max_pixels)

    def share(self, image: Image) -> Image:
        """The image, put where many jobs can each take a window of it."""
        return image

    def batch_for(self, rows: int) -> int:
        """`rows`, rounded up to a batch size that `warm_up` prepares."""
        return rows

    def time_engine(self, shapes: Sequence[Shape], runs: int) -> list[float]:
        """Seconds for each run of the bare engine. Only a GPU runs one."""
        return []

    def close(self) -> None:  # noqa: B027
        """Wait for the calls that are running, and free what the garbage collector would free too late."""

    @functools.cached_property
    def built_thresholds(self) -> Thresholds:
        return Thresholds.of(self.manifest)

    def _results_of_rows(self, selected: Sequence[Selected], jobs: Sequence[ImageJob]) -> list[Result]:
        return [
            result_of_rows(*own, at, self.manifest, self.device, image.notes)
            for own, (image, at, _) in zip(selected, jobs, strict=True)
        ]

    def _results_of_outputs(self, outputs: Outputs, jobs: Sequence[ImageJob]) -> list[Result]:
        """From a plan that has applied the built thresholds itself."""
        results = []
        for index, (image, at, wanted) in enumerate(jobs):
            result = result_of(outputs, index, at, self.manifest, self.device, image_notes=image.notes)
            results.append(result if wanted == self.built_thresholds else wanted.applied(result))
        return results


class CpuRunner(Runner):
    """Torch's reference or ONNX Runtime, with preprocessing and selection in numpy."""

    def __init__(self, manifest: Manifest, network: Network, second: Network | None = None) -> None:
        """`network` stands for the head plan, if the bundle has one. `second` is for `infer`, if that differs."""
        super().__init__(manifest, "cpu")
        self.network, self._second = network, second
        self._head = kernel_head(manifest) if manifest.head_outputs else None

    @property
    def memory_bytes(self) -> int:
        packed_copies = 3 if self.manifest.options.rect else 1  # other shapes want other layouts
        return (1 + packed_copies) * self.manifest.files[source_name(self.manifest)].bytes

    def predict(self, jobs: Sequence[ImageJob], preprocess: Preprocess, batch: int) -> list[Result]:
        images = input_batch([(job.image.pixels(), job.at) for job in jobs], preprocess)
        outputs = self.network({self.manifest.inputs[0].name: images})
        if self._head is None:
            return self._results_of_outputs(outputs, jobs)
        return self._results_of_rows(select(self._head, outputs, [job.thresholds for job in jobs]), jobs)

    def infer(self, inputs: Mapping[str, TensorLike], on_device: bool = False) -> dict[str, Any]:
        if on_device:
            raise InputError(
                "on_device needs a GPU, and this model runs on the CPU. Load it with device=cuda."
            )
        return self.outputs_of_head((self._second or self.network)(inputs))

    def infer_head(self, inputs: Mapping[str, TensorLike]) -> Outputs:
        return self.network(inputs)

    def warm_up(self, preprocess: Preprocess, batches: Sequence[int] = ()) -> None:
        blank = HostImage(np.zeros((1, 1, 3), np.uint8))
        self.predict([ImageJob(blank, Placement.of(1, 1, preprocess), self.built_thresholds)], preprocess, 1)
