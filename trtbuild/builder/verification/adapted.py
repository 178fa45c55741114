"""Compare an ONNX model that takes images with ONNX Runtime, on images that are prepared as it wants them."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from typing import Any

import cv2

from trtbuild.builder.samples import Samples, read_samples, synthetic_images, variants
from trtbuild.builder.verification.given import in_batch
from trtbuild.builder.verification.run import Findings
from trtbuild.core.bundle.head import HEAD_TENSORS
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.preprocessing import preprocessed
from trtbuild.runtime.selfcheck.compare import Comparison, Outputs, Run, row_of
from trtbuild.runtime.selfcheck.heads import BEST_SCORES, CLASS_SCORES, of_the_file, with_selection
from trtbuild.runtime.selfcheck.probes import Probe, dense_probe, image_input

_NO_DETECTION = (
    "The best scores agree, but no sample had a detection, and the model ranks its rows, so no box was compared. "
    "Give calibration images of your objects."
)
_BOXES, _SCORES, _, _EXTRAS = HEAD_TENSORS
_PROBE_SIDE = 96


@dataclass(frozen=True)
class AdaptedVerifier:
    manifest: Manifest
    preprocess: Preprocess
    reference: Run
    head: Callable[[Outputs, Outputs], Outputs] | None
    """From a detector's inputs and its own outputs, the head plan's."""
    samples: Samples | None
    jumping: Set[str]
    """The tensors whose rows a near tie can reorder."""
    _expected: dict[tuple[int, ...], Outputs] = field(default_factory=dict)

    def compare(self, run: Run, arithmetic: str, batches: list[int]) -> Findings:
        """`run` is either plan. Both are held to the same boxes and scores."""
        comparison, samples = (
            Comparison(self.manifest.options, arithmetic),
            self.samples or read_samples(None),
        )
        for index, inputs in enumerate(self._cases(samples, batches)):
            if (key := (index, *batches)) not in self._expected:
                self._expected[key] = self._selected(inputs, self.reference(inputs))
            actual, expected = self._selected(inputs, run(inputs)), self._expected[key]
            for row in range(len(inputs[self._input])):
                found, truth = (
                    row_of({x: each[x] for x in self._steady(actual)}, row) for each in (actual, expected)
                )
                for name in truth:
                    comparison.add_tensor(name, found[name], truth[name])
            if self.head:
                comparison.add_detections(actual, expected)
        findings = Findings(str(samples), comparison.checks(), batches=set(batches))
        if self.head:
            findings.detections = comparison.matched
            findings.doubts += [_NO_DETECTION] * (self._ranks and not comparison.matched)
        return findings

    def probes(self, arithmetic: str, most_rows: int) -> Iterator[Probe]:
        height, width = (min(side, _PROBE_SIDE) for side in self.preprocess.size)
        for pixels in synthetic_images():
            image: Any = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
            inputs = {self._input: image_input(image, self.preprocess)}
            expected = self._selected(inputs, self.reference(inputs))
            yield dense_probe(image, {name: expected[name] for name in self._steady(expected)})

    @property
    def _input(self) -> str:
        return self.manifest.inputs[0].name

    @property
    def _ranks(self) -> bool:
        return bool(self.manifest.adapter and self.manifest.adapter.output in self.jumping)

    def _steady(self, outputs: Outputs) -> list[str]:
        """The tensors that can be compared value by value."""
        if not self.head:
            return list(outputs)
        own = [] if self.manifest.plan_is_head else [y.name for y in self.manifest.outputs]
        names = [BEST_SCORES] if self._ranks else [_BOXES, CLASS_SCORES, _EXTRAS]
        names += ["prototypes", *(of_the_file(name) for name in own if name not in self.jumping)]
        return [name for name in names if name in outputs]

    def _selected(self, inputs: Outputs, outputs: Outputs) -> Outputs:
        if not self.head or CLASS_SCORES in outputs:
            return outputs
        head = self.head(inputs, outputs)
        own = {of_the_file(name): y for name, y in outputs.items()}
        return {**own, **with_selection(lambda _: head, self.manifest)(inputs)}

    def _cases(self, samples: Samples, batches: list[int]) -> Iterator[Outputs]:
        """Each batch size and every sample at the opt size, and one sample at each extreme."""
        if samples.tensors:
            yield from samples.tensors
            yield from (in_batch(samples.tensors, [self._input], rows) for rows in batches[1:])
            return
        images, count, options = variants(samples.images), len(samples.images), self.manifest.options
        groups = [(rows, self.preprocess.size) for rows in [*batches, *[1] * (count - sum(batches))]]
        groups += [
            (1, size)
            for size in (options.min_size, options.max_size)
            if size and size != self.preprocess.size
        ]
        start = 0
        for rows, size in groups:
            chosen = [images[(start + row) % len(images)] for row in range(rows)]
            yield {self._input: preprocessed(chosen, self.preprocess.model_copy(update={"size": size}))[0]}
            start += rows
