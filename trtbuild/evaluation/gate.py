"""Whether a model scores well enough: against a minimum, and against another model on the same labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trtbuild.core.errors import InputError
from trtbuild.evaluation.classes import plain_name

Metrics = Mapping[str, Mapping[str, Any]]
"""As `Report.metrics` gives them."""
MAX_CLASS_DROP = 0.05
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


def main_figure(figures: Mapping[str, Any]) -> str:
    return next(name for name in _MAIN_FIGURES if name in figures)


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
    figure = main_figure(own)
    called = _MAIN_FIGURES[figure]
    verdict = Verdict(kind, figure, own[figure])
    if minimum is not None and not verdict.score >= minimum:
        verdict.failures.append(f"{called} is {verdict.score:.4f}, under the minimum of {minimum:g}.")
    if baseline is None:
        return verdict
    if list(baseline) != list(metrics):
        raise InputError(
            f"One model is scored by {' and '.join(metrics)}, and the other by {' and '.join(baseline)}. "
            "Compare models of one task."
        )
    verdict.baseline = baseline[kind][figure]
    verdict.classes = _by_class(own["classes"], baseline[kind]["classes"], figure)
    overall = Change("all classes", own[figure], baseline[kind][figure])
    for change, allowed in [(overall, max_drop), *((each, max_class_drop) for each in verdict.classes)]:
        if not change.baseline - change.score <= allowed + _ROUNDING:
            verdict.failures.append(
                f"{called} of {change.name} fell from {change.baseline:.4f} to {change.score:.4f}, "
                f"by more than {allowed:g}."
            )
    return verdict


def _by_class(own: list[Any], others: list[Any], figure: str) -> list[Change]:
    """Paired by name, and what is left of those by label. A class that one side lacks scores 0 there."""
    left, partners = {x["label"]: x for x in others}, {}
    for key in (lambda x: plain_name(x["name"]), lambda x: x["label"]):
        labels = {key(x): label for label, x in left.items()}
        for x in own:
            if x["label"] not in partners and key(x) in labels:
                partners[x["label"]] = left.pop(labels.pop(key(x)))[figure]
    changes = [Change(x["name"], x[figure], partners.get(x["label"], 0.0)) for x in own]
    return changes + [Change(x["name"], 0.0, x[figure]) for x in left.values()]
