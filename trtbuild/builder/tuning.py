"""Search for a faster plan: build a variant, time it in turn with the others, and verify it if it wins.

What is tuned is the plan that `predict` runs: the head plan, if there is one. Each variant that wins is the
starting point of the next.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.builder.compiler import Toolchain, compile_graph
from trtbuild.builder.compiler.plan import compile_network
from trtbuild.builder.frontends.graphs import GraphSource
from trtbuild.builder.frontends.source import Source
from trtbuild.builder.graph import Graph
from trtbuild.builder.passes.variants import REWRITES
from trtbuild.builder.verification.run import verify
from trtbuild.core.bundle.files import HEAD_PLAN, PLAN, SELF_CHECK, Bundle, describe_file
from trtbuild.core.bundle.manifest import Manifest, Trial, Tuning
from trtbuild.core.bundle.tensors import Shape
from trtbuild.core.errors import TrtbuildError, VerificationError
from trtbuild.core.images.placement import WIDE_AND_TALL, padded_sizes
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.tensorrt.runner import TensorRtRunner
from trtbuild.runtime.tensors import noise_for

if TYPE_CHECKING:
    from trtbuild.builder.samples import Samples

SETTINGS = {
    "no auxiliary streams": {"max_aux_streams": 0},
    "3 auxiliary streams": {"max_aux_streams": 3},
    "optimisation level 5": {"builder_optimization_level": 5},  # last, as it takes the longest to build
}
_ROUNDS, _TURN_SECONDS, _MOST_RUNS = 9, 0.02, 200
# To win, a variant must gain more than noise could on average, and lose no more than that at any shape.
_LEAST_GAIN, _MOST_LOSS = 0.02, 0.01
_log, _progress = logging.getLogger("trtbuild.build"), logging.getLogger("trtbuild.progress")


@dataclass(frozen=True)
class Variant:
    bundle: Bundle
    source: Source
    toolchain: Toolchain
    graph: Graph | None
    """Of the plan that is tuned. `None` if TensorRT's parser reads the model."""
    names: tuple[str, ...] = ()

    @property
    def gpu(self) -> Gpu:
        assert self.toolchain.gpu
        return self.toolchain.gpu

    @classmethod
    def plain(cls, bundle: Bundle, source: Source, toolchain: Toolchain, *names: str) -> "Variant":
        return cls(
            bundle, source, toolchain, source.served if isinstance(source, GraphSource) else None, names
        )


Step = Callable[[Variant], Variant | None]
"""Builds on the variant that leads. `None` if it does not apply."""


def search(
    present: Bundle,
    leader: Variant,
    samples: "Samples | None",
    deadline: float,
    eight_bit: Mapping[str, Step],
) -> Bundle:
    """The fastest bundle that passes, which may be `present`, with the table in its manifest.

    `leader` is a verified, untuned build of the same model. `deadline` is by `time.monotonic`.
    """
    steps: dict[str, Step] = {name: partial(_rewritten, name) for name in REWRITES}
    steps |= {**eight_bit, **{name: partial(_configured, name) for name in SETTINGS}}
    best, ratio, kept = present, 1.0, present.manifest.tuning.kept if present.manifest.tuning else ()
    usual, own = _times([present, leader.bundle], leader.gpu)
    if _is_faster(own, usual):
        best, ratio, kept = leader.bundle, (own / usual).mean(), ()
    trials = [_timed("present plan", "", usual, usual)]
    if leader.bundle is not present:
        trials.append(_timed("plain rebuild", "no faster" if best is present else "faster", own, usual))
    for done, (name, step) in enumerate(steps.items()):
        trial = Trial(name=name, outcome="out of time")
        try:
            if time.monotonic() < deadline:
                _log.info("Tuning, %d of %d: %s", done + 1, len(steps), name)
                _progress.info("Tuning: %s", name, extra={"fraction": done / len(steps)})
                if variant := step(replace(leader, toolchain=replace(leader.toolchain, deadline=deadline))):
                    usual, to_beat, own = _times([present, leader.bundle, variant.bundle], leader.gpu)
                    trial = _timed(name, "faster" if _is_faster(own, to_beat) else "no faster", own, usual)
                else:
                    trial = Trial(name=name, outcome="does not apply")
                if variant and trial.outcome == "faster":
                    leader = _verified(variant, samples, present)
                    if _is_faster(own, usual):
                        best, ratio, kept = leader.bundle, (own / usual).mean(), leader.names
        except TrtbuildError as error:
            if trial.ratio or time.monotonic() < deadline:
                heading, *faults = str(error).split("\n  - ")  # a heading's advice is for a build
                outcome = "faster, but not verified" if trial.ratio else "failed"
                trial = trial.model_copy(update={"outcome": outcome, "reason": (faults or [heading])[0]})
        trials.append(trial)
    report = Tuning(gpu=leader.gpu.name, kept=kept, ratio=ratio, trials=tuple(trials))
    return replace(best, manifest=best.manifest.model_copy(update={"tuning": report}))


