"""Precision against recall, as an image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trtbuild.core.average_precision import RECALLS, Scores
from trtbuild.core.plots import save_figure
from trtbuild.evaluation.scoring import Report

_NAMED_CLASSES = 10  # as many as there are distinct colours
_LONGEST_NAME = 24


def save_plot(report: Report, path: Path) -> None:
    """A panel for each metric."""
    figure = Figure(figsize=(8 * len(report.scores), 5), dpi=120, layout="constrained")
    panels = figure.subplots(ncols=len(report.scores), squeeze=False)[0]
    for axes, (kind, scores) in zip(panels, report.scores.items(), strict=True):
        _draw(axes, scores, report.names)
        overlap = "OKS" if kind == "keypoint" else "IoU"
        axes.set_title(
            f"{kind.replace('_', ' ').capitalize()} precision at {overlap} 0.5, {report.images} images"
        )
    save_figure(figure, path)


def _draw(axes: Axes, scores: Scores, names: Sequence[str]) -> None:
    """The commonest classes are named, and the others are grey."""
    ranked = sorted(scores.classes.items(), key=lambda item: -item[1].objects)
    for _, other in ranked[_NAMED_CLASSES:]:
        axes.plot(RECALLS, other.precision, color="0.88", linewidth=0.6)
    mean = np.mean([x.precision for _, x in ranked] or [np.zeros_like(RECALLS)], axis=0)
    lines = axes.plot(RECALLS, mean, color="black", linewidth=3, zorder=3)
    captions = [f"all classes  {scores.map50:.3f}"]
    for label, named in ranked[:_NAMED_CLASSES]:
        lines += axes.plot(RECALLS, named.precision, linewidth=1.2)
        name = "".join(filter(str.isprintable, names[label]))[:_LONGEST_NAME]
        captions.append(f"{name}  {named.ap50:.3f}")
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    axes.spines[["top", "right"]].set_visible(False)
    legend = axes.legend(
        lines, captions, title="AP50", loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
