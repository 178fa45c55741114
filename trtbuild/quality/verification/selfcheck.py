"""Before a plan first serves on a kind of GPU, it must give the answers that its bundle keeps."""

import functools
import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from trtbuild.bundle.files import PLAN, SELF_CHECK, Bundle
from trtbuild.compiler import Toolchain, toolkit
from trtbuild.errors import DeviceError, InputError, listed
from trtbuild.files import cache_dir, write_file
from trtbuild.gpu import Gpu, call
from trtbuild.quality.verification.compare import Outputs, Run, arithmetic_of, describe_failure, failures
from trtbuild.quality.verification.heads import as_outputs, with_selection
from trtbuild.quality.verification.probes import compare_detections, compare_probes, load_probes
from trtbuild.runtime.lane import Lane
from trtbuild.runtime.pipeline import ImageJob
from trtbuild.runtime.plans import Plans
from trtbuild.tasks.thresholds import Thresholds
from trtbuild.version import __version__
from trtbuild.vision.decode import Picture
from trtbuild.vision.placement import Placement

SETTING = "TRTBUILD_SELF_CHECK"
_PASSED, _MOST_FAULTS = "passed", 12
_log = logging.getLogger("trtbuild.selfcheck")


def check_engine(bundle: Bundle, gpu: Gpu, open_plans: Callable[[], Plans], batches: Sequence[int]) -> None:
    """Raise `DeviceError` if either plan is wrong. They are opened only if the outcome is not remembered."""
    if (mode := os.environ.get(SETTING) or "on") not in ("on", "warn", "off"):
        raise InputError(f"{SETTING} is {mode!r}. Use on, warn or off.")
    manifest, stored = bundle.manifest, bundle._others.get(SELF_CHECK)
    if mode == "off" or stored is None:
        why = (
            f"{SETTING} is off"
            if mode == "off"
            else "its bundle keeps no answers. A verified rebuild adds them"
        )
        _log.info("The engine is not checked on the %s: %s.", gpu.name, why)
        return
    kit = toolkit(manifest.flavor)
    arithmetic = arithmetic_of(manifest.options, Toolchain(kit, manifest.targets, gpu))
    memory = _memory(bundle, gpu, arithmetic)
    if not (outcome := _recall(memory)):
        with closing(open_plans()) as plans:
            run = with_selection(plans.infer, manifest) if manifest.plan_is_head else plans.infer
            faults = _faults(bundle, run, arithmetic, batches)
            if manifest.head_plan:
                own = _faults(bundle, with_selection(plans.for_images.infer, manifest), arithmetic, batches)
                faults += [f"in the head plan, {fault}" for fault in own]
            if plans.selects and not faults:
                faults = _kernel_faults(bundle, plans, arithmetic, max(batches))
        heading = (
            f"The engine failed its self-check on the {gpu.name}: its answers differ from the reference's"
        )
        outcome = listed(heading, faults[:_MOST_FAULTS]) if faults else _PASSED
        with suppress(OSError):  # then it is checked again next time
            write_file(memory, outcome.encode())
    if outcome == _PASSED:
        _log.info("The engine has passed its self-check on the %s.", gpu.name)
    elif mode == "warn":
        _log.warning("%s\nIt is served anyway, because %s is warn.", outcome, SETTING)
    else:
        raise DeviceError(
            f"{outcome}\nRebuild it on this GPU, with precision=fp32 or another TensorRT version if need be. "
            f"To serve it anyway, set {SETTING}=warn. To check again, delete {memory.parent.name}/{memory.name} "
            "in the cache folder."
        )


def _faults(bundle: Bundle, run: Run, arithmetic: str, batches: Iterable[int]) -> list[str]:
    manifest, probes = bundle.manifest, load_probes(bundle._others[SELF_CHECK])
    # Where rows affect each other, each probe is a whole batch.
    sizes = sorted(set(batches)) if manifest.batchable or manifest.letterbox else []
    runs = [([probe], 0) for probe in probes] + [(probes, rows) for rows in sizes if rows > 1]
    faults = []
    for used, rows in runs:
        checks = compare_probes(used, run, manifest, arithmetic, manifest.verification.checks, rows)
        shapes = (used[0].shapes[name] for name in manifest.batched_inputs if name in used[0].shapes)
        batch = rows or next((shape[0] for shape in shapes), 1)
        faults += [f"at batch {batch}, {describe_failure(check)}" for check in failures(checks)]
    return list(dict.fromkeys(faults))


def _kernel_faults(bundle: Bundle, plans: Plans, arithmetic: str, rows: int) -> list[str]:
    """The whole call, as `predict` makes it. Our own kernels are compiled for this GPU too."""
    manifest, recipe = bundle.manifest, bundle.manifest.letterbox
    assert recipe
    at, built = Placement.centred(*recipe.size, recipe.size), Thresholds.of(manifest)

    def detect(lane: Lane, images: list[Picture]) -> Outputs:
        jobs = [ImageJob(image, at, built) for image in images]
        return as_outputs(plans.call_of(lane).select(jobs, recipe, len(jobs)), manifest)

    probes, on_gpu = (
        load_probes(bundle._others[SELF_CHECK]),
        functools.partial(plans.for_images.on_a_lane, detect),
    )
    checks = compare_detections(probes, on_gpu, manifest, arithmetic, rows)
    return [f"through the letterbox and selection kernels, {describe_failure(x)}" for x in failures(checks)]


def _memory(bundle: Bundle, gpu: Gpu, arithmetic: str) -> Path:
    """A new driver may compile the plan differently, and a new release may judge it differently."""
    manifest = bundle.manifest
    plans = manifest.files[PLAN], manifest.head_plan
    facts = *plans, manifest.self_check, gpu.name, gpu.target, call("cuDriverGetVersion")
    return (
        cache_dir()
        / "selfcheck"
        / hashlib.sha256(repr((*facts, arithmetic, __version__)).encode()).hexdigest()[:32]
    )


def _recall(memory: Path) -> str:
    with suppress(OSError):
        return memory.read_text("utf-8", "replace")
    return ""
