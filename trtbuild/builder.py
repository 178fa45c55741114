"""`build`: read, calibrate, rewrite, compile, verify."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from trtbuild.bundle.files import PLAN, SOURCE, Bundle, describe_file
from trtbuild.bundle.manifest import ONNX_SOURCE, Manifest, Quantization, TensorInfo, Verification
from trtbuild.bundle.options import BuildOptions
from trtbuild.compiler import Toolchain, resolve_toolchain
from trtbuild.compiler.network import Network
from trtbuild.compiler.plan import compile_network, graph_network
from trtbuild.errors import InputError
from trtbuild.frontends.onnx import is_onnx, require_extra
from trtbuild.frontends.read import ModelInput, WeightsInput, is_rebuild, read_model
from trtbuild.frontends.resolve import Source
from trtbuild.graph import Graph
from trtbuild.graph.storage import dump_graph
from trtbuild.passes.patches import patch_notes
from trtbuild.passes.pipeline import check_patches, describe_patches, for_tensorrt
from trtbuild.passes.rows import rows_are_independent
from trtbuild.quantize.request import caveats, rebuilt_manifest, resolve_budget
from trtbuild.reference.network.record import NetworkRecord, read_network
from trtbuild.version import __version__

if TYPE_CHECKING:
    from trtbuild.frontends.onnx.source import OnnxSource
    from trtbuild.vision.samples import Samples

_log = logging.getLogger("trtbuild.build")
_RTX_NOTE = (
    "This plan loads only in TensorRT-RTX. For trtexec, Triton or DeepStream, build with flavor=tensorrt."
)


class Prepared(NamedTuple):
    source: "Source | OnnxSource"
    toolchain: Toolchain
    samples: "Samples | None" = None
    """The caller's, or drawn images if the model takes images and is to be verified."""
    quantization: Quantization | None = None
    """From the bundle being rebuilt, if there are no images to calibrate on."""


def prepare(
    model: ModelInput,
    weights: WeightsInput | None,
    calibration: Any,
    options: Mapping[str, Any],
    max_pixels: int | None = None,
) -> Prepared:
    """Read and check all of the caller's input. `max_pixels` bounds each calibration image."""
    given = BuildOptions.parse(options, partial=is_rebuild(model))
    if is_onnx(model):
        require_extra()
        from trtbuild.frontends.onnx.source import read_onnx

        parsed, toolchain = read_onnx(model, given, weights)
        return Prepared(
            parsed, toolchain, _samples(calibration, parsed.options, parsed.inputs, False, max_pixels)
        )
    source = read_model(model, given, weights)
    toolchain = resolve_toolchain(source.options)
    min_agreement, stored = resolve_budget(model, source, given, calibration)
    nms = toolchain.resolve_nms(source.options) if source.letterbox else "none"
    decided = {"nms": nms, "flavor": toolchain.kit.flavor, "min_agreement": min_agreement}
    source = dataclasses.replace(source, options=source.options.model_copy(update=decided))
    check_patches(source.graph, source.options)
    tensors = None if source.letterbox else _inputs(source.graph, source)
    to_calibrate = source.options.is_quantized and stored is None
    return Prepared(
        source, toolchain, _samples(calibration, source.options, tensors, to_calibrate, max_pixels), stored
    )


def _samples(
    calibration: Any,
    options: BuildOptions,
    tensors: Sequence[TensorInfo] | None,
    to_calibrate: bool,
    max_pixels: int | None,
) -> "Samples | None":
    """`tensors` are the inputs of a model that does not take images."""
    if calibration is not None and not (options.verify or to_calibrate):
        raise InputError(
            "calibration samples are used to verify, and verify is off. Leave out one of the two."
        )
    if calibration is None and (tensors is not None or not options.verify):
        return None
    from trtbuild.quality.verification.given import fit_samples  # imports OpenCV
    from trtbuild.vision.samples import read_samples

    samples = read_samples(
        calibration, to_calibrate=to_calibrate, max_pixels=max_pixels, as_tensors=tensors is not None
    )
    return samples if tensors is None else fit_samples(samples, tensors)


def _inputs(graph: Graph, source: Source) -> tuple[TensorInfo, ...]:
    counts = {node.inputs[index].name for node in source.graph.nodes for index in node.kind.counts}
    return tuple(TensorInfo.of(name, x, 0 if name in counts else None) for name, x in graph.inputs.items())


def build(
    model: ModelInput, *, weights: WeightsInput | None = None, calibration: Any = None, **options: Any
) -> Bundle:
    """Build and verify an engine, in the calling process.

    `model` is a checkpoint's path, a state dict, an ONNX file, a frozen TensorFlow graph, a bundle to build
    again, or graph JSON (a path or a dict), whose tensors come from `weights`.
    `calibration` is samples to verify on and to calibrate INT8 and FP8: a folder, a zip, or a list of images
    (paths, bytes, RGB arrays) or of tensors (.npy, .npz, arrays, dicts by input). See `BuildOptions` for the rest.
    """
    _log.info("Reading the weights")
    source, toolchain, samples, quantization = prepare(model, weights, calibration, options)
    notes = _unknown_options(rebuilt_manifest(model))
    if isinstance(source, Source):
        return _build_graph(source, toolchain, samples, quantization, notes)
    return _build_onnx(source, toolchain, samples, notes)


