"""Compare a model that takes images with its reference."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.builder.graph import Graph
from trtbuild.builder.passes.detection import head_tensors, is_detector, logit
from trtbuild.builder.passes.pipeline import as_truth, folded
from trtbuild.builder.passes.qdq import quantize
from trtbuild.builder.reference.executor import ReferenceExecutor
from trtbuild.builder.samples import Samples, variants
from trtbuild.builder.verification.run import Findings
from trtbuild.builder.verification.synthetic import probe_images
from trtbuild.core.bundle.manifest import Check, Manifest
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.decode import Pixels
from trtbuild.core.images.placement import WIDE_AND_TALL, padded_sizes
from trtbuild.core.images.preprocessing import preprocessed
from trtbuild.core.tasks import task_for
from trtbuild.runtime.selfcheck.compare import Comparison, Outputs, Run, row_of, with_flips, worst_of
from trtbuild.runtime.selfcheck.heads import anchor_check
from trtbuild.runtime.selfcheck.probes import SIZE, Probe, image_input, image_probe, sure_candidates
from trtbuild.runtime.selfcheck.tolerances import TOLERANCES

_NO_DETECTION = (
    "The head's tensors agree, but no sample had a detection. Give calibration images of your objects."
)
_Size = tuple[int, int]
_Answer = Callable[[int, _Size], Outputs]
"""The outputs for one sample at one size."""
_LEAST_SCORE = 1e-6
_TIED_QUERIES = 0.05


@dataclass(frozen=True)
class ImageVerifier:
    manifest: Manifest
    graph: Graph
    preprocess: Preprocess
    samples: Samples

    def compare(self, run: Run, arithmetic: str, batches: list[int], rect: bool = False) -> Findings:
        """With `rect`, also on inputs that are padded only to the stride."""
        options, comparison = self.manifest.options, Comparison(self.manifest.options, arithmetic)
        candidates, anchors = 0, []
        for indices, size in self._groups(batches, rect):
            actual = run(self._inputs(indices, self.preprocess, size))
            for row, index in enumerate(indices):
                self._add(comparison, row_of(actual, row), expected := self._reference(index, size))
                anchors += [anchor_check(actual, expected)] if "anchors" in actual else []
                if self.manifest.head:
                    candidates = max(candidates, _candidates(expected["class_logits"], options))
        found = Findings(str(self.samples), comparison.checks() + worst_of(anchors), batches=set(batches))
        if self.manifest.quantization:
            found.checks = with_flips(found.checks, self._noise(rect))
        if options.nms != "none":
            found.detections = comparison.matched
            if candidates > (options.max_candidates or 0) and not self.manifest.plan_is_head:
                found.notes.append(
                    f"A sample had {candidates} candidates, over max_candidates: the plan's NMS saw only the best."
                )
        if self.manifest.head and not (candidates if found.detections is None else found.detections):
            found.doubts.append(_NO_DETECTION)
        return found

    def probes(self, arithmetic: str, most_rows: int) -> Iterator[Probe]:
        options = self.manifest.options
        if options.nms == "none" and self._has_queries:  # the rows have no firm order
            return
        for image in probe_images(self.graph, self.preprocess, options):
            probe = self._probe(image, self.preprocess.size)
            # With no detection to find, an engine that returns none would pass.
            if options.nms == "none" or sure_candidates(probe, options, TOLERANCES[arithmetic]).scores.size:
                yield probe

    def rect_probes(self, whole: Probe) -> list[Probe]:
        sizes = padded_sizes(self.preprocess, WIDE_AND_TALL)
        probes = (self._probe(whole.inputs["images"][: size[0], : size[1]], size) for size in sizes)
        return [x._replace(shapes={SIZE: np.array(size)}) for x, size in zip(probes, sizes, strict=True)]

    def _probe(self, image: Pixels, size: _Size) -> Probe:
        inputs = {"images": image_input(image, self.preprocess.plain().at(size))}
        return image_probe(image, self._before_nms(inputs), self.manifest)

    @functools.cached_property
    def _before_nms(self) -> Run:
        return ReferenceExecutor(self._as_built(self.graph).with_taps()).infer

    @property
    def _is_decoded(self) -> bool:
        return self.manifest.head is not None and self.manifest.head.boxes == "corners"

    @property
    def _has_queries(self) -> bool:
        return self._is_decoded and self.manifest.head is not None and self.manifest.head.end_to_end

    def _as_built(self, truth: Graph) -> Graph:
        """An 8-bit build is compared with a graph that rounds where it does."""
        found = self.manifest.quantization
        return quantize(folded(truth), self.manifest.options.precision, found.scales) if found else truth

    @functools.cached_property
    def _images(self) -> list[Pixels]:
        return variants(self.samples.images)

    @functools.cached_property
    def _reference(self) -> _Answer:
        return self._answers(self._as_built(as_truth(self.graph, self.manifest.options)))

    def _inputs(self, indices: list[int], form: Preprocess, size: _Size) -> Outputs:
        return {"images": preprocessed([self._images[index] for index in indices], form.at(size))[0]}

    def _answers(self, graph: Graph) -> _Answer:
        """A reference takes each image alone, once."""
        tapped = graph.with_taps()
        if is_detector(self.graph) and not self._is_decoded:
            tapped.outputs["anchors"] = head_tensors(tapped)["anchors"]
        infer, plain = ReferenceExecutor(tapped).infer, self.preprocess.plain()
        return functools.cache(lambda index, size: infer(self._inputs([index], plain, size)))

    def _add(self, comparison: Comparison, actual: Outputs, expected: Outputs) -> None:
        selects = self.manifest.options.nms != "none"
        if self._is_decoded:
            for compared in _decoded_pairs(actual, expected, ranked=self._has_queries):
                comparison.add_tensor(*compared)
        else:
            for name in self.graph.taps if selects else [name for name in expected if name != "anchors"]:
                comparison.add_tensor(name, actual[name], expected[name])
        if selects:
            comparison.add_detections(actual, expected)
        comparison.add_answers(task_for(self.manifest), actual, expected)

    def _groups(self, batches: list[int], rect: bool) -> Iterator[tuple[list[int], _Size]]:
        """Each batch size and every sample at the opt size, and one sample at each extreme."""
        options, count, start = self.manifest.options, len(self.samples.images), 0
        for rows in [*batches, *[1] * (count - sum(batches))]:
            yield [(start + row) % len(self._images) for row in range(rows)], self.preprocess.size
            start += rows
        for size in (options.min_size, options.max_size):
            if size and size != self.preprocess.size:
                yield [count - 1], size
        # The thinnest inputs leave one row or column of cells, where a shape rule is likeliest to break.
        thinnest = (1, self.preprocess.size[1]), (self.preprocess.size[0], 1)
        for size in padded_sizes(self.preprocess, (*WIDE_AND_TALL, *thinnest) * rect):
            yield [count - 1], size

    @functools.cached_property
    def _exact(self) -> _Answer:
        return self._answers(as_truth(self.graph, self.manifest.options))

    def _noise(self, rect: bool) -> list[Check]:
        """How far the quantised graph itself is from the FP32 one."""
        options = self.manifest.options
        noise = Comparison(options, options.precision)
        for (index,), size in self._groups([1], rect):
            self._add(noise, self._reference(index, size), self._exact(index, size))
        return noise.checks()


def _candidates(class_logits: NDArray[Any], options: BuildOptions) -> int:
    above = class_logits > logit(options.conf)
    count = int(np.sum(above if options.multi_label else above.any(axis=2)))
    return count if options.iou < 1 else min(count, options.max_det)


def _decoded_pairs(actual: Outputs, expected: Outputs, *, ranked: bool) -> Iterator[tuple[str, Any, Any]]:
    """What to compare for one image, if the head makes its own corners and probabilities.

    `ranked` rows are queries, which a near tie can reorder, or replace at the cut.
    """
    found, truth = _corners_and_logits(actual), _corners_and_logits(expected)
    if ranked and found[0].shape == truth[0].shape and all(np.isfinite(x).all() for x in found):
        ours, theirs = (
            np.hstack([x / max(y.std(), 1e-6) for x, y in zip(own, truth, strict=True)])
            for own in (found, truth)
        )
        gaps = np.array([np.square(ours - row).sum(axis=1) for row in theirs])
        rows = np.argsort(gaps.min(axis=1))[: len(gaps) - int(_TIED_QUERIES * len(gaps))]
        found, truth = [x[gaps.argmin(axis=1)[rows]] for x in found], [x[rows] for x in truth]
    return zip(("corners", "class_logits"), found, truth, strict=True)


def _corners_and_logits(outputs: Outputs) -> list[NDArray[Any]]:
    """Logits show errors in low scores too. A head plan has no taps, and its `class_logits` are the scores."""
    scores = outputs.get("class_scores", outputs["class_logits"])[0]
    scores = scores.clip(_LEAST_SCORE, 1 - 100 * _LEAST_SCORE)
    return [outputs["box_logits"][0], np.log(scores / (1 - scores))]
