"""What patches save and cost, by the same analysis of the whole graph and of the tiled one."""

from collections.abc import Iterator
from typing import NamedTuple

from trtbuild.builder.graph.liveness import layers_of, memory_profile
from trtbuild.builder.passes.patches.stage import Stage
from trtbuild.builder.passes.patches.tiles import Tiled, tile
from trtbuild.core.bundle.manifest import Patches

_LEAST_SAVING = 0.05


class Comparison(NamedTuple):
    summary: Patches
    live_bytes: list[int]
    """With patches, for each layer of the whole graph: the most over its tiles."""
    multiply_adds: list[int]
    """The sum over its tiles."""


def compare(stage: Stage, tiled: Tiled | None = None) -> Comparison:
    whole, (graph, numbers) = [*stage.layers, *stage.rest], tiled or tile(stage)
    layers = layers_of(graph)
    held, work = [0] * len(whole), [0] * len(whole)
    for layer, live in zip(layers, memory_profile(graph, layers), strict=True):
        index = numbers[layer.lead] - 1
        held[index] = max(held[index], live)
        work[index] += layer.lead.multiply_adds
    summary = Patches(
        grid=stage.grid,
        layers=len(stage.layers),
        last_layer=stage.layers[-1].name,
        peak_bytes=max(held),
        whole_peak_bytes=max(memory_profile(stage.graph, whole)),
        multiply_adds=sum(work),
        whole_multiply_adds=sum(layer.lead.multiply_adds for layer in whole),
    )
    return Comparison(summary, held, work)


def patch_notes(patches: Patches | None) -> Iterator[str]:
    if patches and patches.peak_bytes >= (1 - _LEAST_SAVING) * patches.whole_peak_bytes:
        yield (
            f"patches={patches.grid[0]}x{patches.grid[1]} does not help: peak activation memory is "
            f"{patches.peak_bytes:,} bytes with it and {patches.whole_peak_bytes:,} without. "
            "Try another grid. The table of `trtbuild inspect` shows where the peak is."
        )
