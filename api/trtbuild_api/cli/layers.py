"""The layer table of `trtbuild inspect`."""

from collections.abc import Iterator

from trtbuild import facade
from trtbuild.facade import Patches, in_units
from trtbuild_api.cli.output import plain


def table(analysis: "facade.Analysis") -> Iterator[str]:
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


def total_rows(analysis: "facade.Analysis") -> Iterator[tuple[str, str]]:
    yield "Multiply-adds", f"{analysis.multiply_adds:,}"
    yield (
        "Peak memory",
        f"{in_units(analysis.peak_bytes)} of {analysis.precision} activations, "
        f"beside {in_units(analysis.input_output_bytes)} of inputs and outputs",
    )
    yield from patch_rows(analysis.patches)


def patch_rows(patches: Patches | None) -> Iterator[tuple[str, str]]:
    if patches:
        extra = patches.multiply_adds / patches.whole_multiply_adds - 1 if patches.whole_multiply_adds else 0
        yield (
            "Patches",
            f"{patches.grid[0]}x{patches.grid[1]} over layers 1 to {patches.layers} ({patches.last_layer}): "
            f"an estimated peak of {in_units(patches.peak_bytes)} instead of "
            f"{in_units(patches.whole_peak_bytes)}, for {extra:+.1%} multiply-adds",
        )
