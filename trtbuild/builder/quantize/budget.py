"""Calibrate, then leave the most sensitive layers in FP16 until agreement is high enough."""

import bisect
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from trtbuild.builder.quantize.agreement import Judge
from trtbuild.builder.quantize.model import Quantizable, gradients
from trtbuild.builder.quantize.scales import ScaleCosts, best_scale
from trtbuild.builder.samples import TensorLoader, spread
from trtbuild.core.bundle.manifest import Quantization
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.errors import InputError
from trtbuild.core.tasks.task import Task
from trtbuild.runtime.selfcheck.compare import Outputs

_MOST_HELD_OUT = 64
# If the budget is worth fewer results than this, agreement can pass by luck, and mAP on few images runs high.
# Then the layers whose sensitivity is an outlier stay in FP16 whatever it says.
_RESULTS_IN_BUDGET, _OUTLIER = 10, 3
_log, _progress = logging.getLogger("trtbuild.build"), logging.getLogger("trtbuild.progress")


def calibrate(
    model: Quantizable, task: Task, options: BuildOptions, samples: Sequence[TensorLoader]
) -> Quantization:
    format, minimum = options.precision, options.min_agreement or 0
    if not (layers := model.layers):
        raise InputError(f"No layer of this model can run in {format}. Use precision=fp16.")
    held_out = spread(samples[1::2], _MOST_HELD_OUT)
    seen = [load for load in samples if load not in held_out]

    _log.info("Calibrating %s on %d sample(s), and holding out %d", format, len(seen), len(held_out))
    costs, random = {name: ScaleCosts(format) for name in layers}, torch.Generator().manual_seed(0)
    for inputs in _loaded(seen):
        for name, *tensors in gradients(model, inputs, random):
            costs[name].add(*(y.movedim(model.channel_axis(name), -1) for y in tensors))
    sensitivity = _sensitivity(layers, costs, _scales(model, costs, ()))
    worst_first = sorted(layers, key=lambda name: -sensitivity[name])

    _log.info("Measuring agreement with the FP32 model")
    judge = Judge(model, task, lambda: _loaded(held_out))

    @functools.cache
    def agreement(count: int) -> float:
        found = judge.agreement(_scales(model, costs, worst_first[:count]))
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
    scales = _scales(model, costs, worst_first[:count])
    return Quantization(
        agreement=agreement(count) if judge.results else None,
        metric=task.agreement_metric,
        share=sum(layers[name] for name in scales) / model.multiply_adds,
        sensitive_layers=tuple(worst_first[:count]),
        unsuited_layers=model.unsuited,
        size=options.size,
        calibration_images=len(seen),
        held_out_images=len(held_out),
        held_out_results=judge.results,
        scales=scales,
    )


def _loaded(samples: Sequence[TensorLoader]) -> Iterator[Outputs]:
    for done, load in enumerate(samples):
        _progress.info("Sample %d of %d", done + 1, len(samples), extra={"fraction": done / len(samples)})
        yield load()


def _scales(model: Quantizable, costs: Mapping[str, ScaleCosts], left_out: Sequence[str]) -> dict[str, float]:
    """A layer that is left out no longer ties the scales of others together."""
    kept = [name for name in model.layers if name not in left_out]
    scales: dict[str, float] = {}
    for group in model.scale_groups(kept):
        scales |= dict.fromkeys(group, best_scale([costs[name] for name in group]))
    return {name: scales[name] for name in kept}


def _sensitivity(
    layers: Mapping[str, int], costs: Mapping[str, ScaleCosts], scales: Mapping[str, float]
) -> dict[str, float]:
    """Each layer's share of the harm that rounding does, over its share of the multiply-adds."""
    harm = {name: costs[name].at(scale) for name, scale in scales.items()}
    average = sum(harm.values()) / sum(layers.values())
    return {name: harm[name] / work / (average or 1) for name, work in layers.items()}


def _fewest(enough: Callable[[int], bool], least: int, most: int) -> int:
    """From `least` up, a count that is enough where one fewer is not, or `most`.

    Agreement is noisy, and so not monotonic. Doubling the step before bisecting finds an early crossing.
    """
    low = high = least
    while high < most and not enough(high):
        low, high = high + 1, min(high + max(high - least, 2), most)
    return bisect.bisect_left(range(high), True, low, key=enough)
