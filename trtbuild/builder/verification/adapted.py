"""Compare an ONNX model that takes images with ONNX Runtime, on images that are prepared as it wants them."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np

from trtbuild.builder.samples import Samples, read_samples, synthetic_images, variants
from trtbuild.builder.verification.given import in_batch
from trtbuild.builder.verification.run import Findings
from trtbuild.core.bundle.head import HEAD_TENSORS
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.decode import Pixels
from trtbuild.core.images.placement import WIDE_AND_TALL, padded_sizes
from trtbuild.core.images.preprocessing import preprocessed
from trtbuild.core.tasks import task_for
from trtbuild.runtime.selfcheck.compare import (
    Comparison,
    Jumps,
    Outputs,
    Run,
    describe_failure,
    failures,
    row_of,
    tipping_slack,
    with_flips,
)
from trtbuild.runtime.selfcheck.heads import BEST_SCORES, CLASS_SCORES, of_the_file, with_selection
from trtbuild.runtime.selfcheck.probes import SIZE, Probe, dense_probe, image_input

_NO_DETECTION = (
    "The best scores agree, but no sample had a detection, and the model ranks its rows, so no box was compared. "
    "Give calibration images of your objects."
)
_TIPPED = "ONNX Runtime's own answer moves as far when rounding tips values over to the next 8-bit level."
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
    jumps: Jumps
    unquantised: Run | None = None
    """The FP32 model, if `reference` simulates one that was quantised here."""
    _expected: dict[tuple[int, ...], Outputs] = field(default_factory=dict)

    def compare(self, run: Run, arithmetic: str, batches: list[int], rect: bool = False) -> Findings:
        """`run` is either plan. Both are held to the same boxes and scores. `rect` adds `own_sizes`."""
        samples = self.samples or read_samples(None)
        comparison = self._compared(run, arithmetic, samples, batches, rect, tipping=False)
        findings = Findings(str(samples), comparison.checks(), batches=set(batches))
        if self.head:
            findings.detections = comparison.matched
            findings.doubts += [_NO_DETECTION] * (self._ranks(self.jumps.tensors) and not comparison.matched)
        if self.unquantised:
            noise = self._compared(self.unquantised, arithmetic, samples, batches, rect, tipping=False)
            findings.checks = with_flips(findings.checks, noise.checks())
        elif self._quantises and (over := failures(findings.checks)):
            beyond_tipping = self._compared(run, arithmetic, samples, batches, rect, tipping=True)
            if not failures(beyond_tipping.checks()):
                findings.checks = [check for check in findings.checks if check not in over]
                findings.doubts += [f"{describe_failure(check)}. {_TIPPED}" for check in over]
        return findings

    def _compared(
        self, run: Run, arithmetic: str, samples: Samples, batches: list[int], rect: bool, *, tipping: bool
    ) -> Comparison:
        comparison = Comparison(self.manifest.options, arithmetic, self.jumps.probabilities)
        for index, inputs in enumerate(self._cases(samples, batches, rect)):
            if (key := (index, *batches)) not in self._expected:
                self._expected[key] = self._selected(inputs, self.reference(inputs))
            actual, expected = self._selected(inputs, run(inputs)), self._expected[key]
            steady = {x: expected[x] for x in self._steady(actual, self.jumps.tensors)}
            slack = self._slack(inputs, steady) if tipping else _sigmoid_rounding(steady)
            for row in range(len(inputs[self._input])):
                own = row_of(slack, row)
                for name, truth in row_of(steady, row).items():
                    comparison.add_tensor(name, actual[name][row : row + 1], truth, own.get(name, 0))
            if self.head:
                comparison.add_detections(actual, expected)
            comparison.add_answers(task_for(self.manifest), actual, expected)
        return comparison

    def probes(self, arithmetic: str, most_rows: int) -> Iterator[Probe]:
        # All of a grey border would tip to the next 8-bit level at once, too rarely for the slack to show it.
        height, width = (side if self._quantises else min(side, _PROBE_SIDE) for side in self.preprocess.size)
        for pixels in synthetic_images():
            image: Any = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
            yield self._probe(image, self.preprocess.size)

    def rect_probes(self, whole: Probe) -> list[Probe]:
        image = whole.inputs["images"]
        probes = {size: self._probe(image[: size[0], : size[1]], size) for size in self.own_sizes}
        return [probe._replace(shapes={SIZE: np.array(size)}) for size, probe in probes.items()]

    @property
    def own_sizes(self) -> list[tuple[int, int]]:
        """The inputs of a wide and a tall image, where each image has one of its own."""
        follows = self.manifest.options.rect or self.preprocess.fit == "proportional"
        return padded_sizes(self.preprocess, WIDE_AND_TALL) if follows else []

    def _probe(self, image: Pixels, size: tuple[int, int]) -> Probe:
        inputs = {self._input: image_input(image, self.preprocess.at(size))}
        expected = self._selected(inputs, self.reference(inputs))
        steady = {name: expected[name] for name in self._steady(expected, self.jumps.unbounded)}
        return _probe(image, steady, self._slack(inputs, steady))

    def _slack(self, inputs: Outputs, expected: Outputs) -> Outputs:
        return tipping_slack(expected, [self._selected(inputs, y) for y in self.jumps.other_answers(inputs)])

    @property
    def _input(self) -> str:
        return self.manifest.inputs[0].name

    @property
    def _quantises(self) -> bool:
        return self.manifest.options.precision in ("int8", "fp8")

    def _ranks(self, jumping: Set[str]) -> bool:
        return bool(self.manifest.adapter and self.manifest.adapter.output in jumping)

    def _steady(self, outputs: Outputs, jumping: Set[str]) -> list[str]:
        """The tensors that can be compared value by value."""
        if not self.head:
            return list(outputs)
        own = [] if self.manifest.plan_is_head else [y.name for y in self.manifest.outputs]
        names = [BEST_SCORES] if self._ranks(jumping) else [_BOXES, CLASS_SCORES, _EXTRAS]
        names += ["prototypes", *(of_the_file(name) for name in own if name not in jumping)]
        return [name for name in names if name in outputs]

    def _selected(self, inputs: Outputs, outputs: Outputs) -> Outputs:
        if not self.head or CLASS_SCORES in outputs:
            return outputs
        head = self.head(inputs, outputs)
        own = {of_the_file(name): y for name, y in outputs.items()}
        return {**own, **with_selection(lambda _: head, self.manifest)(inputs)}

    def _cases(self, samples: Samples, batches: list[int], rect: bool) -> Iterator[Outputs]:
        """Each batch size and every sample at the opt size, and one sample at each extreme."""
        if samples.tensors:
            yield from samples.tensors
            yield from (in_batch(samples.tensors, [self._input], rows) for rows in batches[1:])
            return
        images, count, options = variants(samples.images), len(samples.images), self.manifest.options
        preprocess, usual = self.preprocess, options.size or self.preprocess.size
        groups = [(rows, usual) for rows in [*batches, *[1] * (count - sum(batches))]]
        extremes = [options.min_size, options.max_size]
        if self.own_sizes:  # no image gets the smallest input, or the largest if that only bounds each side
            extremes = [options.max_size] * bool(options.rect) + [*self.own_sizes] * rect
        if preprocess.fit == "proportional":
            preprocess = preprocess.model_copy(update={"fit": "stretch"})
        groups += [(1, size) for size in extremes if size and size != usual]
        start = 0
        for rows, size in groups:
            chosen = [images[(start + row) % len(images)] for row in range(rows)]
            yield {self._input: preprocessed(chosen, preprocess.at(size))[0]}
            start += rows


def _sigmoid_rounding(expected: Outputs) -> Outputs:
    """ONNX Runtime's sigmoid is no finer near 0 than FP32 is near 1, which shows in the logits of an empty scene."""
    return {x: 2.0**-23 * (1 + np.exp(-expected[x])) for x in (CLASS_SCORES, BEST_SCORES) if x in expected}


def _probe(image: Pixels, answers: Outputs, slack: Outputs) -> Probe:
    """Slack is looked up under a plan's own name for an output. Where that is ambiguous, the head's is kept."""
    prefix = of_the_file("")
    own = {name: name.removeprefix(prefix) for name in slack if name.startswith(prefix)}
    kept = {name: y for name, y in answers.items() if own.get(name) not in slack}
    renamed = {own.get(name, name): slack[name] for name in kept if name in slack}
    return dense_probe(image, kept)._replace(slack=dense_probe(image, renamed).answers)
