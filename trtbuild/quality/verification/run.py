"""Run a build and its reference on the same inputs, whatever it was built from."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Protocol

from trtbuild.bundle.files import SELF_CHECK, Bundle, describe_file
from trtbuild.bundle.manifest import Check, Manifest, Verification
from trtbuild.compiler import Toolchain, compile_graph
from trtbuild.errors import VerificationError, listed
from trtbuild.graph import Graph
from trtbuild.quality.verification.compare import Run, arithmetic_of, describe_failure, failures
from trtbuild.quality.verification.probes import Probe, compare_probes, dump_probes
from trtbuild.reference.network.readback import EvaluationError, ReadBack
from trtbuild.reference.network.record import NetworkRecord, UnknownLayerError
from trtbuild.runtime.engine import EngineExecutor

_NOT_RUN = "The engine itself was not run: no GPU here can load it."
_TF32_NOTE = "TensorRT-RTX runs FP32 convolutions as TF32, so its limits apply. flavor=tensorrt does not."
_NO_PROBES = "No drawn input gave an answer firm enough to keep, so the engine will not check itself at load."
# What one batch may cost on the CPU, in elements: of all of its tensors, and of the largest.
_MOST_WORK, _LARGEST_TENSOR = 1 << 30, 1 << 26
_MOST_PROBES = 3


@dataclass
class Findings:
    samples: str
    checks: list[Check]
    doubts: list[str] = field(default_factory=list)
    """Notes that make the result inconclusive."""
    notes: list[str] = field(default_factory=list)
    batches: set[int] = field(default_factory=set)
    detections: int | None = None


class Examiner(Protocol):
    """What a kind of model is compared on."""

    def compare(self, run: Run, arithmetic: str, batches: list[int]) -> Findings: ...

    def probes(self, arithmetic: str, most_rows: int) -> Iterator[Probe]:
        """For the check at load, best first. They hold nothing of the user's samples."""


@dataclass(frozen=True)
class Subject:
    """How a source's build is verified."""

    reference: str
    """What it is compared with, for messages."""
    examiner: Examiner
    sizes: list[int]
    """How many elements each tensor has at the largest shapes."""
    stand_in: Callable[[], Run] | None
    """The rewritten model on the CPU, if it differs from the reference."""
    graph: Graph | None = None


def verify(
    bundle: Bundle,
    subject: Subject,
    toolchain: Toolchain,
    network: NetworkRecord | None,
    taps: Mapping[str, str],
) -> Bundle:
    """The bundle with its report and its self-check. Raises `VerificationError` if a check is over its limit.

    `network` is what TensorRT compiled, if no GPU here can run the plan.
    """
    options, gpu, examiner = bundle.manifest.options, toolchain.gpu, subject.examiner
    arithmetic = arithmetic_of(options, toolchain)
    wanted = sorted({1, options.opt_batch or 1, options.max_batch})
    most = options.max_batch if gpu else _affordable_batch(subject.sizes, options.max_batch)
    batches = sorted({min(rows, most) for rows in wanted})
    run: Run | None
    with ExitStack() as stack:
        network_run = False
        try:
            run = (
                ReadBack(network, taps=taps).infer if network else _engine(bundle, subject, toolchain, stack)
            )
            found, network_run = examiner.compare(run, arithmetic, batches), not gpu
        except (UnknownLayerError, EvaluationError) as error:
            if gpu or (subject.graph and isinstance(error, EvaluationError)):
                raise  # the lowering is ours, and wrong
            run = subject.stand_in() if subject.stand_in else None
            found = examiner.compare(run, arithmetic, batches) if run else Findings("nothing", [])
            (found.doubts if isinstance(error, EvaluationError) else found.notes).insert(
                0, _fallback(error, run)
            )
        if failed := failures(found.checks):
            advice = ". Try precision=fp32" if options.precision != "fp32" and subject.stand_in else ""
            heading = f"The build disagrees with {subject.reference} on {found.samples}{advice}"
            raise VerificationError(listed(heading, map(describe_failure, failed)))
        probes = _firm_probes(
            examiner.probes(arithmetic, most), bundle.manifest, run, arithmetic, found.checks
        )

    notes = [] if gpu else [_NOT_RUN + " The network that TensorRT compiled ran on the CPU." * network_run]
    if gpu and subject.graph and subject.graph.taps:
        notes.append("The head's tensors came from a twin of the engine, built with them as further outputs.")
    if too_large := [str(rows) for rows in wanted if rows > most]:
        notes.append(
            f"A batch of {' or '.join(too_large)} is too slow for the CPU, so the largest run was {most}."
        )
    notes += [_TF32_NOTE] * (arithmetic == "tf32") + [_NO_PROBES] * (not probes)
    report = Verification(
        status="passed" if found.checks and not found.doubts else "inconclusive",
        engine_run=gpu is not None,
        network_run=network_run,
        ran_on=gpu.name if gpu else "cpu",
        samples=found.samples,
        batches=tuple(sorted(found.batches)),
        detections=found.detections,
        checks=tuple(found.checks),
        notes=(*notes, *found.notes, *found.doubts),
    )
    stored = {SELF_CHECK: dump_probes(probes)} if probes else {}
    update = {"verification": report, "self_check": describe_file(stored[SELF_CHECK]) if stored else None}
    return dataclasses.replace(bundle, manifest=bundle.manifest.model_copy(update=update), _others=stored)


def _affordable_batch(sizes: list[int], max_batch: int) -> int:
    share = min(_MOST_WORK / max(sum(sizes), 1), _LARGEST_TENSOR / max([*sizes, 1]))
    return min(max(int(share * max_batch), 2), max_batch)


def _engine(bundle: Bundle, subject: Subject, toolchain: Toolchain, stack: ExitStack) -> Run:
    manifest = bundle.manifest
    assert toolchain.gpu
    executors = []
    # The plan does not expose the taps, so a twin with more outputs does.
    if subject.graph and subject.graph.taps:
        tapped = subject.graph.with_taps()
        twin = EngineExecutor.for_graph(tapped, compile_graph(tapped, toolchain), toolchain)
        executors.append(stack.enter_context(closing(twin)))
    engine = EngineExecutor(bundle.plan, toolchain.kit, toolchain.gpu, manifest.inputs, manifest.outputs)
    executors.append(stack.enter_context(closing(engine)))
    return lambda inputs: {name: y for executor in executors for name, y in executor.infer(inputs).items()}


def _fallback(error: Exception, stand_in: Run | None) -> str:
    cause = f"trtbuild does not know its layers {error}" if isinstance(error, UnknownLayerError) else error
    instead = (
        "The model that TensorRT was given ran on the CPU instead." if stand_in else "Nothing was compared."
    )
    return f"The network that TensorRT compiled was not evaluated: {cause}. {instead}"


def _firm_probes(
    offered: Iterator[Probe], manifest: Manifest, run: Run | None, arithmetic: str, checks: list[Check]
) -> list[Probe]:
    """Those that this build answers with room to spare: another GPU rounds differently, and must not be refused."""
    kept: list[Probe] = []
    for probe in offered:
        own = compare_probes([probe], run, manifest, arithmetic, checks) if run else []
        if all(check.measured <= check.limit / 2 for check in own):
            kept.append(probe)
        if len(kept) == (_MOST_PROBES if any(-1 in x.shape for x in manifest.inputs) else 1):
            break
    return kept