def _unknown_options(old: Manifest | None) -> tuple[str, ...]:
    if not (old and old.unknown_options):
        return ()
    note = (
        f"This rebuild leaves out options of trtbuild {old.trtbuild_version} that {__version__} does not know: "
        f"{', '.join(map(ascii, old.unknown_options))}. To keep them, upgrade and rebuild the original."
    )
    _log.warning("%s", note)
    return (note,)


def _build_graph(
    source: Source,
    toolchain: Toolchain,
    samples: "Samples | None",
    quantization: Quantization | None,
    notes: tuple[str, ...],
) -> Bundle:
    resolved = source.options
    if resolved.min_agreement is not None and quantization is None and samples and source.letterbox:
        from trtbuild.quantize.budget import calibrate

        quantization = calibrate(source, source.letterbox, samples.loaders, resolved.min_agreement)

    graph = for_tensorrt(source.graph, resolved, quantization)
    inputs = _inputs(graph, source)
    with graph_network(graph, toolchain) as net:
        plan, network = _compile(net, inputs, toolchain, resolved)
        taps = {name: net[x].name for name, x in graph.taps.items()}

    patches = describe_patches(source.graph, resolved, quantization)
    bundle = _bundle(
        toolchain,
        plan,
        (SOURCE, dump_graph(source.graph)),
        plugins=tuple(sorted({node.kind.plugin for node in graph.nodes if node.kind.plugin})),
        task=source.task,
        options=resolved,
        requested=source.requested,
        inputs=inputs,
        batchable=resolved.max_batch > 1 and rows_are_independent(graph),
        batched_inputs=source.batched_inputs,
        outputs=tuple(TensorInfo.of(*output) for output in graph.outputs.items()),
        names=resolved.names or (),
        letterbox=source.letterbox,
        assumptions=source.assumptions,
        notes=(*notes, *(caveats(quantization, resolved) if quantization else ()), *patch_notes(patches)),
        quantization=quantization,
        patches=patches,
    )
    if not resolved.verify:
        return bundle
    _log.info("Verifying against the %s reference", "quantised" if quantization else "FP32")
    from trtbuild.quality.verification.graphs import verify_graph  # imports torch

    return verify_graph(bundle, source, graph, toolchain, network, taps, samples)


def _build_onnx(
    source: "OnnxSource", toolchain: Toolchain, samples: "Samples | None", notes: tuple[str, ...]
) -> Bundle:
    from trtbuild.frontends.onnx.parser import parsed_network
    from trtbuild.frontends.onnx.rows import rows_are_independent

    outputs = source.outputs  # first, because it names a shape that the model cannot take
    with parsed_network(source.rewritten, toolchain) as net:
        plan, network = _compile(net, source.inputs, toolchain, source.options)

    bundle = _bundle(
        toolchain,
        plan,
        (ONNX_SOURCE, source.content),
        plugins=source.plugins,
        task="tensors",
        options=source.options,
        requested=source.requested,
        inputs=source.inputs,
        batchable=rows_are_independent(source.model, source.inputs, source.options.max_batch),
        batched_inputs=source.batched_inputs,
        outputs=outputs,
        names=(),
        letterbox=None,
        assumptions=(),
        notes=(*notes, *source.notes),
    )
    if not source.options.verify:
        return bundle
    _log.info("Verifying against ONNX Runtime")
    from trtbuild.quality.verification.onnx_models import verify_onnx  # imports torch

    return verify_onnx(bundle, source, toolchain, network, samples)


def _compile(
    net: Network, inputs: Sequence[TensorInfo], toolchain: Toolchain, options: BuildOptions
) -> tuple[bytes, NetworkRecord | None]:
    """The plan; and the network, if it has to be verified in the plan's place."""
    kit = toolchain.kit
    _log.info("Building with %s %s for %s", kit.flavor, kit.version, ", ".join(toolchain.targets))
    plan = compile_network(net, {x.name: x.profile for x in inputs}, toolchain)
    return plan, read_network(net.trt, net.definition) if options.verify and not toolchain.gpu else None


def _bundle(
    toolchain: Toolchain, plan: bytes, source: tuple[str, bytes], notes: tuple[str, ...], **about_model: Any
) -> Bundle:
    """`source` is the file to rebuild from, by name and content."""
    kit, (name, content) = toolchain.kit, source
    manifest = Manifest(
        trtbuild_version=__version__,
        flavor=kit.flavor,
        tensorrt_version=kit.version,
        targets=toolchain.targets,
        notes=(_RTX_NOTE, *notes) if kit.flavor == "rtx" else notes,
        verification=Verification(status="skipped"),
        files={PLAN: describe_file(plan), name: describe_file(content)},
        **about_model,
    )
    return Bundle(manifest, plan, content)
