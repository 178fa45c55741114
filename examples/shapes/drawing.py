"""Images of circles, squares and triangles, with their boxes."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

NAMES = ("circle", "square", "triangle")


def draw_scene(
    random: np.random.Generator, height: int, width: int
) -> tuple[NDArray[np.uint8], NDArray[Any], NDArray[Any]]:
    """An RGB image, its boxes as x1, y1, x2, y2, and their labels."""
    ground = random.integers(0, 256, 3) + random.integers(-40, 40, (3, 3, 3))
    image: Any = cv2.resize(ground.clip(0, 255).astype(np.uint8), (width, height))
    boxes: list[tuple[int, int, int, int]] = []
    labels = []
    for _ in range(random.integers(2, 12)):
        side = int(min(height, width) * random.uniform(0.14, 0.5))
        left, top = int(random.integers(width - side)), int(random.integers(height - side))
        right, bottom = left + side, top + side
        colour = random.integers(0, 256, 3)
        hidden = np.abs(colour - image[top + side // 2, left + side // 2]).sum() < 150
        if hidden or any(left < x2 and x1 < right and top < y2 and y1 < bottom for x1, y1, x2, y2 in boxes):
            continue
        label = int(random.integers(len(NAMES)))
        if NAMES[label] == "circle":
            cv2.circle(
                image,
                (left + side // 2, top + side // 2),
                side // 2,
                colour.tolist(),
                cv2.FILLED,
                cv2.LINE_AA,
            )
        else:
            upper = [(right, top), (left, top)] if NAMES[label] == "square" else [(left + side // 2, top)]
            cv2.fillPoly(
                image, [np.array([(left, bottom), (right, bottom), *upper])], colour.tolist(), cv2.LINE_AA
            )
        boxes.append((left, top, right, bottom))
        labels.append(label)
    noisy = image + random.standard_normal(image.shape, np.float32) * random.uniform(0, 8)
    return (
        noisy.clip(0, 255).astype(np.uint8),
        np.array(boxes, np.float32).reshape(-1, 4),
        np.array(labels, np.int64),
    )
