"""Random inputs that a model can run on."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from trtbuild.builder.graph import Graph, Shape, Trait, Value
from trtbuild.builder.graph.types import FLOATS, INTEGERS
from trtbuild.core.bundle.manifest import TensorInfo
from trtbuild.runtime.selfcheck.compare import Outputs
from trtbuild.runtime.selfcheck.probes import PERIOD

# The first is positive, so it suits counts and divisors. The others are those of pixels, raw and standardised.
FLOAT_RANGES = {"0.1 to 2": (0.1, 2.0), "0 to 255": (0.0, 255.0), "-2 to 2": (-2.0, 2.0)}
_RANGES = {"uint8": (0, 256), "bool": (0, 2)}
_INTEGER_RANGE = (1, 100)
# What a computed index or divisor needs cannot be read from the graph, so ever plainer integers are tried.
_ATTEMPTS = (None, None, None, (1, 8), (1, 3), (0, 2), (1, 2), (0, 1))


def attempts(
    tensors: Sequence[TensorInfo],
    entries: Mapping[str, int],
    shapes: Sequence[Shape],
    floats: tuple[float, float],
    random: np.random.Generator,
) -> Iterator[Outputs]:
    """Inputs to try in turn. `entries` bounds those that are known to be indices."""
    for integers in _ATTEMPTS if any(x.dtype not in FLOATS for x in tensors) else _ATTEMPTS[:1]:
        inputs = {}
        for x, shape in zip(tensors, shapes, strict=True):
            count = min(math.prod(shape), PERIOD)  # the values repeat, so that a bundle can keep them
            if x.dtype in FLOATS:
                values = random.uniform(*(floats if x.minimum is None else FLOAT_RANGES["0.1 to 2"]), count)
            else:
                low, high = _integer_range(x, entries.get(x.name), integers)
                values = random.integers(low, high, count).astype(float)
            inputs[x.name] = np.resize(values.astype(x.dtype), shape)
        yield inputs


def _integer_range(x: TensorInfo, entries: int | None, plainer: tuple[int, int] | None) -> tuple[int, int]:
    low, high = _RANGES.get(x.dtype, _INTEGER_RANGE)
    if entries is None:
        return plainer if plainer and x.dtype != "bool" else (low, high)
    high = entries if x.dtype in INTEGERS else min(entries, high)
    # An index may be a divisor too.
    return (min(plainer[0], high - 1), min(plainer[1], high)) if plainer else (0, high)


def index_limits(graph: Graph) -> dict[str, int]:
    """For each input whose values reach a `gather` unchanged, the fewest entries that they pick from."""
    limits: dict[Value, int] = {}
    for node in reversed(graph.nodes):
        found = []
        if (node.has(Trait.MOVES) or node.op == "cast") and node.outputs[0] in limits:
            sources = node.inputs[:1] if node.op == "gather" else node.inputs
            found = [(x, limits[node.outputs[0]]) for x in sources]
        if node.op == "gather":
            found.append((node.inputs[1], max(node.inputs[0].profile.min[node.attrs["axis"]], 1)))
        for x, limit in found:
            limits[x] = min(limit, limits.get(x, limit))
    return {name: limits[x] for name, x in graph.inputs.items() if x in limits}
