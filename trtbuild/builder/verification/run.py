"""Run a build and its reference on the same inputs, whatever it was built from."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from trtbuild.builder.compiler import Toolchain, compile_graph
from trtbuild.builder.graph import Graph
from trtbuild.builder.reference.network.readback import EvaluationError, ReadBack
from trtbuild.builder.reference.network.record import NetworkRecord, UnknownLayerError
from trtbuild.builder.reference.network.registry import Meaning
from trtbuild.builder.reference.network.tf32 import TF32_LAYERS
from trtbuild.builder.verification.divergence import first_divergence
from trtbuild.core.bundle.files import SELF_CHECK, Bundle, describe_file
from trtbuild.core.bundle.manifest import Check, Manifest, TensorInfo, Verification
from trtbuild.core.errors import DeviceError, VerificationError, listed
from trtbuild.runtime.selfcheck.compare import Outputs, Run, describe_failure, failures, worst_of
from trtbuild.runtime.selfcheck.heads import with_selection
from trtbuild.runtime.selfcheck.probes import Probe, compare_probes, dump_probes
from trtbuild.runtime.tensorrt.engine import Engine

_NOT_RUN = "The engine itself was not run: no GPU here can load it."
_TF32_NOTE = "TensorRT-RTX runs FP32 convolutions as TF32, so its limits apply. flavor=tensorrt does not."
_TF32_IMITATED = "Its FP32 products were rounded to TF32, as TensorRT-RTX runs them."
_QUANTISED = "The reference was the quantised graph. Agreement, not this report, says how near it is to FP32."
_NO_PROBES = "No drawn input gave an answer firm enough to keep, so the engine will not check itself at load."
# What one batch may cost on the CPU, in elements: of all of its tensors, and of the largest.
_MOST_WORK, _LARGEST_TENSOR = 1 << 30, 1 << 26
_MOST_PROBES = 3


@dataclass
class Findings:
    samples: str = "nothing"
    checks: list[Check] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Notes that make the result inconclusive."""
    notes: list[str] = field(default_factory=list)
    batches: set[int] = field(default_factory=set)
    detections: int | None = None


class Verifier(Protocol):
    """What a kind of model is compared on."""

    def compare(self, run: Run, arithmetic: str, batches: list[int]) -> Findings: ...

    def probes(self, arithmetic: str, most_rows: int) -> Iterator[Probe]:
        """For the check at load, best first. They hold nothing of the user's samples."""


class RectVerifier(NamedTuple):
    """For a head plan, which with `rect` takes smaller inputs than the other plan."""

    compare: Callable[[Run, str, list[int]], Findings]
    probes: Callable[[Probe], list[Probe]]
    """The same image in some of those inputs."""


@dataclass(frozen=True)
class EngineUnderTest:
    """How a source's build is verified."""

    reference: str
    """What it is compared with, for messages."""
    verifier: Verifier
    sizes: list[int]
    """How many elements each tensor has at the largest shapes."""
    stand_in: Callable[[], Run] | None
    """The rewritten model on the CPU, if it differs from the reference."""
    graph: Graph | None = None
    read_network: Callable[[], NetworkRecord] | None = None
    """For when a build on a GPU fails, to find the layer that diverges."""
    fp32_convolutions: bool = False
    """In an FP16 build."""
    rect: RectVerifier | None = None


