"""Compare a model that takes images with its reference."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.bundle.manifest import Check, Manifest
from trtbuild.bundle.options import BuildOptions
from trtbuild.bundle.preparation import Letterbox
from trtbuild.graph import Graph
from trtbuild.passes.detection import logit
from trtbuild.passes.pipeline import as_truth, for_cpu
from trtbuild.quality.verification.compare import Comparison, Outputs, Run, row_of, with_limits
from trtbuild.quality.verification.lures import probe_images
from trtbuild.quality.verification.probes import Probe, image_input, image_probe, sure_candidates
from trtbuild.quality.verification.run import Findings
from trtbuild.quality.verification.tolerances import TOLERANCES
from trtbuild.reference.executor import ReferenceExecutor
from trtbuild.vision.letterbox import letterbox
from trtbuild.vision.samples import Samples, variants

_NO_DETECTION = (
    "The head's tensors agree, but no sample had a detection. Give calibration images of your objects."
)
_QUANTISED = "The reference was the quantised graph. Agreement, not this report, says how near it is to FP32."
# After a few layers of flips, two right runs round independently, and differ by sqrt(2) times either's noise.
_FLIPS = 2


@dataclass(frozen=True)
class PictureExaminer:
    manifest: Manifest
    graph: Graph
    recipe: Letterbox
    samples: Samples

    def compare(self, run: Run, arithmetic: str, batches: list[int]) -> Findings:
        options, reference = self.manifest.options, self._reference(self.manifest.options)
        comparison = Comparison(options, arithmetic)
        candidates = self._run(reference, run, self.recipe, batches, comparison)
        found = Findings(str(self.samples), comparison.checks(), batches=set(batches))
        if self.manifest.quantization:
            found.checks = self._allowing_for_flips(found.checks, reference)
            found.notes.append(_QUANTISED)
        if options.nms != "none":
            found.detections = comparison.matched
            if candidates > (options.max_candidates or 0):
                found.notes.append(
                    f"A sample had {candidates} candidates, over max_candidates: NMS saw only the best."
                )
        if not (candidates if found.detections is None else found.detections):
            found.doubts.append(_NO_DETECTION)
        return found

    def probes(self, arithmetic: str, most_rows: int) -> Iterator[Probe]:
        options = self.manifest.options
        before_nms = self._reference(options.model_copy(update={"nms": "none"}))
        for image in probe_images(self.graph, self.recipe, options):
            expected = before_nms({"images": image_input(image, self.recipe.plain())})
            probe = image_probe(image, expected, self.manifest)
            # With no detection to find, an engine that returns none would pass.
            if options.nms == "none" or sure_candidates(probe, options, TOLERANCES[arithmetic]).scores.size:
                yield probe

    def _reference(self, options: BuildOptions) -> Run:
        truth = as_truth(self.graph, options)
        if quantization := self.manifest.quantization:
            truth = for_cpu(self.graph, options.model_copy(update={"input": "float32"}), quantization)
        return ReferenceExecutor(truth.with_taps()).infer

    def _run(
        self, reference: Run, run: Run, form: Letterbox, batches: list[int], comparison: Comparison
    ) -> int:
        """The reference takes each image alone, once. Returns the most candidates that one had."""
        options, pictures = self.manifest.options, variants(self.samples.pictures)
        answers: dict[tuple[int, tuple[int, int]], Outputs] = {}
        for indices, size in self._groups(batches, len(pictures)):
            sized = form.model_copy(update={"size": size})
            actual = run({"images": letterbox([pictures[index] for index in indices], sized)[0]})
            for row, index in enumerate(indices):
                if (index, size) not in answers:
                    answers[index, size] = reference(
                        {"images": letterbox([pictures[index]], sized.plain())[0]}
                    )
                expected, own = answers[index, size], row_of(actual, row)
                for name in expected if options.nms == "none" else self.graph.taps:
                    comparison.add_tensor(name, own[name], expected[name])
                if options.nms != "none":
                    comparison.add_detections(own, expected)
        most = max(_candidates(expected["class_logits"], options) for expected in answers.values())
        return most if options.iou < 1 else min(most, options.max_det)

    def _groups(self, batches: list[int], distinct: int) -> Iterator[tuple[list[int], tuple[int, int]]]:
        """Each batch size and every sample at the opt size, and one sample at each extreme."""
        options, count, start = self.manifest.options, len(self.samples.pictures), 0
        for rows in [*batches, *[1] * (count - sum(batches))]:
            yield [(start + row) % distinct for row in range(rows)], self.recipe.size
            start += rows
        for size in (options.min_size, options.max_size):
            if size and size != self.recipe.size:
                yield [count - 1], size

    def _allowing_for_flips(self, checks: list[Check], quantised: Run) -> list[Check]:
        """Raise each limit to a multiple of how far the quantised graph itself is from the FP32 one."""
        options = self.manifest.options
        noise = Comparison(options, options.precision)
        exact = ReferenceExecutor(as_truth(self.graph, options).with_taps())
        self._run(exact.infer, quantised, self.recipe.plain(), [1], noise)
        return with_limits(
            checks, {(each.what, each.metric): _FLIPS * each.measured for each in noise.checks()}
        )


def _candidates(class_logits: NDArray[Any], options: BuildOptions) -> int:
    if class_logits.ndim == 2:  # a classifier always has an answer
        return 1
    above = class_logits > logit(options.conf)
    return int(np.sum(above if options.multi_label else above.any(axis=2)))
