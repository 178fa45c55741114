"""`build`: read, calibrate, compile, verify."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from trtbuild.builder.compiler import Toolchain, resolve_toolchain
from trtbuild.builder.compiler.plan import compile_network
from trtbuild.builder.frontends.read import ModelInput, WeightsInput, identify
from trtbuild.builder.frontends.source import Signature, Source
from trtbuild.builder.passes.patches import patch_notes
from trtbuild.builder.quantize.request import caveats
from trtbuild.builder.reference.network.record import NetworkRecord, read_network
from trtbuild.core.bundle.files import HEAD_PLAN, PLAN, Bundle, describe_file
from trtbuild.core.bundle.keywords import BuildKeywords
from trtbuild.core.bundle.manifest import Manifest, Patches, Verification
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.errors import BuildError, DeviceError, InputError, VerificationError
from trtbuild.runtime.tensorrt.flavors import each_warning_once
from trtbuild.version import __version__

if TYPE_CHECKING:
    from trtbuild.builder.samples import Calibration, Samples

_log = logging.getLogger("trtbuild.build")
TUNING_MINUTES = 15
_RTX_NOTE = (
    "This plan loads only in TensorRT-RTX. For trtexec, Triton or DeepStream, build with flavor=tensorrt."
)
_KERNEL_NOTE = (
    "With nms=kernel, only predict gives detections. The plan ends in the head's raw tensors, so infer, /v2, "
    "the downloaded plan and Triton give those. nms=auto adds a plan that ends in detections."
)
_FALLBACK_NOTE = "The plan has nms=native, with the same outputs, because the one with EfficientNMS_TRT {}."


class Prepared(NamedTuple):
    source: Source
    toolchain: Toolchain
    samples: "Samples | None"
    """The caller's, or drawn images if the model takes images and is to be verified."""
    old: Manifest | None
    """Of the bundle being rebuilt."""


class _Built(NamedTuple):
    plan: bytes
    network: NetworkRecord | None
    """To verify in its place, if no GPU here can run it."""
    taps: dict[str, str]
    plugins: set[str]


class _PluginError(Exception):
    """The plan with EfficientNMS failed, and the caller did not ask for that plugin."""

    def __init__(self, stage: str, error: Exception) -> None:
        heading, *faults = str(error).split("\n  - ")  # a list's heading has advice that does not apply
        reason = "; ".join(fault.partition("\n")[0] for fault in faults or [heading])
        super().__init__(f"{stage}: {reason.rstrip('.')}")


def prepare(
    model: ModelInput,
    weights: WeightsInput | None,
    calibration: "Calibration | None",
    options: Mapping[str, Any],
    max_pixels: int | None = None,
) -> Prepared:
    """Read the caller's input, and build nothing. `max_pixels` bounds each calibration image."""
    _log.info("Reading the weights")
    found = identify(model)
    source = found.read(BuildOptions.parse(options, partial=found.is_rebuild), weights)
    toolchain = resolve_toolchain(source.options)
    source = source.settled(toolchain, found.manifest, calibration is not None)
    return Prepared(source, toolchain, samples_for(source, calibration, max_pixels), found.manifest)


@each_warning_once()
def build(
    model: ModelInput,
    *,
    weights: WeightsInput | None = None,
    calibration: "Calibration | None" = None,
    **options: Unpack[BuildKeywords],
) -> Bundle:
    """Build and verify an engine, in the calling process.

    `model` is a checkpoint's path, a state dict, an ONNX file, a torch module or ExportedProgram, a Hugging Face
    or timm folder, a frozen TensorFlow graph, a bundle to build again, or
    graph JSON (a path or a dict), whose tensors come from `weights`.
    `calibration` is samples to verify on and to calibrate INT8 and FP8: a folder, a zip, or a list of images
    (paths, bytes, RGB arrays) or of tensors (.npy, .npz, arrays, dicts by input). See `BuildOptions` for the rest.
    """
    return build_prepared(prepare(model, weights, calibration, options))


def build_prepared(prepared: Prepared) -> Bundle:
    """The rest of a build, once its input has been read."""
    source, toolchain, samples, _ = prepared
    if samples and source.needs_calibration:
        source = source.calibrated(samples)
    bundle, source = build_untuned(prepared._replace(source=source))
    if not source.options.tune:
        return bundle
    from trtbuild.builder.tuning import Variant, search  # imports torch

    deadline = time.monotonic() + 60 * TUNING_MINUTES
    return search(bundle, Variant.plain(bundle, source, toolchain), samples, deadline, {})


def build_untuned(prepared: Prepared) -> tuple[Bundle, Source]:
    """Of a source that has any scales that it needs. A fallback changes the source, so that is given too."""
    source, toolchain, _, _ = prepared
    signature = source.signature()  # first, because it names a shape that the model cannot take
    kit = toolchain.kit
    _log.info("Building with %s %s for %s", kit.flavor, kit.version, ", ".join(toolchain.targets))

    @cache
    def head() -> _Built | None:
        """If it is a second plan. Threads gain nothing: RTX runs one build at a time, and `tensorrt` times its own."""
        is_second = source.has_head_plan and source.options.nms != "kernel"
        return _compile(source, signature, toolchain, is_head=True, reports=False) if is_second else None

    try:
        return _attempt(prepared, signature, head)
    except _PluginError as fault:
        note = _FALLBACK_NOTE.format(fault)
    head()  # if this fails too, the plugin was not the cause
    _log.warning("%s", note)
    native = replace(source, options=source.options.resolved(nms="native"), notes=(*source.notes, note))
    return _attempt(prepared._replace(source=native), native.signature(), head)