def verify(
    bundle: Bundle,
    under_test: EngineUnderTest,
    toolchain: Toolchain,
    network: NetworkRecord | None,
    taps: Mapping[str, str],
    head_network: NetworkRecord | None = None,
) -> Bundle:
    """The bundle with its report and its self-check. Raises `VerificationError` if a check is over its limit.

    `network` and `head_network` are what TensorRT compiled, if no GPU here can run the plans.
    """
    manifest, gpu, verifier = bundle.manifest, toolchain.gpu, under_test.verifier
    options = manifest.options
    arithmetic = toolchain.kit.arithmetic(options.precision, toolchain.gpu)
    wanted = _wanted_batches(manifest)
    most = options.max_batch if gpu else _affordable_batch(under_test.sizes, options.max_batch)
    batches = sorted({min(rows, most) for rows in wanted})

    # These were kept in FP32 for their digits, so the digits that they will really have are what is verified.
    imitates = toolchain.may_run_tf32 and under_test.fp32_convolutions

    def read_back(layers: Mapping[str, Meaning] | None) -> list[Run]:
        records = [(network, taps), (head_network, {})]
        return _as_served([ReadBack(each, layers, own).infer for each, own in records if each], manifest)

    with ExitStack() as stack:
        network_run = False
        try:
            layers = TF32_LAYERS if imitates else None
            runs = read_back(layers) if network else _engines(bundle, under_test, toolchain, stack)
            compares = [verifier.compare] * (len(runs) - 1) + [(under_test.rect or verifier).compare]
            found, *of_head = [x(run, arithmetic, batches) for x, run in zip(compares, runs, strict=True)]
            network_run = not gpu
        except (UnknownLayerError, EvaluationError) as error:
            if gpu or (under_test.graph and isinstance(error, EvaluationError)):
                raise  # the lowering is ours, and wrong
            run = under_test.stand_in() if under_test.stand_in else None
            runs, of_head = _as_served([run] if run else [], manifest), []
            found = verifier.compare(runs[0], arithmetic, batches) if runs else Findings()
            remarks = found.doubts if isinstance(error, EvaluationError) else found.notes
            remarks.insert(0, _fallback(error, run))
        for what, each in zip(("build", "build's head plan"), (found, *of_head), strict=False):
            if failed := failures(each.checks):
                advice = ". Try precision=fp32" if options.precision != "fp32" and under_test.stand_in else ""
                heading = f"The {what} disagrees with {under_test.reference} on {each.samples}{advice}"
                message = listed(heading, map(describe_failure, failed))
                if options.precision == "fp16" and runs and under_test.read_network:
                    record = head_network or network or under_test.read_network()
                    message += "\n" + first_divergence(record, _inputs_of(verifier, runs[0], arithmetic))
                raise VerificationError(message)
        if of_head:
            found.checks = worst_of([*found.checks, *of_head[0].checks])
            found.doubts = found.doubts or of_head[0].doubts
        judges, loosest = [(run, arithmetic) for run in runs], arithmetic
        # As it will run where it is loaded.
        if toolchain.may_run_tf32 and arithmetic == "fp32":
            loosest = "tf32"
            judges += [(run, loosest) for run in read_back(TF32_LAYERS)] if network_run else []
        probes = _firm_probes(verifier.probes(loosest, most), manifest, judges, found.checks)
        if probes and under_test.rect and (of_head or manifest.plan_is_head or not manifest.head):
            of_last_plan = judges[len(runs) - 1 :: len(runs)]
            for probe in under_test.rect.probes(probes[0]):
                probes += _firm_probes(iter([probe]), manifest, of_last_plan, found.checks)
        if not probes and options.nms == "efficient" and of_head:
            # The samples may have had no detection, and then only the probes show a fault in the plugin.
            firm = _firm_probes(verifier.probes(loosest, most), manifest, judges[1:], found.checks)
            if failed := failures(compare_probes(firm, runs[0], manifest, arithmetic, found.checks)):
                heading = f"The build disagrees with {under_test.reference} on its self-check"
                raise VerificationError(listed(heading, map(describe_failure, failed)))

    notes = [] if gpu else [_NOT_RUN + " The network that TensorRT compiled ran on the CPU." * network_run]
    notes += [_QUANTISED] * bool(manifest.quantization)
    notes += [_TF32_IMITATED] * (imitates and network_run)
    if gpu and under_test.graph and under_test.graph.taps and not of_head:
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
    files = manifest.files | {name: describe_file(content) for name, content in stored.items()}
    verified = manifest.model_copy(update={"verification": report, "files": files})
    return dataclasses.replace(bundle, manifest=verified, _others=bundle._others | stored)


def head_plan_is_right(bundle: Bundle, under_test: EngineUnderTest, toolchain: Toolchain) -> bool:
    """After `verify` has failed on a GPU. If so, the fault is in what only the other plan has."""
    manifest = bundle.manifest
    assert bundle.head_plan and manifest.head_outputs
    arithmetic = toolchain.kit.arithmetic(manifest.options.precision, toolchain.gpu)
    with suppress(DeviceError), ExitStack() as stack:
        head = _opened(manifest, toolchain, stack, bundle.head_plan, manifest.head_outputs)
        run = with_selection(head, manifest)
        return not failures(
            (under_test.rect or under_test.verifier)
            .compare(run, arithmetic, _wanted_batches(manifest))
            .checks
        )
    return False


