"""Measure how far outputs are from the reference's, against the limits for their precision."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.bundle.manifest import Check
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.tasks import task_of
from trtbuild.core.tasks.detect import Detect
from trtbuild.core.tasks.task import Task
from trtbuild.runtime.selfcheck.tolerances import TOLERANCES

Outputs = Mapping[str, NDArray[Any]]
Run = Callable[[Outputs], Outputs]
_SCORE_SPREAD, _LEAST_PROBABILITY = 0.1, 1e-5
_NOT_FINITE = 1e30  # JSON has no infinity
_RMS, _MEAN = "RMS error / spread", "mean error / spread"
# After a few layers of flips, two right runs round independently, and differ by sqrt(2) times either's noise.
_FLIPS = 2
_TIPPING_SPREAD = 2  # another run may land further off than any of a few did


class Jumps(NamedTuple):
    """Where a small error does not stay small."""

    tensors: Set[str] = frozenset()
    """Those after a ranking, a comparison or a rounding."""
    unbounded: Set[str] = frozenset()
    """The others of `tensors` only follow quantisation, and `other_answers` shows how far that moves them."""
    other_answers: Callable[[Outputs], Sequence[Outputs]] = lambda _: ()
    probabilities: Set[str] = frozenset()
    """Compared as logits. In 8 bits their own error is that of a few near ties, which a few samples cannot bound."""


def tipping_slack(expected: Outputs, others: Sequence[Outputs]) -> Outputs:
    """How far each element may be off, given other right answers."""
    return {
        name: _TIPPING_SPREAD * np.max([np.abs(each[name] - y.astype(np.float32)) for each in others], axis=0)
        for name, y in expected.items()
        if others
    }


def logits_of(probabilities: NDArray[Any]) -> NDArray[Any]:
    """They show errors in low scores too."""
    bounded = probabilities.clip(_LEAST_PROBABILITY, 1 - 100 * _LEAST_PROBABILITY)  # FP16 is coarse near 1
    return np.asarray(np.log(bounded / (1 - bounded)))


def row_of(outputs: Outputs, row: int) -> Outputs:
    return {name: y[row : row + 1] for name, y in outputs.items()}


def failures(checks: Iterable[Check]) -> list[Check]:
    return [check for check in checks if check.measured > check.limit]


def worst_of(checks: Iterable[Check]) -> list[Check]:
    """One check for each thing measured."""
    worst: dict[tuple[str, str], Check] = {}
    for check in checks:
        key = check.what, check.metric
        worst[key] = max(worst.get(key, check), check, key=lambda each: each.measured)
    return list(worst.values())


def with_limits(checks: Iterable[Check], at_least: Mapping[tuple[str, str], float]) -> list[Check]:
    """Noise that raises an RMS limit mostly cancels in a mean, so a mean error gets only half of that limit."""
    limits = {
        **at_least,
        **{(what, _MEAN): x / 2 for (what, metric), x in at_least.items() if metric == _RMS},
    }
    return [
        check.model_copy(update={"limit": max(check.limit, limits.get((check.what, check.metric), 0))})
        for check in checks
    ]


def with_flips(checks: Iterable[Check], noise: Iterable[Check]) -> list[Check]:
    """An 8-bit build's limits are a multiple of `noise`: how far its simulation is from the FP32 model."""
    return with_limits(checks, {(each.what, each.metric): _FLIPS * each.measured for each in noise})


def describe_failure(check: Check) -> str:
    measured = f"{check.measured:.3g}" if check.measured < _NOT_FINITE else "not finite"
    return f"{check.what}: {check.metric} is {measured}, over {check.limit:g}"


def _share_differing(actual: NDArray[Any], expected: NDArray[Any], slack: Any) -> float:
    """Among the elements whose error has a bound."""
    excused = (slack > 0) & (np.abs(actual.astype(np.float64) - expected) <= slack)
    bounded = np.isfinite(np.broadcast_to(slack, expected.shape))
    return float(np.sum((actual != expected) & ~excused) / max(bounded.sum(), 1))


