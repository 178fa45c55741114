"""Labelled images, whatever format they were stored in."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from trtbuild.core.average_precision import Rle
from trtbuild.core.bundle.text import read_text
from trtbuild.core.tasks import TASKS
from trtbuild.core.tasks.detect import Detect


@dataclass(frozen=True)
class ModelInfo:
    """What a reader must know of the model."""

    task: str
    names: Sequence[str]
    keypoints: int = 0

    @property
    def detector(self) -> Detect | None:
        """The task, if it is scored by mAP."""
        return task if isinstance(task := TASKS[self.task], Detect) else None

    @property
    def overlap(self) -> str:
        return self.detector.overlap if self.detector else ""


@dataclass(frozen=True, eq=False, slots=True)
class Annotation:
    label: int
    """The model's label, not the dataset's. Classes that the model lacks come after its own."""
    box: tuple[float, float, float, float] = (0, 0, 1, 1)
    """x1, y1, x2, y2."""
    polygons: Sequence[NDArray[Any]] = ()
    """Each is [n, 2]."""
    mask: Rle | None = None
    keypoints: NDArray[Any] | None = None
    """[P, 3]."""
    area: float | None = None
    crowd: bool = False


@dataclass(frozen=True)
class Example:
    image: Path
    annotations: Sequence[Annotation]
    in_pixels: bool = False
    """Otherwise coordinates are shares of the image's width and height."""
    size: tuple[int, int] | None = None
    """The height and width that the labels were made for, where they say."""
    mask: Path | None = None
    """A PNG with a class for each pixel."""


@dataclass(frozen=True)
class Dataset:
    examples: Sequence[Example]
    names: Sequence[str]
    """By label."""
    notes: list[str] = field(default_factory=list)
    """What the reader assumed or left out."""
    orphans: Sequence[Example] = ()
    """Label files that have no image, each in its image's place."""
    strict: bool = False
    """The labels of an image that cannot be scored count as missed."""
    pixel_labels: NDArray[Any] | None = None
    """The model's label for each value in the masks. It is negative for one to ignore."""


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are neither blank nor comments, with their numbers."""
    lines = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


def portable_path(text: str) -> Path:
    return Path(text.strip().replace("\\", "/"))


def some(items: Iterable[object], most: int = 5) -> str:
    """The first few, for a message."""
    shown = list(map(str, items))
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")
