"""Each layer's shape, work and memory, for a bundle or for a model that is not built yet."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from trtbuild.builder.frontends.read import identify
from trtbuild.builder.graph import Graph
from trtbuild.builder.graph.liveness import layers_of, memory_profile, tensor_bytes
from trtbuild.builder.ops import load_graph
from trtbuild.builder.passes.patches import compare, patch_notes
from trtbuild.builder.passes.pipeline import check_patches, in_precision, patched_stage
from trtbuild.core.bundle.files import Bundle, is_bundle
from trtbuild.core.bundle.manifest import Manifest, Patches, Quantization
from trtbuild.core.bundle.options import BuildOptions, BuiltOptions
from trtbuild.core.errors import InputError
from trtbuild.core.plots import check_plot_path

NO_TABLE = "An ONNX model has no layer table: TensorRT's parser reads it, and trtbuild does not."


class LayerRow(BaseModel):
    number: int
    name: str
    op: str
    shape: tuple[int, ...]
    multiply_adds: int
    live_bytes: int
    patched_multiply_adds: int | None = None
    patched_live_bytes: int | None = None


class Analysis(BaseModel):
    """At the opt profile."""

    precision: str
    multiply_adds: int
    peak_bytes: int
    input_output_bytes: int
    patches: Patches | None
    layers: list[LayerRow]


class Inspection(NamedTuple):
    manifest: Manifest | None
    """If the model is a bundle."""
    tried: list[str]
    """The options that were given."""
    analysis: Analysis | None
    notes: list[str]
    """About the analysis, or why there is none."""


def inspect_model(
    model: Path, weights: Path | None, options: Mapping[str, Any], plot: Path | None
) -> Inspection:
    """`options` are tried in place of a bundle's own. `plot` is a file for the memory by layer."""
    if plot:
        check_plot_path(plot)
    if not model.exists():
        raise InputError(f"{model} does not exist.")
    bundle = Bundle.open(model) if is_bundle(model) else None
    built = bundle.manifest if bundle else None
    tried = BuildOptions.parse(options, partial=bundle is not None)
    as_built = not (weights or tried.given())
    if built and built.is_onnx and as_built and not plot:
        return Inspection(built, [], None, [NO_TABLE])
    if (found := identify(bundle or model)).needs_parser:
        raise InputError(f"{NO_TABLE} Inspect its bundle, with no plot and no options to try.")
    if tried.is_quantized and not (built and built.options.precision == tried.precision):
        raise InputError(
            f"precision={tried.precision} needs calibration. Build first, and inspect the bundle."
        )
    if bundle and as_built:
        graph, resolved = load_graph(bundle.source), bundle.manifest.options
    else:
        source = found.read(tried, weights)
        assert source.graph is not None
        graph, resolved = source.graph, source.options
    analysis = analyse(graph, resolved, built.quantization if built else None)
    if plot:
        from trtbuild.builder.tools.memory_plot import save_memory_plot

        save_memory_plot(analysis, plot)
    estimate = "Memory is from trtbuild's own liveness analysis. TensorRT's figure will differ."
    return Inspection(built, list(tried.given()), analysis, [*patch_notes(analysis.patches), estimate])


def analyse(source: Graph, options: BuiltOptions, quantization: Quantization | None) -> Analysis:
    check_patches(source, options)
    graph = in_precision(source, options, quantization)
    layers = layers_of(graph)
    rows = [
        LayerRow(
            number=number,
            name=layer.name,
            op=layer.lead.op,
            shape=layer.output.profile.opt,
            multiply_adds=layer.lead.multiply_adds,
            live_bytes=live,
        )
        for number, (layer, live) in enumerate(zip(layers, memory_profile(graph, layers), strict=True), 1)
    ]
    patches = None
    if stage := patched_stage(graph, options):
        patches, *columns = compare(stage)
        for row, live, work in zip(rows, *columns, strict=True):
            row.patched_live_bytes, row.patched_multiply_adds = live, work
    return Analysis(
        precision=options.precision,
        multiply_adds=sum(row.multiply_adds for row in rows),
        peak_bytes=max((row.live_bytes for row in rows), default=0),
        input_output_bytes=sum(
            tensor_bytes(graph, x) for x in (*graph.inputs.values(), *graph.outputs.values())
        ),
        patches=patches,
        layers=rows,
    )
