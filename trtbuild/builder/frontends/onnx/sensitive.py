"""Find the layers that FP16 harms, so that a build which fails verification can keep them in FP32."""

import math
from collections.abc import Callable, Sequence

ROOM = 0.5
"""The share of a limit to stay within. Another GPU rounds differently, and must pass its self-check."""
_MOST_SPLITS = 8


def sensitive_layers(layers: Sequence[str], error: Callable[[Sequence[str]], float]) -> list[str]:
    """`error` is the share of its limit that the model reaches with only those layers in FP16.

    Rounding errors are nearly independent, so their squares add up. The worst run of layers is halved for as long
    as that is affordable, since each trial runs the model, and is otherwise taken whole.
    """
    runs, found, splits = {tuple(layers): error(layers)}, set[str](), 0
    while math.hypot(*runs.values()) > ROOM or (splits and not found and runs):
        del runs[worst := max(runs, key=runs.__getitem__)]
        if len(worst) > 1 and splits < _MOST_SPLITS:
            middle, splits = len(worst) // 2, splits + 1
            runs |= {half: error(half) for half in (worst[:middle], worst[middle:])}
        else:
            found.update(worst)
    return [name for name in layers if name in found]