class Kept:
    """One image's detections, without their padding."""

    def __init__(self, columns: Outputs) -> None:
        self._columns, self._task = columns, cast(Detect, task_of(columns))
        self.boxes, self.scores, self.labels = columns["bboxes"], columns["scores"], columns["labels"]
        self.extras = {name: column for name, column in columns.items() if name == self._task.extra}

    @classmethod
    def of(cls, outputs: Outputs, index: int) -> Self:
        return cls(cast(Detect, task_of(outputs)).kept(outputs, index))

    def take(self, rows: NDArray[Any]) -> "Kept":
        return Kept({name: column[rows] for name, column in self._columns.items()})

    def overlaps(self, other: "Kept") -> NDArray[Any]:
        return self._task.overlaps(self._columns, other._columns)

    def extra_error(self, name: str, row: int, found: NDArray[Any]) -> float:
        truth = self.extras[name][row]
        size = self._task.extra_size(self.boxes[row], truth)
        return float(np.nan_to_num(np.sqrt(np.mean((found - truth) ** 2)) / max(size, 1e-6), nan=_NOT_FINITE))


class Comparison:
    """Accumulates over batches, keeping the worst tensor errors and every detection's fate."""

    def __init__(self, options: BuildOptions, arithmetic: str, as_logits: Set[str] = frozenset()) -> None:
        self._options, self._tolerance, self._as_logits = options, TOLERANCES[arithmetic], as_logits
        self._tensor_checks: list[Check] = []
        self._matched_ious: list[float] = []
        self._extra_errors: dict[str, list[float]] = {}
        self._unmatched = 0

    @property
    def matched(self) -> int:
        return len(self._matched_ious)

    def add_tensor(self, name: str, actual: NDArray[Any], expected: NDArray[Any], slack: Any = 0) -> None:
        """`slack` is how far each element may be off at no cost."""
        if name in self._as_logits:
            name, actual, expected = f"{name} as logits", logits_of(actual), logits_of(expected)
        limits, same_shape = self._tolerance, actual.shape == expected.shape
        if expected.dtype.kind != "f":
            differing = _share_differing(actual, expected, slack) if same_shape else 1
            self._note(name, "share of values that differ", differing, limits.unmatched)
            return
        rms = peak = _NOT_FINITE
        if same_shape:
            found, truth = actual.astype(np.float64), expected.astype(np.float64)
            # Dilation2D marks an empty window with the dtype's lowest value.
            kept = ~((truth < -1e38) & (found <= np.finfo(np.float16).min))
            found, truth, slack = found[kept], truth[kept], np.broadcast_to(slack, kept.shape)[kept]
            if np.isfinite(found).all() and np.isfinite(truth).all():
                error, spread = (
                    np.maximum(np.abs(found - truth) - slack, 0),
                    self._spread(name, truth),
                )
                rms, peak = (
                    np.sqrt(np.sum(error**2) / max(error.size, 1)) / spread,
                    error.max(initial=0) / spread,
                )
                if (
                    name in ("class_logits", "class scores")
                    and self._options.min_agreement is not None
                    and self._options.nms != "none"
                ):
                    # An 8-bit detector's raised limits would hide a shift of all its scores.
                    self._note(name, _MEAN, abs(np.mean(found - truth)) / spread, limits.rms)
        self._note(name, _RMS, rms, limits.rms)
        self._note(name, "largest error / spread", peak, limits.peak)

    def _spread(self, name: str, truth: NDArray[Any]) -> float:
        """Spread, not size: class logits sit near -12, which would hide a large error."""
        if name == "scores" and self._options.names:  # nearly all zero, so their spread says nothing
            return _SCORE_SPREAD
        # The floor is for a nearly constant tensor, whose rounding still follows its size.
        return max(float(truth.std()), 0.05 * float(np.abs(truth).max()), 1e-6) if truth.size else 1

    def _note(self, what: str, metric: str, measured: Any, limit: float) -> None:
        bounded = min(float(measured), _NOT_FINITE)
        self._tensor_checks.append(Check(what=what, metric=metric, measured=bounded, limit=limit))

    def add_detections(self, actual: Outputs, expected: Outputs) -> None:
        for index in range(len(expected["num_dets"])):
            floor = self._lowest_candidate(expected["class_logits"][index])
            self._match(Kept.of(actual, index), Kept.of(expected, index), floor)

    def add_answers(self, task: Task, actual: Outputs, expected: Outputs) -> None:
        """In the task's own terms. Calibration has measured those of an 8-bit build."""
        limits = self._tolerance
        if (
            self._options.is_quantized
            or (limit := task.most_disagreement(limits.rms, limits.unmatched)) is None
        ):
            return
        name = task.outputs[0]
        for row in range(len(expected[name]) * (actual[name].shape == expected[name].shape)):
            agreement = task.agreement(*([task.answer(row_of(x, row))] for x in (expected, actual)))
            self._note(
                name, f"1 - {task.agreement_metric}", np.nan_to_num(max(1 - agreement, 0), nan=1), limit
            )

    def _lowest_candidate(self, class_logits: NDArray[Any]) -> float:
        """The score that a box needs to reach NMS: `conf`, or more if `max_candidates` others have that."""
        options = self._options
        ranked = np.sort(class_logits if options.multi_label else class_logits.max(axis=1), axis=None)
        if not options.max_candidates or len(ranked) <= options.max_candidates:
            return options.conf
        return max(options.conf, float(1 + np.tanh(ranked[-options.max_candidates] / 2)) / 2)  # the sigmoid

    def checks(self) -> list[Check]:
        limits = self._tolerance
        checks = worst_of(self._tensor_checks)
        if total := 2 * self.matched + self._unmatched:
            share = self._unmatched / total
            checks.append(
                Check(what="detections", metric="share unmatched", measured=share, limit=limits.unmatched)
            )
        if self._matched_ious:
            gap, limit = 1 - float(np.median(self._matched_ious)), round(1 - limits.iou, 6)
            checks.append(Check(what="detections", metric="1 - median IoU", measured=gap, limit=limit))
        for name, errors in self._extra_errors.items():
            metric = "median error / size, of matched detections"
            checks.append(
                Check(what=name, metric=metric, measured=float(np.median(errors)), limit=limits.rms)
            )
        return checks

    def _match(self, actual: Kept, expected: Kept, floor: float) -> None:
        ious = expected.overlaps(actual)
        close = expected.labels[:, None] == actual.labels
        close &= np.abs(expected.scores[:, None] - actual.scores) <= self._tolerance.score
        # Rounding can swap two nearly tied boxes on one object, and then NMS keeps the other.
        close &= ious >= min(self._tolerance.iou, max(self._options.iou, 0.1))
        free, true_free = np.ones(len(actual.boxes), bool), np.ones(len(expected.boxes), bool)
        for row in range(len(expected.boxes)):
            if (choices := close[row] & free).any():
                column = np.argmax(np.where(choices, ious[row], -1))
                free[column] = true_free[row] = False
                self._matched_ious.append(float(ious[row, column]))
                for name, rows in actual.extras.items():
                    self._extra_errors.setdefault(name, []).append(
                        expected.extra_error(name, row, rows[column])
                    )
        self._unmatched += int((free & ~self._borderline(actual, expected, floor)).sum())
        self._unmatched += int((true_free & ~self._borderline(expected, actual, floor)).sum())

    def _borderline(self, own: Kept, other: Kept, floor: float) -> NDArray[np.bool_]:
        """Which of `own` the other side may rightly lack: those at the score cut, or at the IoU threshold."""
        options, scores, labels = self._options, own.scores, own.labels
        cut = other.scores[-1] if len(other.scores) == options.max_det else floor
        rivals = (options.agnostic | (labels[:, None] == other.labels)) & (
            other.scores + self._tolerance.score >= scores[:, None]
        )
        at_threshold = np.abs(own.overlaps(other) - options.iou) <= (1 - self._tolerance.iou) / 2
        borderline: NDArray[np.bool_] = (scores <= cut + self._tolerance.score) | (rivals & at_threshold).any(
            axis=1
        )
        return borderline
