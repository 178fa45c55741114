"""Calibrate, then leave the most sensitive layers in FP16 until agreement is high enough."""

import bisect
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from trtbuild.builder.graph import Graph, Node
from trtbuild.builder.passes.pipeline import folded
from trtbuild.builder.passes.qdq import convolutions, quantizable, quantize, scale_groups
from trtbuild.builder.quantize.agreement import Judge
from trtbuild.builder.quantize.gradients import Tracer
from trtbuild.builder.quantize.scales import ScaleCosts, best_scale
from trtbuild.builder.samples import Loader, spread
from trtbuild.core.bundle.manifest import Quantization
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.errors import InputError
from trtbuild.core.images.preprocessing import preprocessed
from trtbuild.core.tasks.task import Task

_MOST_HELD_OUT = 64
# If the budget is worth fewer results than this, agreement can pass by luck, and mAP on few images runs high.
# Then the layers whose sensitivity is an outlier stay in FP16 whatever it says.
_RESULTS_IN_BUDGET, _OUTLIER = 10, 3
_log, _progress = logging.getLogger("trtbuild.build"), logging.getLogger("trtbuild.progress")


def calibrate(
    source: Graph, task: Task, options: BuildOptions, preprocess: Preprocess, images: Sequence[Loader]
) -> Quantization:
    format, minimum = options.precision, options.min_agreement or 0
    graph = folded(source)
    if not (layers := quantizable(graph, format)):
        raise InputError(f"No convolution of this model can run in {format}. Use precision=fp16.")
    held_out = spread(images[1::2], _MOST_HELD_OUT)
    seen = [load for load in images if load not in held_out]

    _log.info("Calibrating %s on %d image(s), and holding out %d", format, len(seen), len(held_out))
    tracer, costs = Tracer(graph, task, layers), {name: ScaleCosts(format) for name in layers}
    for batch in _batches(seen, preprocess):
        for name, (values, gradient) in tracer.trace(batch).items():
            costs[name].add(values, gradient)
    sensitivity = _sensitivity(layers, costs, _scales(graph, layers, costs, ()))
    worst_first = sorted(layers, key=lambda name: -sensitivity[name])

    _log.info("Measuring agreement with the FP32 model")
    judge = Judge(source, task, options, lambda: _batches(held_out, preprocess))

    @functools.cache
    def agreement(count: int) -> float:
        found = judge.agreement(quantize(graph, format, _scales(graph, layers, costs, worst_first[:count])))
        _log.info("Agreement is %.3f with %d sensitive layer(s) in FP16", found, count)
        return found

    count = 0
    if minimum and judge.results * (1 - minimum) < _RESULTS_IN_BUDGET:
        count = sum(figure >= _OUTLIER for figure in sensitivity.values())
    if judge.results:
        count = _fewest(lambda count: agreement(count) >= minimum, count, len(layers))
    if count == len(layers):
        raise InputError(
            f"Agreement is {agreement(count - 1):.4f} with just one layer in {format}, and min_agreement is "
            f"{minimum:g}. Lower min_agreement, or use precision=fp16."
        )
    scales = _scales(graph, layers, costs, worst_first[:count])
    return Quantization(
        agreement=agreement(count) if judge.results else None,
        metric=judge.metric,
        share=sum(layers[name].multiply_adds for name in scales)
        / sum(node.multiply_adds for node in graph.nodes),
        sensitive_layers=tuple(worst_first[:count]),
        unsuited_layers=tuple(name for name in convolutions(graph) if name not in layers),
        size=preprocess.size,
        calibration_images=len(seen),
        held_out_images=len(held_out),
        held_out_results=judge.results,
        scales=scales,
    )


def _batches(images: Sequence[Loader], preprocess: Preprocess) -> Iterator[NDArray[Any]]:
    plain = preprocess.plain()
    for done, load in enumerate(images):
        _progress.info("Image %d of %d", done + 1, len(images), extra={"fraction": done / len(images)})
        yield preprocessed([load()], plain)[0]


def _scales(
    graph: Graph, layers: Mapping[str, Node], costs: Mapping[str, ScaleCosts], left_out: Sequence[str]
) -> dict[str, float]:
    """A layer that is left out no longer ties the scales of others together."""
    kept = {name: node for name, node in layers.items() if name not in left_out}
    scales: dict[str, float] = {}
    for group in scale_groups(graph, kept):
        scales |= dict.fromkeys(group, best_scale([costs[name] for name in group]))
    return {name: scales[name] for name in kept}


def _sensitivity(
    layers: Mapping[str, Node], costs: Mapping[str, ScaleCosts], scales: Mapping[str, float]
) -> dict[str, float]:
    """Each layer's share of the harm that rounding does, over its share of the multiply-adds."""
    harm = {name: costs[name].at(scale) for name, scale in scales.items()}
    average = sum(harm.values()) / sum(node.multiply_adds for node in layers.values())
    return {name: harm[name] / node.multiply_adds / (average or 1) for name, node in layers.items()}


def _fewest(enough: Callable[[int], bool], least: int, most: int) -> int:
    """From `least` up, a count that is enough where one fewer is not, or `most`.

    Agreement is noisy, and so not monotonic. Doubling the step before bisecting finds an early crossing.
    """
    low = high = least
    while high < most and not enough(high):
        low, high = high + 1, min(high + max(high - least, 2), most)
    return bisect.bisect_left(range(high), True, low, key=enough)
