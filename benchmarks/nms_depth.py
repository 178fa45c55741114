"""How many candidates and rounds native NMS needs on real photographs: `python -m benchmarks.nms_depth`."""

from typing import Any

import numpy as np

import trtbuild
from benchmarks.common import photos, weights
from trtbuild.core.images.boxes import pairwise_iou
from trtbuild.core.images.decode import read_image
from trtbuild.core.images.preprocessing import preprocessed

SETTINGS = [(0.25, 0.7, False), (0.1, 0.45, False), (0.001, 0.7, True)]  # conf, iou, multi_label


def depth(boxes: Any, scores: Any, conf: float, iou: float, multi_label: bool) -> tuple[int, int]:
    """Candidates, and the rounds until nothing changes."""
    rows, labels = np.nonzero((scores > conf) & (multi_label | (scores == scores.max(axis=1, keepdims=True))))
    most_rounds = 0
    for label in set(labels.tolist()):
        own = rows[labels == label]
        ranked = boxes[own[np.argsort(-scores[own, label])]]
        suppresses, rounds = np.tril(pairwise_iou(ranked, ranked) > iou, -1), 0
        keep: Any = np.ones(len(own), bool)
        while ((following := ~suppresses[:, keep].any(axis=1)) != keep).any():
            keep, rounds = following, rounds + 1
        most_rounds = max(most_rounds, rounds)
    return len(rows), most_rounds


def main() -> None:
    model = trtbuild.load(trtbuild.build(weights(), nms="none", verify=False, target="portable"), "cpu")
    assert model.manifest.letterbox is not None
    depths = []
    for photo in photos():
        outputs = model.infer({"images": preprocessed([read_image(photo)], model.manifest.letterbox)[0]})
        depths.append([depth(outputs["bboxes"][0], outputs["scores"][0], *setting) for setting in SETTINGS])
    for setting, (candidates, rounds) in zip(SETTINGS, np.max(depths, axis=0), strict=True):
        print(f"conf, iou, multi_label = {setting}: at most {candidates} candidates and {rounds} rounds")


if __name__ == "__main__":
    main()
