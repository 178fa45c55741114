"""Small inputs with the reference's answers: what a bundle keeps for the check at load, and how it is judged."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from trtbuild.core.bundle.manifest import Check, Manifest
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.decode import Pixels
from trtbuild.core.images.placement import Placement
from trtbuild.core.images.preprocessing import input_batch
from trtbuild.core.tasks import task_of
from trtbuild.runtime.selfcheck.compare import (
    Comparison,
    Kept,
    Outputs,
    Run,
    row_of,
    with_limits,
    worst_of,
)
from trtbuild.runtime.selfcheck.heads import CLASS_SCORES, of_the_file
from trtbuild.runtime.selfcheck.tolerances import TOLERANCES, Tolerance

Array = NDArray[Any]
PERIOD = 8191
"""A drawn tensor repeats after this many values. It is prime, so that rows and planes differ."""
SIZE = "size"
_MOST_VALUES, _MOST_LOGITS, _CANDIDATES = 4096, 1024, 512
# A median is held to the tolerance itself. One detection alone is wrong only when it is this many times as far off.
_OUTLIER = 3
_LOGITS = "class_logits"
"""Only a head plan gives them. They show a fault where scores are too near 0 or 1 to."""


class Probe(NamedTuple):
    inputs: dict[str, Array]
    """A small image, or the values that each input repeats."""
    shapes: dict[str, Array]
    """Of the tensor inputs. An image has `SIZE` here if its input is a smaller one, which only a head plan takes."""
    answers: dict[str, Array]
    """Some of each output's values."""
    slack: dict[str, Array]
    candidates: dict[str, Array]
    """A detector's best boxes before NMS, best first. Which of them NMS keeps can turn on a near tie."""

    @property
    def size(self) -> tuple[int, int] | None:
        return tuple(self.shapes[SIZE].tolist()) if SIZE in self.shapes.keys() - self.inputs else None

    def forms(self) -> list["Probe"]:
        """The strictest first. On a mostly grey input the logits may vary too little to be compared."""
        if not (self.candidates and _LOGITS in self.answers):
            return [self]
        return [self, self._replace(answers={name: y for name, y in self.answers.items() if name != _LOGITS})]


def dump_probes(probes: Sequence[Probe]) -> bytes:
    return safetensors.numpy.save(
        {
            f"{index}/{part}/{name}": np.ascontiguousarray(array)
            for index, probe in enumerate(probes)
            for part, arrays in probe._asdict().items()
            for name, array in arrays.items()
        }
    )


def load_probes(content: bytes) -> list[Probe]:
    probes: dict[int, Probe] = {}
    for key, array in safetensors.numpy.load(content).items():
        index, part, name = key.split("/", 2)
        probe = probes.setdefault(int(index), Probe({}, {}, {}, {}, {}))
        if part in Probe._fields:  # a later release may store more
            getattr(probe, part)[name] = array
    return [probes[index] for index in sorted(probes)]


def _some(array: Array, most: int = _MOST_VALUES) -> Array:
    """Values from all over `array`. The multiplier is a prime that no axis' length is a multiple of."""
    flat = array.reshape(-1)
    return flat if flat.size <= most else flat[np.arange(most) * 2_147_483_647 % flat.size]


def tensor_probe(inputs: Outputs, expected: Outputs, slack: Mapping[str, Array]) -> Probe:
    return Probe(
        {name: x.reshape(-1)[:PERIOD].copy() for name, x in inputs.items()},
        {name: np.array(x.shape, np.int64) for name, x in inputs.items()},
        {name: _some(y) for name, y in expected.items()},
        {name: _some(slack[name]) for name in expected if name in slack},
        {},
    )


def dense_probe(image: Pixels, expected: Outputs) -> Probe:
    return Probe({"images": image}, {}, {name: _some(y) for name, y in expected.items()}, {}, {})


def image_probe(image: Pixels, before_nms: Outputs, manifest: Manifest) -> Probe:
    dense, candidates = [y.name for y in manifest.outputs], {}
    if manifest.options.nms != "none":
        per_box = task_of(before_nms).outputs
        dense = [name for name in dense if name in before_nms and name not in per_box]
        scores = before_nms["scores"][0]
        best = np.argpartition(-scores, min(_CANDIDATES, scores.size) - 1, axis=None)[:_CANDIDATES]
        anchors, labels = np.unravel_index(best[np.argsort(-scores.flat[best], kind="stable")], scores.shape)
        candidates = {name: before_nms[name][0, anchors] for name in per_box if name != "scores"}
        candidates |= {"scores": scores[anchors, labels], "labels": labels.astype(np.int32)}
    answers = {name: _some(before_nms[name]) for name in dense}
    if manifest.head_outputs and manifest.head and manifest.head.boxes != "corners":
        answers[_LOGITS] = _some(before_nms[_LOGITS], _MOST_LOGITS)
    return Probe({"images": image}, {}, answers, {}, candidates)


def probe_canvas(image: Pixels, preprocess: Preprocess) -> Pixels:
    """The image in two opposite corners of a grey input. Nothing is scaled, so every machine makes the same."""
    canvas, (height, width, _) = np.full((*preprocess.size, 3), preprocess.fill, np.uint8), image.shape
    if canvas.shape[0] >= 2 * height or canvas.shape[1] >= 2 * width:
        canvas[-height:, -width:] = image
    canvas[:height, :width] = image
    return canvas


def image_input(image: Pixels, preprocess: Preprocess) -> Array:
    return input_batch(
        [(probe_canvas(image, preprocess), Placement.unscaled(preprocess.size))],
        preprocess,
    )


