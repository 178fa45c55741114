"""`python -m examples.shapes.dataset DIR` draws a few labelled images, as a YOLO dataset, for the tutorial."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from examples.shapes.drawing import NAMES, draw_scene

_COUNT, _HEIGHT, _WIDTH = 4, 480, 640


def write_dataset(folder: Path) -> None:
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    (folder / "classes.txt").write_text("".join(f"{name}\n" for name in NAMES))
    random = np.random.default_rng(3)
    for index in range(_COUNT):
        image, boxes, labels = draw_scene(random, _HEIGHT, _WIDTH)
        Image.fromarray(image).save(folder / f"images/{index}.jpg", quality=95)
        corners = boxes.reshape(-1, 2, 2) / (_WIDTH, _HEIGHT)
        rows = np.column_stack([labels, corners.mean(axis=1), corners[:, 1] - corners[:, 0]])
        np.savetxt(folder / f"labels/{index}.txt", rows, fmt="%g")


if __name__ == "__main__":
    write_dataset(Path(sys.argv[1]))
