"""Test data, timing, and the report's rows."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

DATA = Path(os.environ.get("TRTBUILD_TEST_DATA") or Path(__file__).parents[2] / "shared/data")
NO_DATA = "This benchmark needs the test data: set TRTBUILD_TEST_DATA."


@dataclass(frozen=True)
class Ratio:
    what: str
    unit: str
    ours: float
    peer: float
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.ours / self.peer <= (self.at_most or float("inf"))

    def __str__(self) -> str:
        goal = f"at most {self.at_most:.3g}" if self.at_most else f"at least {self.at_least}"
        verdict = f" ({goal}: {'met' if self.met else 'MISSED'})" if self.at_most or self.at_least else ""
        figures = f"{self.ours:.4g} against {self.peer:.4g} {self.unit}"
        return f"{self.what}: {figures} = {self.ours / self.peer:.2f}{verdict}"


def data() -> Path:
    if not DATA.is_dir():
        sys.exit(NO_DATA)
    return DATA.resolve()


def weights() -> Path:
    return data() / "weights/yolov8n.pt"


def photos() -> list[Path]:
    return sorted((data() / "coco128val").rglob("*.jpg"))


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def medians_in_turn(*contenders: Callable[[], float], rounds: int) -> list[float]:
    """Contenders take turns, so that a busy moment costs them alike. The first round only warms up."""
    figures = [[contender() for contender in contenders] for _ in range(rounds + 1)]
    return [statistics.median(own) for own in zip(*figures[1:], strict=True)]
