"""The layer table of `trtbuild inspect`."""

from collections.abc import Iterator

from pydantic import BaseModel

from trtbuild.bundle.manifest import Patches, Quantization
from trtbuild.bundle.options import BuildOptions
from trtbuild.graph import Graph
from trtbuild.graph.liveness import layers_of, memory_profile, tensor_bytes
from trtbuild.passes.patches import compare, patch_notes
from trtbuild.passes.pipeline import check_patches, in_precision, patched_stage
from trtbuild_api.cli.output import plain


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
    """At the tuned-for shape."""

    precision: str
    multiply_adds: int
    peak_bytes: int
    input_output_bytes: int
    patches: Patches | None
    layers: list[LayerRow]


def analyse(source: Graph, options: BuildOptions, quantization: Quantization | None) -> Analysis:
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


def table(analysis: Analysis) -> Iterator[str]:
    lines = [["#", "Layer", "Op", "Output", "Multiply-adds", "Live bytes"]]
    if analysis.patches:
        lines[0] += ["Patched multiply-adds", "Patched live bytes"]
    for row in analysis.layers:
        tiled = analysis.patches and row.number <= analysis.patches.layers
        figures = row.multiply_adds, row.live_bytes, row.patched_multiply_adds, row.patched_live_bytes
        name = plain(row.name).replace("\n", "\\n")
        words = [f"{'*' if tiled else ''}{row.number}", name, row.op, "x".join(map(str, row.shape))]
        lines.append(words + [f"{figure:,}" for figure in figures if figure is not None])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(f"{cell:{'<' if 1 <= i <= 3 else '>'}{widths[i]}}" for i, cell in enumerate(line))


def total_rows(analysis: Analysis) -> Iterator[tuple[str, str]]:
    yield "Multiply-adds", f"{analysis.multiply_adds:,}"
    yield (
        "Peak memory",
        f"{in_units(analysis.peak_bytes)} of {analysis.precision} activations, "
        f"beside {in_units(analysis.input_output_bytes)} of inputs and outputs",
    )
    yield from patch_rows(analysis.patches)
    for note in patch_notes(analysis.patches):
        yield "Note", note
    yield "Note", "Memory is from trtbuild's own liveness analysis. TensorRT's figure will differ."


def patch_rows(patches: Patches | None) -> Iterator[tuple[str, str]]:
    if patches:
        extra = patches.multiply_adds / patches.whole_multiply_adds - 1 if patches.whole_multiply_adds else 0
        yield (
            "Patches",
            f"{patches.grid[0]}x{patches.grid[1]} over layers 1 to {patches.layers} ({patches.last_layer}): "
            f"an estimated peak of {in_units(patches.peak_bytes)} instead of "
            f"{in_units(patches.whole_peak_bytes)}, for {extra:+.1%} multiply-adds",
        )


def in_units(count: int) -> str:
    return f"{count / 1e6:,.2f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"
