"""Before a bundle serves on a GPU, its engine and every stage around it must give the right answers there."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from pathlib import Path

from trtbuild.core.bundle.files import PLAN, SELF_CHECK, Bundle
from trtbuild.core.errors import DeviceError, InputError, listed
from trtbuild.core.files import cache_dir, read_cached, write_cached
from trtbuild.core.tasks import gives_results
from trtbuild.runtime.device.gpu import Gpu, call
from trtbuild.runtime.selfcheck.compare import Run, describe_failure, failures
from trtbuild.runtime.selfcheck.heads import with_selection
from trtbuild.runtime.selfcheck.probes import Probe, compare_probes, load_probes
from trtbuild.runtime.selfcheck.stages import StageError, check_stages
from trtbuild.runtime.tensorrt.flavors import toolkit
from trtbuild.runtime.tensorrt.runner import TensorRtRunner, served_batches
from trtbuild.version import __version__

SETTING = "TRTBUILD_SELF_CHECK"
_PASSED, _MOST_FAULTS = "passed", 12
_REBUILD = "Rebuild it on this GPU, with precision=fp32 or another TensorRT version if need be."
_REPORT = "The fault is not the model's. Try another driver, and send us the output of `make gpu-report`."
_log = logging.getLogger("trtbuild.selfcheck")


def checked_runner(bundle: Bundle, open_runner: Callable[[bool], TensorRtRunner]) -> TensorRtRunner:
    """One that has passed, or else `DeviceError`. `open_runner` is told whether to use CUDA graphs."""
    if (mode := os.environ.get(SETTING) or "on") not in ("on", "warn", "off"):
        raise InputError(f"{SETTING} is {mode!r}. Use on, warn or off.")
    failed = []
    for graphs in (True, False):
        with ExitStack() as unless_passed:
            runner = unless_passed.enter_context(closing(open_runner(graphs)))
            gpu = runner.gpu
            if mode == "off" and not runner.engine.is_for_another_model:
                _log.info("Nothing is checked on the %s: %s is off.", gpu.name, SETTING)
            elif failure := _failure(bundle, runner, graphs):
                failed.append(failure)
                continue
            elif failed:
                _log.warning("CUDA graphs give wrong answers, so it is served without them. %s", failed[0])
            unless_passed.pop_all()
            return runner
    if mode != "warn":
        raise DeviceError(f"{failed[-1]} To serve it anyway, set {SETTING}=warn.")
    _log.warning("%s\nIt is served anyway, because %s is warn.", failed[-1], SETTING)
    unchecked = open_runner(True)
    unchecked.decodes_jpeg = runner.decodes_jpeg
    return unchecked


def _failure(bundle: Bundle, runner: TensorRtRunner, graphs: bool) -> str:
    """What is wrong and what to do about it, if anything is."""
    manifest, gpu = bundle.manifest, runner.gpu
    arithmetic = toolkit(manifest.flavor).arithmetic(manifest.options.precision, gpu)
    probes = load_probes(stored) if (stored := bundle._others.get(SELF_CHECK)) else []
    try:
        if probes:
            _check_engine(bundle, runner, probes, arithmetic, _memory(bundle, gpu, arithmetic, graphs))
        elif runner.engine.is_for_another_model:
            why = "it was built for another model of GPU, and keeps no answers to show that it is right on this one"
            raise StageError("engine", [why])
        else:
            _log.info("The engine is not checked: its bundle keeps no answers. A verified rebuild adds them.")
        if gives_results(manifest):
            check_stages(runner, [*probes[:1], *(x for x in probes if x.size)], arithmetic, graphs)
    except StageError as error:
        faults = listed(f"The {error.stage} failed its self-check on the {gpu.name}", error.faults)
        return f"{faults}\n{error.advice or (_REBUILD if error.stage == 'engine' else _REPORT)}"
    _log.info("The self-check has passed on the %s.", gpu.name)
    return ""


def _check_engine(
    bundle: Bundle, runner: TensorRtRunner, probes: list[Probe], arithmetic: str, memory: Path
) -> None:
    """At every batch size that is served. That takes a context for each, so the outcome is remembered."""
    if not (outcome := read_cached(memory).decode(errors="replace")):
        manifest, engine = bundle.manifest, runner.engine.infer
        batches = [*served_batches(manifest.options.max_batch), manifest.options.opt_batch or 1]
        run = with_selection(engine, manifest) if manifest.head_outputs else engine
        faults = _faults(bundle, probes, run, arithmetic, batches)
        if runner.open_second:
            with closing(runner.open_second()) as second:
                own = _faults(bundle, probes, second.infer, arithmetic, batches)
            faults += [f"in the plan for infer, {fault}" for fault in own]
        outcome = "\n".join(faults[:_MOST_FAULTS]) or _PASSED
        write_cached(memory, outcome.encode())
    if outcome != _PASSED:
        again = f"To check again, delete {memory.parent.name}/{memory.name} in the cache folder."
        raise StageError("engine", outcome.splitlines(), f"{_REBUILD} {again}")


def _faults(
    bundle: Bundle, probes: list[Probe], run: Run, arithmetic: str, batches: Iterable[int]
) -> list[str]:
    manifest = bundle.manifest
    # Where rows affect each other, each probe is a whole batch.
    sizes = sorted(set(batches)) if manifest.batchable or manifest.letterbox else []
    whole = [probe for probe in probes if not probe.size]
    runs = [([probe], 0) for probe in probes] + [(whole, rows) for rows in sizes if rows > 1]
    faults = []
    for used, rows in runs:
        checks = compare_probes(used, run, manifest, arithmetic, manifest.verification.checks, rows)
        shapes = (used[0].shapes[name] for name in manifest.batched_inputs if name in used[0].shapes)
        batch = rows or next((shape[0] for shape in shapes), 1)
        size = " and size {}x{}".format(*used[0].size) if used[0].size else ""
        faults += [f"at batch {batch}{size}, {describe_failure(check)}" for check in failures(checks)]
    return list(dict.fromkeys(faults))


def _memory(bundle: Bundle, gpu: Gpu, *settings: object) -> Path:
    """A new driver may compile the plan differently, and a new release may judge it differently."""
    manifest = bundle.manifest
    plans = manifest.files[PLAN], manifest.head_plan
    facts = *plans, manifest.self_check, gpu.name, gpu.target, call("cuDriverGetVersion"), __version__
    return cache_dir() / "selfcheck" / hashlib.sha256(repr((*facts, *settings)).encode()).hexdigest()[:32]