def _attempt(
    prepared: Prepared, signature: Signature, build_head: Callable[[], _Built | None]
) -> tuple[Bundle, Source]:
    source, toolchain, samples, _ = prepared
    may_fall_back = source.options.nms == "efficient" and source.requested.get("nms") != "efficient"
    try:
        built = _compile(source, signature, toolchain, is_head=source.options.nms == "kernel", reports=True)
    except (BuildError, RuntimeError, TypeError) as error:  # the last two are how the bindings refuse
        if may_fall_back:
            raise _PluginError("did not build", error) from error
        raise
    head = build_head()
    bundle = _bundle(prepared, signature, built, head)
    if not source.options.verify:
        return bundle, source
    from trtbuild.builder.verification.run import head_plan_is_right, verify  # imports torch

    under_test = source.under_test(bundle.manifest, samples)
    under_test = replace(under_test, read_network=partial(_network_of, source, toolchain))
    find_safer = partial(source.with_fp32_layers, bundle.manifest, under_test, toolchain)
    _log.info("Verifying against %s", under_test.reference)
    try:
        bundle = verify(
            bundle, under_test, toolchain, built.network, built.taps, head.network if head else None
        )
    except (DeviceError, VerificationError) as error:
        if may_fall_back and head_plan_is_right(bundle, under_test, toolchain):
            stage = "did not run" if isinstance(error, DeviceError) else "did not verify"
            raise _PluginError(stage, error) from error
        if isinstance(error, DeviceError) or not (safer := find_safer()):
            raise
    else:
        # One that only just passed keeps no answers for its self-check, and could fail on another GPU.
        if bundle.manifest.self_check or not (safer := find_safer()):
            return bundle, source
    return build_untuned(prepared._replace(source=safer))


def _compile(
    source: Source, signature: Signature, toolchain: Toolchain, *, is_head: bool, reports: bool
) -> _Built:
    with source.define(toolchain, head=is_head) as net:
        inputs = (is_head and signature.head_inputs) or signature.inputs
        plan = compile_network(net, {x.name: x.profile for x in inputs}, toolchain, reports)
        reads_back = source.options.verify and not toolchain.gpu
        network = read_network(net.trt, net.definition) if reads_back else None
        return _Built(plan, network, net.taps, net.plugins)


def _bundle(prepared: Prepared, signature: Signature, built: _Built, head: _Built | None) -> Bundle:
    source, toolchain, _, old = prepared
    kit, plan = toolchain.kit, built.plan
    name, content = source.stored()
    others = {HEAD_PLAN: head.plan} if head else {}
    manifest = Manifest(
        trtbuild_version=__version__,
        flavor=kit.flavor,
        tensorrt_version=kit.version,
        targets=toolchain.targets,
        plugins=tuple(sorted(built.plugins)),
        task=source.task,
        options=source.options,
        requested=source.requested,
        defaults=source.defaults,
        batched_inputs=source.batched_inputs,
        names=source.options.names or (),
        letterbox=source.letterbox,
        head=source.head,
        head_format=source.head_format,
        adapter=source.adapter,
        assumptions=source.assumptions,
        notes=tuple(_notes(source, old, signature.patches)),
        quantization=source.quantization,
        verification=Verification(status="skipped"),
        files={key: describe_file(file) for key, file in {PLAN: plan, name: content, **others}.items()},
        **signature._asdict(),
    )
    return Bundle(manifest, plan, content, others)


def _network_of(source: Source, toolchain: Toolchain) -> NetworkRecord:
    """The head plan's, if there is one, because that has no NMS."""
    with source.define(toolchain, head=source.has_head_plan) as net:
        return read_network(net.trt, net.definition)


def samples_for(
    source: Source, calibration: "Calibration | None", max_pixels: int | None = None
) -> "Samples | None":
    as_tensors, verifies = source.letterbox is None or source.graph is None, source.options.verify
    if calibration is not None and not (verifies or source.needs_calibration):
        raise InputError(
            "calibration samples are used to verify, and verify is off. Leave out one of the two."
        )
    if calibration is None and (as_tensors or not verifies):
        return None
    from trtbuild.builder.samples import read_samples
    from trtbuild.builder.verification.given import fit_samples  # imports OpenCV

    samples = read_samples(
        calibration, to_calibrate=source.needs_calibration, max_pixels=max_pixels, as_tensors=as_tensors
    )
    if samples.loaders and source.letterbox is None:
        raise InputError(
            f"precision={source.options.precision}: calibration holds images, and this model does not say how it "
            "takes them, so its scales would be a guess. Give head, or tensors as the model takes them (.npy, .npz)."
        )
    return fit_samples(samples, source.inputs, source.batched_inputs) if as_tensors else samples


def _notes(source: Source, old: Manifest | None, patches: Patches | None) -> Iterator[str]:
    if source.options.flavor == "rtx":
        yield _RTX_NOTE
    if source.options.nms == "kernel":
        yield _KERNEL_NOTE
    if old and old.unknown_options:
        note = (
            f"This rebuild leaves out options of trtbuild {old.trtbuild_version} that {__version__} does not know: "
            f"{', '.join(map(ascii, old.unknown_options))}. To keep them, upgrade and rebuild the original."
        )
        _log.warning("%s", note)
        yield note
    if old and old.tuning and old.tuning.kept and not source.options.tune:
        note = "A rebuild is not tuned, so it may be slower than the original. Run `trtbuild tune`, or give tune=true."
        _log.warning("%s", note)
        yield note
    yield from source.notes
    if source.quantization:
        yield from caveats(source.quantization, source.options)
    yield from patch_notes(patches)