def _inputs(probe: Probe, manifest: Manifest) -> Outputs:
    if preprocess := manifest.letterbox:
        sized = preprocess.at(probe.size or preprocess.size)
        return {manifest.inputs[0].name: image_input(probe.inputs["images"], sized)}
    return {name: np.resize(values, probe.shapes[name].tolist()) for name, values in probe.inputs.items()}


def compare_probes(
    probes: Sequence[Probe],
    run: Run,
    manifest: Manifest,
    arithmetic: str,
    built: Sequence[Check],
    rows: int = 0,
) -> list[Check]:
    """Run each probe alone, or a batch of `rows` filled with them in turn. `built` has the build's own limits."""
    inputs = [_inputs(probe, manifest) for probe in probes]
    results = zip(probes, map(run, inputs), strict=True) if not rows else None
    if results is None:
        filled = list(itertools.islice(itertools.cycle(inputs), rows))
        outputs = run({name: np.concatenate([each[name] for each in filled]) for name in inputs[0]})
        results = zip(itertools.cycle(probes), (row_of(outputs, row) for row in range(rows)), strict=False)
    comparison, checks = Comparison(manifest.options, arithmetic), []
    for probe, actual in results:
        for name, expected in _answers_for(probe, actual, manifest).items():
            most = _MOST_LOGITS if name == _LOGITS and probe.candidates else _MOST_VALUES
            comparison.add_tensor(name, _some(actual[name], most), expected, probe.slack.get(name, 0))
        if probe.candidates:
            checks += _detection_checks(Kept.of(actual, 0), probe, manifest.options, TOLERANCES[arithmetic])
    raised = {(check.what, check.metric): check.limit for check in built}
    return with_limits(worst_of([*comparison.checks(), *checks]), raised)


def _answers_for(probe: Probe, actual: Outputs, manifest: Manifest) -> Outputs:
    """A detector's two plans have different outputs, and a probe has answers for each."""
    if not manifest.adapter:
        return (probe if _LOGITS in actual else probe.forms()[-1]).answers
    stored = {name: name if CLASS_SCORES in actual else of_the_file(name) for name in actual}
    return {name: probe.answers[key] for name, key in stored.items() if key in probe.answers}


def _same_object(options: BuildOptions, tolerance: Tolerance) -> float:
    """The least overlap of a box with one that stands in for it, or that suppressed it."""
    return max(min(options.iou, tolerance.iou) - _OUTLIER * (1 - tolerance.iou), 0)


def sure_candidates(probe: Probe, options: BuildOptions, tolerance: Tolerance) -> Kept:
    """Those well above every cut that no better one overlaps. Each is kept, or else one that tied with it."""
    candidates = Kept(probe.candidates)
    cut = max([options.conf, *candidates.scores[options.max_candidates :][:1]])
    high = candidates.take(candidates.scores > cut + min(_OUTLIER * tolerance.score, (1 - cut) / 2))
    beaten = np.tril(high.overlaps(high) > _same_object(options, tolerance), -1)
    return high.take(np.flatnonzero(~beaten.any(axis=1)))


def _detection_checks(found: Kept, probe: Probe, options: BuildOptions, tolerance: Tolerance) -> list[Check]:
    """Whether `found` is what NMS could make of the candidates, however it broke their ties."""
    candidates, sure = Kept(probe.candidates), sure_candidates(probe, options, tolerance)
    margin, box_margin = _OUTLIER * tolerance.score, 1 - tolerance.iou
    box_gaps, score_gaps = 1 - found.overlaps(candidates), np.abs(found.scores[:, None] - candidates.scores)
    gaps = np.nan_to_num(np.maximum(box_gaps / box_margin, score_gaps / tolerance.score), nan=np.inf)
    gaps[found.labels[:, None] != candidates.labels] = np.inf
    rows = np.flatnonzero(gaps.min(axis=1) <= _OUTLIER)
    columns = gaps[rows].argmin(axis=1)
    # A detection near the lowest stored score may come from a candidate that is not stored.
    false = np.delete(~(found.scores <= candidates.scores[-1] + margin), rows).sum()

    covered = (sure.overlaps(found) >= _same_object(options, tolerance)) & (
        found.scores >= sure.scores[:, None] - margin
    )
    crowded_out = len(found.scores) == options.max_det and sure.scores <= found.scores[-1] + margin
    missed = (~covered.any(axis=1) & ~np.asarray(crowded_out)).sum()
    rivals = options.agnostic | (found.labels[:, None] == found.labels)
    doubled = np.tril(rivals & (found.overlaps(found) > options.iou + box_margin), -1).any(axis=1).sum()

    total = max(len(found.scores) + len(sure.scores), 1)
    checks = [
        Check(what="detections", metric=f"share {fault}", measured=count / total, limit=tolerance.unmatched)
        for fault, count in (
            ("that the reference lacks", false),
            ("missed", missed),
            ("not suppressed", doubled),
        )
    ]
    if rows.size:
        medians = {
            ("detections", "1 - median IoU", round(box_margin, 6)): box_gaps[rows, columns],
            ("detections", "median score error", tolerance.score): score_gaps[rows, columns],
        }
        for name, values in found.extras.items():
            errors = [candidates.extra_error(name, c, values[r]) for r, c in zip(rows, columns, strict=True)]
            medians[name, "median error / size, of matched detections", tolerance.rms] = np.array(errors)
        checks += [
            Check(what=what, metric=metric, measured=float(np.median(each)), limit=limit)
            for (what, metric, limit), each in medians.items()
        ]
    return checks
