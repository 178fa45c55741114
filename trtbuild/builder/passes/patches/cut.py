"""Choose where the stage ends."""

from collections.abc import Iterable, Sequence

from trtbuild.builder.graph import Graph, Node
from trtbuild.builder.graph.liveness import Layer, layers_of, memory_profile
from trtbuild.builder.passes.patches.reach import Geometry, geometry, input_axes
from trtbuild.builder.passes.patches.stage import Stage
from trtbuild.core.errors import InputError

_MOST_EXTRA = 0.25  # of the whole model's multiply-adds
_MOST_LAYERS = 256  # bounds the search, and the tiled graph


def choose_stage(graph: Graph, grid: tuple[int, int], count: int | None = None) -> Stage:
    """The first `count` layers, or as many as serve best. Raises `InputError` if they cannot be tiled."""
    layers = layers_of(graph)
    geometries, tileable = _tileable(graph, layers)
    stages = (Stage(graph, layers, n, geometries, grid) for n in range(1, tileable + 1))
    possible = {len(stage.layers): stage for stage in stages if stage.fills_grid()}
    if count in possible:
        return possible[count]
    if count is None and possible:
        return _best(graph, layers, possible.values())
    asked = f"patches={grid[0]}x{grid[1]}" + (f" with patch_layers={count}" if count else "")
    if tileable and (count or 1) <= tileable:
        stage = Stage(graph, layers, count or 1, geometries, grid)
        height, width = (min(stage.length(y, side) for y in stage.results) for side in (0, 1))
        cause = f"layer {count or 1} leaves only {height}x{width} pixels to share among the tiles"
    else:
        cause = _obstacle(layers, tileable)
    if count and possible:
        nearest = [*[n for n in possible if n < count][-1:], *[n for n in possible if n > count][:1]]
        fix = f"The nearest patch_layers that works is {' or '.join(map(str, nearest))}"
    elif tileable:
        fix = "Use fewer patches or a larger size"
    else:
        fix = "Leave out patches, or give patches=1x1 in a rebuild"
    raise InputError(f"{asked} cannot apply: {cause}. {fix}. `trtbuild inspect` numbers the layers.")


def _tileable(graph: Graph, layers: Sequence[Layer]) -> tuple[dict[Node, Geometry], int]:
    """The geometry of the leading layers that can run on tiles, and their number."""
    axes, geometries = input_axes(graph), dict[Node, Geometry]()
    if varying := [x.name for x, own in axes.items() if -1 in (x.shape[axis] for axis in own)]:
        raise InputError(
            f"patches needs a fixed height and width, and those of {varying[0]!r} vary. "
            "Give one size, with no min_size, max_size or range, or patches=1x1 for none. The batch may vary."
        )
    for done, layer in enumerate(layers[:_MOST_LAYERS]):
        for node in layer.nodes:
            if (found := geometry(node, axes)) is None:
                return geometries, done
            geometries[node], axes[node.outputs[0]] = found, found.axes
    return geometries, min(len(layers), _MOST_LAYERS)


def _obstacle(layers: Sequence[Layer], tileable: int) -> str:
    if tileable == len(layers):
        return f"the model has {len(layers)} layer(s)"
    if tileable == _MOST_LAYERS:
        return f"a stage has at most {_MOST_LAYERS} layers"
    layer = layers[tileable]
    return f"layer {tileable + 1}, {layer.name} ({layer.lead.op}), does not work on parts of an image"


def _best(graph: Graph, layers: Sequence[Layer], stages: Iterable[Stage]) -> Stage:
    """The least peak memory times multiply-adds, so that each added percent of work saves one of memory."""
    whole, total = memory_profile(graph, layers), sum(node.multiply_adds for node in graph.nodes) or 1
    scores: dict[Stage, float] = {}
    for stage in stages:
        extra = stage.extra_multiply_adds() / total
        if extra > _MOST_EXTRA and scores:
            break
        scores[stage] = max([stage.peak_bytes(), *whole[len(stage.layers) :]]) * (1 + extra)
    return min(scores, key=scores.__getitem__)
