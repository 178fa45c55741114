"""Large labelled images, made by laying COCO's photos side by side, and F1 on them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from benchmarks.common import data
from trtbuild.core.images.boxes import pairwise_iou
from trtbuild.core.images.decode import Pixels, read_image

WIDTH, HEIGHT = 2560, 1920


class Objects(NamedTuple):
    """A model's are best first."""

    boxes: NDArray[Any]
    labels: NDArray[Any]


def mosaics(across: int, seed: int = 0) -> Iterator[tuple[Pixels, Objects]]:
    """Every photo once, in a shuffled order, fitted into a grid of `across` by `across` cells."""
    folder = data() / "coco128val"
    paths = sorted(folder.rglob("*.jpg"))
    width, height = WIDTH // across, HEIGHT // across
    for chosen in np.random.default_rng(seed).permutation(len(paths)).reshape(-1, across**2):
        mosaic, boxes, labels = np.full((HEIGHT, WIDTH, 3), 114, np.uint8), [], []
        for cell, index in enumerate(chosen):
            photo = read_image(paths[index])
            scale = min(height / photo.shape[0], width / photo.shape[1])
            rows, columns = (round(side * scale) for side in photo.shape[:2])
            top, left = cell // across * height, cell % across * width
            scaled = cv2.resize(photo, (columns, rows), interpolation=cv2.INTER_AREA)
            mosaic[top : top + rows, left : left + columns] = scaled
            file = folder / "labels/val2017" / f"{paths[index].stem}.txt"
            lines = np.array(file.read_text().split() if file.exists() else [], float).reshape(-1, 5)
            centres, sides = lines[:, 1:3] * (columns, rows) + (left, top), lines[:, 3:] * (columns, rows)
            boxes.append(np.hstack([centres - sides / 2, centres + sides / 2]))
            labels.append(lines[:, 0].astype(int))
        yield mosaic, Objects(np.vstack(boxes), np.concatenate(labels))


def precision_recall_f1(pairs: Iterable[tuple[Objects, Objects]]) -> tuple[float, float, float]:
    """Of what was found and what is there. A match has the same class and an IoU of 0.5 or more."""
    right = given = wanted = 0
    for found, truth in pairs:
        overlaps = pairwise_iou(found.boxes, truth.boxes) * (found.labels[:, None] == truth.labels)
        for row in overlaps:
            if row.max() >= 0.5:
                overlaps[:, row.argmax()] = 0
                right += 1
        given, wanted = given + len(found.labels), wanted + len(truth.labels)
    return right / given, right / wanted, 2 * right / (given + wanted)