def _timed(name: str, outcome: str, own: NDArray[Any], usual: NDArray[Any]) -> Trial:
    return Trial(name=name, outcome=outcome, milliseconds=1e3 * own[0], ratio=(own / usual).mean())


def _rewritten(name: str, leader: Variant) -> Variant | None:
    if not leader.graph or (graph := REWRITES[name](leader.graph)) is leader.graph:
        return None
    return _built(replace(leader, graph=graph), name)


def _configured(name: str, leader: Variant) -> Variant | None:
    if leader.toolchain.one_stream and "max_aux_streams" in SETTINGS[name]:
        return None
    settings = {**leader.toolchain.settings, **SETTINGS[name]}
    names = tuple(x for x in leader.names if SETTINGS.get(x, {}).keys() != SETTINGS[name].keys())
    return _built(replace(leader, toolchain=replace(leader.toolchain, settings=settings), names=names), name)


def _built(variant: Variant, name: str) -> Variant:
    """With its own plan in the bundle, and not verified. The self-check is made again when it is."""
    bundle, manifest, toolchain = variant.bundle, variant.bundle.manifest, variant.toolchain
    if variant.graph:
        plan = compile_graph(variant.graph, toolchain, reports=False)
    else:
        with variant.source.define(toolchain, head=variant.source.has_head_plan) as net:
            profiles = {x.name: x.profile for x in manifest.head_inputs or manifest.inputs}
            plan = compile_network(net, profiles, toolchain, reports=False)
    file = HEAD_PLAN if manifest.head_plan else PLAN
    others = {key: content for key, content in bundle._others.items() if key != SELF_CHECK}
    manifest = manifest.model_copy(update={"files": manifest.files | {file: describe_file(plan)}})
    plans = (bundle.plan, others | {file: plan}) if file == HEAD_PLAN else (plan, others)
    return replace(
        variant, bundle=Bundle(manifest, plans[0], bundle.source, plans[1]), names=(*variant.names, name)
    )


def _verified(variant: Variant, samples: "Samples | None", present: Bundle) -> Variant:
    manifest = variant.bundle.manifest
    under_test = variant.source.under_test(manifest, samples)
    if not manifest.head_outputs:  # the twin that shows the inner tensors must have the rewrites too
        under_test = replace(under_test, graph=variant.graph)
    bundle = verify(variant.bundle, under_test, replace(variant.toolchain, deadline=math.inf), None, {})
    report = bundle.manifest.verification
    # All that a head plan gives is compared, whether or not the samples have a detection.
    if report.status != "passed" and not (manifest.head_outputs and manifest.verification.status != "passed"):
        raise VerificationError(f"Verification is inconclusive. {report.notes[-1]}")
    if present.manifest.self_check and not bundle.manifest.self_check:
        raise VerificationError("It passes too narrowly to keep a self-check.")
    return replace(variant, bundle=bundle)


def _is_faster(own: NDArray[Any], other: NDArray[Any]) -> bool:
    return bool((own / other).mean() < 1 - _LEAST_GAIN and (own / other).max() < 1 + _MOST_LOSS)


def _shapes(manifest: Manifest) -> list[tuple[Shape, ...]]:
    """Of the inputs: those that it is built for, the least and the largest batch, and with `rect` a wide image."""

    def with_batch(pick: Callable[[int, int], int]) -> tuple[Shape, ...]:
        return tuple(
            (pick(x.min_shape[0], x.max_shape[0]), *x.opt_shape[1:])
            if x.name in manifest.batched_inputs
            else x.opt_shape
            for x in manifest.inputs
        )

    usual = tuple(x.opt_shape for x in manifest.inputs)
    shapes = [usual, with_batch(min), with_batch(max)]
    if manifest.options.rect and (preprocess := manifest.letterbox):
        axis = preprocess.layout.index("H")
        for size in padded_sizes(preprocess, WIDE_AND_TALL[:1]):
            shapes.append(((*usual[0][:axis], *size, *usual[0][axis + 2 :]),))
    return list(dict.fromkeys(shapes))


def _times(bundles: Sequence[Bundle], gpu: Gpu) -> NDArray[Any]:
    """[bundles, shapes]: median GPU seconds. They take turns, so that a busy or a hot GPU costs them alike."""
    infos, figures = bundles[0].manifest.inputs, []
    with ExitStack() as stack:
        distinct = {id(bundle): bundle for bundle in bundles}
        engines = [stack.enter_context(closing(TensorRtRunner(x, gpu))).engine for x in distinct.values()]
        for shapes in _shapes(bundles[0].manifest):
            for engine in engines:
                engine.infer({x.name: noise_for(x, shape) for x, shape in zip(infos, shapes, strict=True)})
            once = max(engine.time_engine(shapes, 1) for engine in engines)
            runs = min(math.ceil(_TURN_SECONDS / once), _MOST_RUNS)
            turns = [[engine.time_engine(shapes, runs) for engine in engines] for _ in range(_ROUNDS)]
            figures.append(np.median(turns, axis=0))
    return np.transpose(figures)[[list(distinct).index(id(bundle)) for bundle in bundles]]
