"""Ultralytics' answers for any task, and how close ours must be."""

import numpy as np

from tests.support.detections import rows
from trtbuild.core.images.boxes import pairwise_iou


def oracle_results(path, pictures, **settings):
    """`images` are paths or RGB arrays. Its masks are at the image's size, as ours are."""
    from ultralytics import YOLO

    model = YOLO(path)
    sources = (np.ascontiguousarray(p[..., ::-1]) if isinstance(p, np.ndarray) else p for p in pictures)
    return [
        model.predict(source, retina_masks=True, verbose=False, device="cpu", **settings)[0].numpy()
        for source in sources
    ]


def _rows(theirs):
    if theirs.obb is None:
        return theirs.boxes.data
    centres, sides = theirs.obb.xywhr[:, :2], theirs.obb.xywhr[:, 2:4]
    return np.column_stack([centres - sides / 2, centres + sides / 2, theirs.obb.conf, theirs.obb.cls])


def assert_results_match(found, expected, conf=0.25):
    """Returns the worst figure of each kind. Only a detection within 0.002 of `conf` may lack a partner."""
    errors = {}
    for ours, theirs in zip(found, expected, strict=True):
        for name, error in _errors(ours, theirs, conf):
            errors.setdefault(name, []).append(float(error))
    assert errors, "two empty lists prove nothing"
    worst = {name: max(values) for name, values in errors.items()}
    limits = {"probability": 0.002, "1 - box IoU": 0.01, "1 - mask IoU": 0.02, "pixels": 0.5, "radians": 0.01}
    assert all(worst[name] <= limits[name] for name in worst), worst
    return worst | {"compared": len(errors["probability"])}


def _errors(ours, theirs, conf):
    if theirs.probs is not None:
        yield "probability", np.abs(ours.probabilities - theirs.probs.data).max()
        return
    own, other = rows(ours), _rows(theirs)
    # Ultralytics drops a detection whose mask is empty, and with `retina_masks` that is at the image's size.
    needed = (own[:, 4] > conf + 0.002) & (own[:, 2:4] > own[:, :2]).all(axis=1)
    if ours.masks is not None:
        needed &= ours.masks.any(axis=(1, 2))
    for index, row in enumerate(other):
        distances = np.abs(own - row) @ [1, 1, 1, 1, 100, 1e4]
        if row[4] <= conf + 0.002 and distances.min(initial=9) > 2:
            continue
        partner = distances.argmin()
        needed[partner] = False
        assert own[partner, 5] == row[5]
        yield "probability", abs(own[partner, 4] - row[4])
        if (row[2:4] > row[:2]).all():
            yield "1 - box IoU", 1 - pairwise_iou(own[None, partner, :4], row[None, :4])[0, 0]
        if theirs.masks is not None:
            a, b = ours.masks[partner], theirs.masks.data[index] > 0
            yield "1 - mask IoU", (a ^ b).sum() / (a | b).sum()
        if theirs.keypoints is not None:
            difference = np.abs(ours.keypoints[partner] - theirs.keypoints.data[index])
            yield from (
                ("pixels", difference[:, :2].max()),
                ("probability", difference[:, 2:].max(initial=0)),
            )
        if theirs.obb is not None:
            yield "radians", abs(ours.angles[partner] - theirs.obb.xywhr[index, 4])
    assert not needed.any(), f"Ultralytics lacks {own[needed]}"
