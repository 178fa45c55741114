"""The passes, in order, for a set of resolved options."""

from trtbuild.builder.graph import Graph, Node, expand
from trtbuild.builder.ops.plugins.records import has_kernel
from trtbuild.builder.passes.detection import add_nms, is_detector, lower_detection
from trtbuild.builder.passes.fold import fold_batch_norm, fold_constants
from trtbuild.builder.passes.inputs import accept_bytes
from trtbuild.builder.passes.layout import cancel_transposes
from trtbuild.builder.passes.patches import Stage, choose_stage, compare, tile
from trtbuild.builder.passes.precision import to_half
from trtbuild.builder.passes.qdq import quantize
from trtbuild.core.bundle.manifest import Patches, Quantization
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.errors import InputError

_NMS_SETTINGS = {"conf", "iou", "max_det", "max_candidates", "agnostic", "multi_label"}


def _is_shorthand(node: Node) -> bool:
    """BatchNorm waits until no transpose hides the convolution before it."""
    return node.kind.lower is None and node.kind.expand is not None and node.op != "batch_norm"


def as_truth(source: Graph, options: BuildOptions) -> Graph:
    """What the engine must compute, with nothing rewritten."""
    if options.nms == "none" or not is_detector(source):
        return source
    return add_nms(source, **options.model_dump(include=_NMS_SETTINGS))


def folded(graph: Graph, input: str = "float32") -> Graph:
    """In FP32, with BatchNorm and constants folded, and with detection and the plugin ops left whole."""
    graph = fold_batch_norm(cancel_transposes(expand(graph, _is_shorthand)))
    if input != "float32":
        graph = accept_bytes(graph, bgr=input == "uint8_bgr")
    return fold_constants(graph)


def for_cpu(source: Graph, options: BuildOptions, quantization: Quantization | None = None) -> Graph:
    """With the engine's inputs and outputs. For INT8 and FP8 it rounds where the engine does, and so simulates it."""
    graph = folded(as_truth(source, options), options.input)
    if not options.is_quantized:
        return graph
    if quantization is None:
        raise InputError(f"precision={options.precision} has no scales. Build with calibration images.")
    return quantize(graph, options.precision, quantization.scales)


def in_precision(source: Graph, options: BuildOptions, quantization: Quantization | None = None) -> Graph:
    """The layers that `inspect` numbers and `patches` tiles."""
    graph = for_cpu(source, options, quantization)
    return graph if options.precision == "fp32" else to_half(graph)


def patched_stage(graph: Graph, options: BuildOptions) -> Stage | None:
    if options.patches == (1, 1) and options.patch_layers:
        raise InputError("patch_layers cannot apply: patches=1x1 is the whole image. Use 2x2 or more.")
    if options.patches is None or options.patches == (1, 1):
        return None
    return choose_stage(graph, options.patches, options.patch_layers)


def check_patches(source: Graph, options: BuildOptions) -> None:
    """Needs no scales: the same cuts are possible at every precision."""
    if options.patches:
        patched_stage(folded(as_truth(source, options), options.input), options)


def in_patches(
    source: Graph, options: BuildOptions, quantization: Quantization | None = None
) -> tuple[Graph, Patches | None]:
    graph = in_precision(source, options, quantization)
    if (stage := patched_stage(graph, options)) is None:
        return graph, None
    tiled = tile(stage)
    return tiled.graph, compare(stage, tiled).summary


def for_tensorrt(source: Graph, options: BuildOptions, quantization: Quantization | None = None) -> Graph:
    return as_layers(in_patches(source, options, quantization)[0], options)


def as_layers(graph: Graph, options: BuildOptions) -> Graph:
    """With only the ops that TensorRT has a layer or a plugin for."""
    graph = lower_detection(graph, efficient=options.nms == "efficient")
    use_plugins = options.flavor == "tensorrt" and options.plugins != "off"
    graph = expand(graph, lambda node: node.kind.plugin and not (use_plugins and has_kernel(node)))
    return fold_constants(cancel_transposes(fold_constants(graph)))
