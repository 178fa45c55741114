"""Train `shapes.safetensors`, the demo's detector: `python -m examples.shapes.train`."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from examples.shapes.drawing import NAMES, draw_scene
from examples.shapes.network import BINS, STRIDES, Detector

WEIGHTS = Path(__file__).with_name("shapes.safetensors")
SIZE, BATCH, STEPS = 160, 16, 2000


def anchor_table() -> Tensor:
    """Centre x, centre y and stride for each of the head's rows."""
    cells = [(x, y, s) for s in STRIDES for y in range(SIZE // s) for x in range(SIZE // s)]
    return torch.tensor([((x + 0.5) * s, (y + 0.5) * s, s) for x, y, s in cells])


def letterboxed_scene(random: np.random.Generator) -> tuple[Any, Any, Any]:
    """A scene of any aspect ratio, between the grey bars that it will have when it is served."""
    height, width = random.permutation([SIZE, min(SIZE, int(random.integers(SIZE // 2, SIZE + 20)))]).tolist()
    image, boxes, labels = draw_scene(random, height, width)
    top, left = (SIZE - height) // 2, (SIZE - width) // 2
    canvas = np.full((SIZE, SIZE, 3), 114, np.uint8)
    canvas[top : top + height, left : left + width] = image
    return canvas, boxes + np.array([left, top] * 2, np.float32), labels


def targets(anchors: Tensor, boxes: Any, labels: Any) -> tuple[Tensor, Tensor]:
    """Anchors near a shape's centre learn its class, and the distances to its sides in strides."""
    classes, distances = torch.zeros(len(anchors), len(NAMES)), torch.zeros(len(anchors), 4)
    for box, label in zip(torch.from_numpy(boxes), labels, strict=True):
        sides = torch.cat([anchors[:, :2] - box[:2], box[2:] - anchors[:, :2]], 1)
        off_centre = (anchors[:, :2] - (box[:2] + box[2:]) / 2).abs().amax(1)
        near = (off_centre <= max(0.23 * float(box[2] - box[0]), STRIDES[0] / 2)) & (sides.amin(1) > 0)
        classes[near, label], distances[near] = 1, (sides / anchors[:, 2:])[near]
    return classes, distances


def loss(box_logits: Tensor, class_logits: Tensor, classes: Tensor, distances: Tensor) -> Tensor:
    positive, bins = classes.amax(2) > 0, torch.arange(BINS)
    logits, wanted = box_logits[positive].view(-1, 4, BINS), distances[positive]
    two_nearest_bins = (1 - (wanted[..., None] - bins).abs()).clamp(min=0)
    spread = -(two_nearest_bins * logits.log_softmax(2)).sum(2).mean()
    offset = (((logits.softmax(2) * bins).sum(2) - wanted).abs().sum(1) / wanted.sum(1)).mean()
    naming = (
        functional.binary_cross_entropy_with_logits(class_logits, classes, reduction="sum") / positive.sum()
    )
    total: Tensor = naming + spread + 8 * offset
    return total


def main() -> None:
    torch.manual_seed(0)
    random, anchors, model = np.random.default_rng(0), anchor_table(), Detector(len(NAMES))
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 8e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        scenes = [letterboxed_scene(random) for _ in range(BATCH)]
        images = torch.from_numpy(np.stack([image for image, _, _ in scenes])).permute(0, 3, 1, 2) / 255
        classes, distances = zip(
            *(targets(anchors, boxes, labels) for _, boxes, labels in scenes), strict=True
        )
        box_logits, class_logits = model(images)
        error = loss(box_logits, class_logits, torch.stack(classes), torch.stack(distances))
        optimiser.zero_grad()
        torch.autograd.backward(error)
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {error.item():.3f}", flush=True)
    safetensors.torch.save_file(
        {key: value.contiguous() for key, value in model.half().state_dict().items()}, WEIGHTS
    )


if __name__ == "__main__":
    main()
