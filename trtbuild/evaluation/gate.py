"""Whether a model scores well enough: against a minimum, and against another model on the same labels."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trtbuild.core.errors import InputError
from trtbuild.evaluation.classes import plain_name

if TYPE_CHECKING:
    from trtbuild.evaluation.scoring import Report

Metrics = Mapping[str, Mapping[str, Any]]
"""As `Report.metrics` gives them."""
MAX_CLASS_DROP = 0.05
AS_SERVED = "Counting only detections above each model's conf, "
_ROUNDING = 1e-9
_MAIN_FIGURES = {"map50_95": "mAP50-95", "top1": "Top-1", "miou": "mIoU"}


@dataclass(frozen=True)
class Change:
    name: str
    score: float
    baseline: float


@dataclass
class Verdict:
    metric: str
    """The task's own, such as `mask`."""
    figure: str
    """`map50_95`, `top1` or `miou`."""
    score: float
    baseline: float | None = None
    classes: list[Change] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """None if it passed."""
    served: "Verdict | None" = None
    """For detectors: the same comparison, of only what each reports at its own `conf`."""


def judge_reports(
    report: "Report", baseline: "Report | None", minimum: float | None = None, **drops: float
) -> Verdict:
    verdict = judge(report.metrics(), baseline.metrics() if baseline else None, minimum=minimum, **drops)
    if baseline and report.served and baseline.served:
        verdict.served = judge(report.served.metrics(), baseline.served.metrics(), **drops)
        verdict.failures = verdict.failures or [AS_SERVED + x for x in verdict.served.failures]
    return verdict


def judge(
    metrics: Metrics,
    baseline: Metrics | None = None,
    *,
    minimum: float | None = None,
    max_drop: float = 0,
    max_class_drop: float = MAX_CLASS_DROP,
) -> Verdict:
    """Score both sides with `strict`, or a model that has lost a hard class will seem the better one."""
    *_, kind = metrics
    own = metrics[kind]
    figure = next(name for name in _MAIN_FIGURES if name in own)
    verdict = Verdict(kind, figure, own[figure])
    if minimum is not None and not verdict.score >= minimum:
        verdict.failures.append(
            f"{_MAIN_FIGURES[figure]} is {verdict.score:.4f}, under the minimum of {minimum:g}."
        )
    if baseline is None:
        return verdict
    if list(baseline) != list(metrics):
        raise InputError(
            f"One model is scored by {' and '.join(metrics)}, and the other by {' and '.join(baseline)}. "
            "Compare models of one task."
        )
    verdict.baseline = baseline[kind][figure]
    verdict.classes = _by_class(own["classes"], baseline[kind]["classes"], figure)
    verdict.failures += losses(
        figure, verdict.score, baseline[kind][figure], verdict.classes, max_drop, max_class_drop
    )
    return verdict


def losses(
    figure: str,
    score: float,
    baseline: float,
    classes: Iterable[Change],
    max_drop: float,
    max_class_drop: float,
) -> list[str]:
    """A sentence for each that is larger than allowed: the overall one first, and then the worst classes'."""
    worst_first = sorted(classes, key=lambda x: x.score - x.baseline)
    limits = [(Change("all classes", score, baseline), max_drop), *((x, max_class_drop) for x in worst_first)]
    return [
        f"{_MAIN_FIGURES[figure]} of {x.name} fell from {x.baseline:.4f} to {x.score:.4f}, by more than {allowed:g}."
        for x, allowed in limits
        if not x.baseline - x.score <= allowed + _ROUNDING
    ]


def lost_classes(names: Sequence[str], baseline: Sequence[str]) -> list[str]:
    """The baseline's names that are gone, which no score shows unless the dataset has them."""
    kept = set(_keys(names))
    return [name for name, key in zip(baseline, _keys(baseline), strict=True) if key not in kept]


def _by_class(own: list[Any], others: list[Any], figure: str) -> list[Change]:
    """Paired by name. A class that one side lacks scores 0 there."""
    left = dict(zip(_keys(x["name"] for x in others), others, strict=True))
    changes = [
        Change(x["name"], x[figure], left.pop(key)[figure] if key in left else 0.0)
        for key, x in zip(_keys(x["name"] for x in own), own, strict=True)
    ]
    return changes + [Change(x["name"], 0.0, x[figure]) for x in left.values()]


def _keys(names: Iterable[str]) -> list[tuple[str, int]]:
    """Two classes can have one name, as ImageNet's cranes do. They are told apart by their order."""
    seen, keys = Counter[str](), []
    for name in map(plain_name, names):
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys
