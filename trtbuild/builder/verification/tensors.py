"""Compare a model that takes tensors with its reference."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trtbuild.builder.graph import Shape
from trtbuild.builder.graph.types import FLOATS
from trtbuild.builder.samples import Samples, variants
from trtbuild.builder.verification.given import PIXEL_RANGES, image_tensor, in_batch
from trtbuild.builder.verification.random_inputs import FLOAT_RANGES, attempts
from trtbuild.builder.verification.run import Findings
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.errors import InputError
from trtbuild.runtime.selfcheck.compare import (
    Comparison,
    Jumps,
    Outputs,
    Run,
    describe_failure,
    failures,
    tipping_slack,
    with_flips,
    with_limits,
    worst_of,
)
from trtbuild.runtime.selfcheck.probes import Probe, tensor_probe
from trtbuild.runtime.selfcheck.tolerances import TOLERANCES

_ADVICE = "Give calibration tensors, as the model takes them."
_JUMPED = "It follows from a ranking, a comparison or a rounding, which a small error can tip."
# Two runs in FP16 round independently, so one may be this many times further from the truth than the other.
_ROUNDING_SPREAD = 4
_ROWS = 3
Case = Iterable[Outputs]
"""Inputs to try in turn, until the reference can run on one."""


@dataclass(frozen=True)
class TensorVerifier:
    manifest: Manifest
    reference: Run
    samples: Samples | None
    rounded: Callable[[], Run] | None
    """Runs the model in the build's precision, without TensorRT."""
    several_ranges: bool = True
    entries: Mapping[str, int] = field(default_factory=dict)
    """Bounds the inputs that are known to be indices."""
    slack: Callable[[Outputs, Outputs, float], Mapping[str, Any]] = lambda *_: {}
    """From inputs, outputs and what counts as a near tie, how far each output's elements may be off."""
    jumps: Jumps = field(default_factory=Jumps)
    unquantised: Run | None = None
    """The FP32 model, if `reference` simulates one that was quantised here."""

    def compare(self, run: Run, arithmetic: str, batches: list[int]) -> Findings:
        """A model does not say what range its inputs have, so the usual ones are tried."""
        ranges = self._ranges(batches)
        trials = {label: self._try(cases(), run, arithmetic) for label, cases in ranges.items()}
        failing = {label: trial for label, trial in trials.items() if failures(trial.checks)}
        agreeing = {label: trial for label, trial in trials.items() if trial.checks and label not in failing}
        found = Findings(str(self.samples or "random tensors"))
        for label, trial in failing.items():
            if not agreeing or not self._rounding_explains(trial, ranges[label](), arithmetic):
                found.checks = trial.checks
                found.samples += f" from {label}" * (len(trials) > 1)
                return found
        if failing:
            causes = " and ".join(f"from {label} ({_worst(trial)})" for label, trial in failing.items())
            found.doubts.append(
                f"The build agrees on inputs from {' and from '.join(agreeing)}, but in FP16 not on inputs {causes}. "
                f"If the model takes those, use precision=fp32. {_ADVICE}"
            )
        first, *others = trials
        found.checks = worst_of(check for trial in agreeing.values() for check in trial.checks)
        found.batches = {rows for trial in trials.values() for rows in trial.batches}
        found.doubts += dict.fromkeys(
            why for trial in (trials[first], *agreeing.values()) for why in trial.doubts
        )
        found.notes += [
            f"On inputs from {label}, nothing was compared. {trials[label].doubts[0]}"
            for label in others
            if not trials[label].checks and trials[label].doubts
        ]
        return found

    def probes(self, arithmetic: str, most_rows: int) -> Iterator[Probe]:
        """Single rows, if batches can be made of them."""
        manifest, random = self.manifest, np.random.default_rng(1)
        if self.jumps.unbounded >= {y.name for y in manifest.outputs}:
            return
        corners = self._corners(most_rows)
        if manifest.batchable:
            corners = [tuple((1, *x.opt_shape[1:]) for x in manifest.inputs)] * _ROWS
        for floats, shapes in itertools.product(FLOAT_RANGES.values(), corners):
            if answered := self._answer(attempts(manifest.inputs, self.entries, shapes, floats, random), []):
                inputs, expected = answered
                steady = {name: y for name, y in expected.items() if name not in self.jumps.unbounded}
                slack = dict(self.slack(inputs, expected, TOLERANCES[arithmetic].tie))
                for name, more in tipping_slack(steady, self.jumps.other_answers(inputs)).items():
                    slack[name] = more + slack.get(name, 0)
                if any(y.size and np.isfinite(slack.get(name, 0)).any() for name, y in steady.items()):
                    yield tensor_probe(inputs, steady, slack)

    def _corners(self, most: int) -> list[tuple[Shape, ...]]:
        """The inputs' smallest, opt and largest shapes, with no batch above `most`."""
        batched = self.manifest.batched_inputs
        profiles = (
            [(min(shape[0], most), *shape[1:]) if x.name in batched else shape for shape in x.profile]
            for x in self.manifest.inputs
        )
        return list(dict.fromkeys(zip(*profiles, strict=True)))

    def _ranges(self, batches: list[int]) -> dict[str, Callable[[], Iterable[Case]]]:
        """For each range of values, what makes its cases. With `rounded`, only the first runs at every shape."""
        manifest, samples, corners = self.manifest, self.samples, self._corners(batches[-1])
        inputs = manifest.inputs
        if samples and samples.tensors:
            sizes = batches if len(batches) > 1 else []
            resized = (in_batch(samples.tensors, manifest.batched_inputs, rows) for rows in sizes)
            cases = [[each] for each in (*samples.tensors, *resized)]
            return {"their own range": lambda: cases}

        def drawn(label: str, everywhere: bool) -> Iterator[Case]:
            random = np.random.default_rng(0)
            for shapes in corners if everywhere else corners[:1]:
                yield attempts(inputs, self.entries, shapes, FLOAT_RANGES[label], random)

        def shown(label: str, everywhere: bool) -> Iterator[Case]:
            assert samples
            images, start = variants(samples.images), 0
            pending = [shapes[0] for shapes in (corners if everywhere else corners[:1])]
            while pending or start < len(samples.images):
                shape = pending.pop() if pending else corners[0][0]
                rows = [images[(start + row) % len(images)] for row in range(shape[0])]
                yield [{inputs[0].name: image_tensor(rows, inputs[0], shape, label)}]
                start += shape[0]

        labels = list(PIXEL_RANGES if samples else FLOAT_RANGES)
        may_overflow = manifest.options.precision == "fp16" and any(x.dtype in FLOATS for x in inputs)
        if not (may_overflow and self.several_ranges):
            labels = labels[:1]
        make, always = shown if samples else drawn, self.rounded is None
        return {label: functools.partial(make, label, always or label == labels[0]) for label in labels}

    def _answer(self, case: Case, doubts: list[str]) -> tuple[Outputs, Outputs] | None:
        """The first inputs that the reference can run on, with its outputs; or else a reason in `doubts`."""
        reason = ""
        for inputs in case:
            try:
                expected = self.reference(inputs)
            except InputError as error:
                reason = str(error).removeprefix("These tensors ").splitlines()[0]
                continue
            if not (bad := [name for name, y in expected.items() if not np.isfinite(y).all()]):
                return inputs, expected
            reason = f"give NaN or infinity in {', '.join(bad)}"
        kind = "calibration" if self.samples else "random"
        doubts.append(f"The reference cannot use {kind} inputs, which {reason}. {_ADVICE}")
        return None

    def _try(self, cases: Iterable[Case], run: Run, arithmetic: str) -> Findings:
        trial, options = Findings(), self.manifest.options
        comparison, noise = (Comparison(options, arithmetic, self.jumps.probabilities) for _ in range(2))
        bounded: dict[str, bool] = {}
        for inputs, expected in filter(None, (self._answer(case, trial.doubts) for case in cases)):
            actual, slack = run(inputs), self.slack(inputs, expected, TOLERANCES[arithmetic].tie)
            trial.batches.add(next((len(inputs[name]) for name in self.manifest.batched_inputs), 1))
            for name, truth in expected.items():
                own = slack.get(name, 0)
                comparison.add_tensor(name, actual[name], truth, own)
                bounded[name] = bounded.get(name) or not truth.size or bool(np.isfinite(own).any())
            for name, exact in self.unquantised(inputs).items() if self.unquantised else ():
                noise.add_tensor(name, exact, expected[name])
        checks = with_flips(comparison.checks(), noise.checks())
        jumped = [check for check in failures(checks) if check.what in self.jumps.tensors]
        trial.checks = [check for check in checks if check not in jumped]
        trial.doubts += [
            f"All of {name} follows from near ties. {_ADVICE}" for name in bounded if not bounded[name]
        ]
        trial.doubts += [
            f"{describe_failure(check)}. {_JUMPED} Check the engine yourself." for check in jumped
        ]
        return trial

    def _rounding_explains(self, trial: Findings, cases: Iterable[Case], arithmetic: str) -> bool:
        """Whether FP16 is about as far off without TensorRT. If not, the network or the engine is wrong."""
        if self.rounded is None:  # the file itself is in FP16
            return True
        alone = self._try(cases, self.rounded(), arithmetic).checks
        allowed = {(check.what, check.metric): _ROUNDING_SPREAD * check.measured for check in alone}
        return not failures(with_limits(trial.checks, allowed))


def _worst(trial: Findings) -> str:
    return describe_failure(max(failures(trial.checks), key=lambda check: check.measured / check.limit))
