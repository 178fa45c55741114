"""The steps of a prediction, one by one. `Model` runs them in a row, and the service on separate threads."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trtbuild.bundle.files import source_name
from trtbuild.bundle.manifest import Manifest
from trtbuild.bundle.notation import parse_size
from trtbuild.bundle.preparation import Letterbox
from trtbuild.errors import InputError
from trtbuild.frontends.sizes import check_multiple
from trtbuild.runtime.engine import EngineExecutor
from trtbuild.runtime.tensors import Executor, check_inputs
from trtbuild.vision.letterbox import Placed, input_batch, place
from trtbuild.vision.results import Result, gives_results, result_of


class Stages:
    def __init__(self, manifest: Manifest, executor: Executor) -> None:
        self.manifest, self.executor, self.device = manifest, executor, executor.device

    @property
    def memory_bytes(self) -> int:
        if isinstance(self.executor, EngineExecutor):
            return self.executor.memory_bytes
        return 2 * self.manifest.files[source_name(self.manifest)].bytes  # the weights, and a packed copy

    def compiled_batch(self, rows: int) -> int:
        """`rows`, rounded up to a batch size that `warm_up` prepares."""
        return rows if self.device == "cpu" else next((n for n in self._compiled_batches if n >= rows), rows)

    def warm_up(self) -> None:
        if isinstance(self.executor, EngineExecutor):
            batches = [(n,) for n in self._compiled_batches] if self.manifest.batchable else [()]
            self.executor.warm_up(
                [tuple(rows + x.opt_shape[len(rows) :] for x in self.manifest.inputs) for rows in batches]
            )
        if gives_results(self.manifest):
            recipe = self.recipe(None)
            self.run([place(np.zeros((1, 1, 3), np.uint8), recipe)], recipe)

    def check(self, inputs: Mapping[str, Any]) -> None:
        check_inputs(inputs, self.manifest.inputs)
        if recipe := self.manifest.letterbox:
            _, first, second, third = np.shape(inputs["images"])
            check_multiple(
                "images", (second, third) if recipe.layout == "NCHW" else (first, second), recipe.stride
            )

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

    def run(self, placed: Sequence[Placed], recipe: Letterbox, batch: int = 0) -> list[Result]:
        """`batch` rounds the batch up, for a GPU that has only some sizes compiled."""
        if isinstance(self.executor, EngineExecutor):
            # A cropped picture already has the input's size, so the kernel only converts it.
            pictures = [pixels for pixels, _ in placed]
            outputs = self.executor.infer_pictures(pictures, recipe, batch or len(placed))
        else:
            outputs = self.executor.infer({"images": input_batch(placed, recipe)})
        return [result_of(outputs, i, at, self.manifest, self.device) for i, (_, at) in enumerate(placed)]

    @functools.cached_property
    def _compiled_batches(self) -> list[int]:
        return served_batches(self.manifest.options.max_batch) if self.manifest.batchable else [1]


def served_batches(most: int) -> list[int]:
    """On a GPU each batch size costs a context and a CUDA graph, so the service uses only these."""
    return sorted({most, *(2**n for n in range(most.bit_length()))})