def _wanted_batches(manifest: Manifest) -> list[int]:
    return sorted({1, manifest.options.opt_batch or 1, manifest.options.max_batch})


def _inputs_of(verifier: Verifier, run: Run, arithmetic: str) -> list[Outputs]:
    """What the verifier tries at a batch of 1."""
    seen: list[Outputs] = []

    def recorded(inputs: Outputs) -> Outputs:
        seen.append(inputs)
        return run(inputs)

    verifier.compare(recorded, arithmetic, [1])
    return seen


def _affordable_batch(sizes: list[int], max_batch: int) -> int:
    share = min(_MOST_WORK / max(sum(sizes), 1), _LARGEST_TENSOR / max([*sizes, 1]))
    return min(max(int(share * max_batch), 2), max_batch)


def _as_served(runs: list[Run], manifest: Manifest) -> list[Run]:
    """`runs` are of the bundle's plan and then, if it is a second one, of the head plan."""
    return [
        with_selection(run, manifest) if index or manifest.plan_is_head else run
        for index, run in enumerate(runs)
    ]


def _opened(
    manifest: Manifest, toolchain: Toolchain, stack: ExitStack, plan: bytes, outputs: Sequence[TensorInfo]
) -> Run:
    assert toolchain.gpu
    engine = Engine(plan, toolchain.kit, toolchain.gpu, manifest.inputs, outputs)
    return stack.enter_context(closing(engine)).infer


def _engines(
    bundle: Bundle, under_test: EngineUnderTest, toolchain: Toolchain, stack: ExitStack
) -> list[Run]:
    manifest = bundle.manifest
    opened = functools.partial(_opened, manifest, toolchain, stack)
    if not (under_test.graph and under_test.graph.taps):
        runs = [opened(bundle.plan, manifest.outputs)]
        if manifest.head_plan and bundle.head_plan and manifest.head_outputs:
            runs.append(opened(bundle.head_plan, manifest.head_outputs))
        return _as_served(runs, manifest)
    # The plan does not expose the taps, so the head plan does, or else a twin with more outputs.
    taps = under_test.graph.taps
    if bundle.head_plan and manifest.head_outputs:
        twin = opened(bundle.head_plan, manifest.head_outputs)
    else:
        tapped = under_test.graph.with_taps()
        twin = opened(compile_graph(tapped, toolchain), [TensorInfo.of(*y) for y in tapped.outputs.items()])
    engine = opened(bundle.plan, manifest.outputs)

    def with_taps(inputs: Outputs) -> Outputs:
        return {**{name: y for name, y in twin(inputs).items() if name in taps}, **engine(inputs)}

    return _as_served([with_taps, twin] if bundle.head_plan else [with_taps], manifest)


def _fallback(error: Exception, stand_in: Run | None) -> str:
    cause = f"trtbuild does not know its layers {error}" if isinstance(error, UnknownLayerError) else error
    instead = (
        "The model that TensorRT was given ran on the CPU instead." if stand_in else "Nothing was compared."
    )
    return f"The network that TensorRT compiled was not evaluated: {cause}. {instead}"


def _firm_probes(
    offered: Iterator[Probe], manifest: Manifest, judges: Sequence[tuple[Run, str]], checks: list[Check]
) -> list[Probe]:
    """Those that this build answers with room to spare: another GPU rounds differently, and must not be refused."""

    def is_firm(probe: Probe) -> bool:
        own = (compare_probes([probe], run, manifest, arithmetic, checks) for run, arithmetic in judges)
        return all(check.measured <= check.limit / 2 for each in own for check in each)

    kept: list[Probe] = []
    for probe in offered:
        kept += itertools.islice(filter(is_firm, probe.forms()), 1)
        if len(kept) == (_MOST_PROBES if any(-1 in x.shape for x in manifest.inputs) else 1):
            break
    return kept
