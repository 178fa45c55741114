"""Live activation memory by layer, as an image."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from trtbuild.builder.tools.inspection import Analysis
from trtbuild.core.files import in_units
from trtbuild.core.plots import save_figure


def save_memory_plot(analysis: Analysis, path: Path) -> None:
    figure = Figure(figsize=(10, 4.5), dpi=120, layout="constrained")
    axes, rows = figure.subplots(), analysis.layers
    edges = [number + 0.5 for number in range(len(rows) + 1)]
    whole = f"whole image, peak {in_units(analysis.peak_bytes)}"
    axes.stairs([row.live_bytes for row in rows], edges, fill=True, color="0.78", label=whole)
    if patches := analysis.patches:
        label = f"{patches.grid[0]}x{patches.grid[1]} patches, peak {in_units(patches.peak_bytes)}"
        axes.stairs(
            [row.patched_live_bytes or 0 for row in rows], edges, linewidth=2, color="C0", label=label
        )
        axes.axvline(
            patches.layers + 0.5, color="C1", linestyle="--", label=f"cut after layer {patches.layers}"
        )
    axes.set(xlabel="Layer", ylabel="Live activations", xlim=(0.5, max(len(rows), 1) + 0.5))
    axes.set_title(f"Activation memory in {analysis.precision}, by trtbuild's liveness analysis")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(EngFormatter("B"))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    save_figure(figure, path)
