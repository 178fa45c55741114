"""From the options `size` and `shapes` to a resized graph, or to an error that names sizes that work."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from trtbuild.builder.graph import Graph, GraphError, Node, Trait, Value
from trtbuild.builder.graph.core import Profile, check_size
from trtbuild.builder.passes.resize import resize
from trtbuild.core.bundle.notation import Side
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.errors import InputError, listed

Size = tuple[int, int]
Axes = Mapping[str, Size]
"""Where each image input has its height and its width."""
SIZE_OPTIONS = ("size", "min_size", "max_size")
_SEARCH_NODES, _SEARCH_PIXELS = 100_000, 256


class Sizes(NamedTuple):
    min_size: Size
    size: Size
    max_size: Size


def size_range(options: BuildOptions, default: Size) -> Sizes:
    low, high = options.min_size, options.max_size
    height, width = (
        min(max(side, (low or (0, 0))[i]), (high or (1 << 30,) * 2)[i]) for i, side in enumerate(default)
    )
    size = options.size or (height, width)
    sizes = Sizes(low or size, size, high or size)
    if any(list(sides) != sorted(sides) for sides in zip(*sizes, strict=True)):
        shown = ", ".join(f"{h}x{w}" for h, w in sizes)
        raise InputError(
            f"min_size, size and max_size must not decrease in height or width; they are {shown}."
        )
    return sizes


def image_axes(graph: Graph) -> Axes:
    """Follow each input of four axes to the first op that says which are its height and width."""
    found: dict[str, Size] = {}
    origins = {x: (name, [0, 1, 2, 3]) for name, x in graph.inputs.items() if x.rank == 4}
    for node in graph.nodes:
        own = _spatial_axes(node)
        for x in node.inputs[:1] if own and node.op != "PriorBox" else node.inputs:
            if x in origins and own:
                name, axes = origins[x]
                found.setdefault(name, (axes[own[0]], axes[own[1]]))
            elif x in origins and node.outputs[0].rank == 4:
                name, axes = origins[x]
                origins[node.outputs[0]] = name, [axes[i] for i in node.attrs.get("order", range(4))]
    return found or {name: _by_channels(x) for name, x in graph.inputs.items() if x.rank == 4}


def _spatial_axes(node: Node) -> Size | None:
    if window := node.window:
        return window.axes
    return (2, 3) if node.has(Trait.NCHW) else None


def _by_channels(x: Value) -> Size:
    return (1, 2) if x.profile.opt[3] < x.profile.opt[1] else (2, 3)


def own_size(graph: Graph, axes: Axes) -> Size:
    sizes = {
        (graph.inputs[name].profile.opt[h], graph.inputs[name].profile.opt[w])
        for name, (h, w) in axes.items()
    }
    if len(sizes) != 1:
        problem = "its image inputs differ in size" if sizes else "no input has four axes"
        raise InputError(f"size needs one height and width to change, and {problem}. Use shapes.")
    return sizes.pop()


def at_sizes(graph: Graph, axes: Axes, sizes: Sequence[Size]) -> Graph:
    try:
        return _resized(graph, axes, sizes)
    except GraphError as error:
        shown = " to ".join(f"{h}x{w}" for h, w in dict.fromkeys([sizes[0], sizes[2]]))
        raise InputError(
            f"The graph does not hold at {shown}: {error}. {_advice(graph, axes, sizes)}"
        ) from None


def down_to_stride(graph: Graph, stride: int) -> Graph:
    """A detector that also takes every smaller image, as `rect` needs. Raises `GraphError` if it cannot."""
    _, size, largest = (shape[2:] for shape in graph.inputs["images"].profile)
    return _resized(graph, {"images": (2, 3)}, [(stride, stride), size, largest])


def _resized(graph: Graph, axes: Axes, sizes: Sequence[Sequence[int]]) -> Graph:
    profiles = {}
    for name, (height, width) in axes.items():
        corners = [list(shape) for shape in graph.inputs[name].profile]
        for corner, size in zip(corners, sizes, strict=True):
            corner[height], corner[width] = size
        profiles[name] = Profile(*map(tuple, corners))
    return resize(graph, profiles)


def _advice(graph: Graph, axes: Axes, sizes: Sequence[Size]) -> str:
    own = own_size(graph, axes)
    reach = min(max(_SEARCH_NODES // (4 * len(graph.nodes) + 1), 4), _SEARCH_PIXELS)

    def works(size: Size) -> bool:
        try:
            return bool(_resized(graph, axes, [size] * 3))
        except GraphError:
            return False

    def working(axis: int, sides: range) -> Iterator[int]:
        return (n for n in sides if n > 0 and works((own[0], n) if axis else (n, own[1])))

    def nearest(axis: int, side: int) -> list[int]:
        if any(working(axis, range(side, side + 1))):
            return [side]
        below, above = range(side - 1, side - 1 - reach, -1), range(side + 1, side + 1 + reach)
        return [*islice(working(axis, below), 1), *islice(working(axis, above), 1)] or [own[axis]]

    bad = next((size for size in dict.fromkeys(sizes) if not works(size)), None)
    if bad is None:
        return "Each of those sizes works alone: leave out min_size and max_size."
    heights, widths = nearest(0, bad[0]), nearest(1, bad[1])
    ends = dict.fromkeys([(heights[0], widths[0]), (heights[-1], widths[-1])])
    shown = [f"{h}x{w}" for h, w in [size for size in ends if works(size)] or [own]]
    return (
        f"The nearest {'sizes that work are' if shown[1:] else 'size that works is'} {' and '.join(shown)}."
    )


def at_shapes(graph: Graph, shapes: Mapping[str, tuple[Side, ...]]) -> Graph:
    if problems := list(_misfits(graph, shapes)):
        raise InputError(listed("shapes does not fit this graph", problems))
    profiles = {name: _profile(graph.inputs[name], sides) for name, sides in shapes.items()}
    try:
        for profile in profiles.values():
            check_size(profile.max)
        return resize(graph, profiles)
    except GraphError as error:
        advice = ""
        if len(axes := image_axes(graph)) == 1 and axes.keys() == profiles.keys():
            ((name, (height, width)),) = axes.items()
            sizes = [(shape[height], shape[width]) for shape in profiles[name]]
            advice = _advice(graph, axes, sizes) if set(sizes) != {own_size(graph, axes)} else ""
        raise InputError(f"The graph does not hold with those shapes: {error}. {advice}".strip()) from None


def _misfits(graph: Graph, shapes: Mapping[str, tuple[Side, ...]]) -> Iterator[str]:
    for name, sides in shapes.items():
        if name not in graph.inputs:
            yield f"{name[:80]!r} is not an input; the inputs are {', '.join(graph.inputs)}"
        elif len(sides) != graph.inputs[name].rank:
            yield f"{name!r} has {graph.inputs[name].rank} axes, not {len(sides)}"


def _profile(x: Value, sides: tuple[Side, ...]) -> Profile:
    ranges = [
        old if side == -1 else (side,) * 3 if isinstance(side, int) else side
        for old, side in zip(zip(*x.profile, strict=True), sides, strict=True)
    ]
    return Profile(*(tuple(own[corner] for own in ranges) for corner in range(3)))
