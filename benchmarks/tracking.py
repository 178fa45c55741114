"""The tracker alone, on boxes that come and go, against Ultralytics' ByteTrack."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.common import Ratio, medians_in_turn, seconds
from tests.support import tracks

_FRAMES, _UNTIMED = 60, 35  # by then, tracks are forgotten as fast as they are lost


def milliseconds(tracker: Callable[[], Any], frames: list[Any]) -> float:
    ids_of = tracker()
    times = [seconds(partial(ids_of, result)) for result in frames]
    return 1000 * sum(times[_UNTIMED:]) / (_FRAMES - _UNTIMED)


def measure() -> Iterator[Ratio]:
    for count, stay in ((300, 30), (300, 5), (1000, 30)):
        frames = list(tracks.coming_and_going(count, frames=_FRAMES, stay=stay))
        sides = (partial(milliseconds, tracker, frames) for tracker in (tracks.ours, tracks.theirs))
        ours, peer = medians_in_turn(*sides, rounds=3)
        what = f"{count} objects that stay {stay} frames"
        yield Ratio(what, "ms", ours, peer, at_most=1)
        if count == 300:
            yield Ratio(f"{what}, against the budget", "ms", ours, 10, at_most=1)
