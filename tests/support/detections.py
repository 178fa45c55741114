import numpy as np

from trtbuild.core.images.boxes import pairwise_iou


def rows(result):
    """x1, y1, x2, y2, score, label for each detection."""
    return np.column_stack([result.boxes, result.scores, result.labels])


def json_rows(result):
    return np.array([[*d["box"], d["score"], d["label"]] for d in result["detections"]]).reshape(-1, 6)


def count_unmatched(found, expected, *, iou=0.99, score=0.002, conf=0.25):
    """Detections on either side with no partner of their own, leaving out those within `score` of `conf`."""
    close = (
        (pairwise_iou(found[:, :4], expected[:, :4]) >= iou)
        & (np.abs(found[:, None, 4] - expected[:, 4]) <= score)
        & (found[:, None, 5] == expected[:, 5])
    )
    free, lonely = np.ones(len(expected), bool), 0
    for row, partners in zip(found, close, strict=True):
        if (partners & free).any():
            free[np.argmax(partners & free)] = False
        else:
            lonely += row[4] > conf + score
    return int(lonely + (free & (expected[:, 4] > conf + score)).sum())


def assert_same(found, expected, **tolerance):
    assert len(expected), "two empty lists prove nothing"
    assert count_unmatched(found, expected, **tolerance) == 0, f"\n{found.round(3)}\n{expected.round(3)}"


def assert_finds(found, boxes, labels, iou=0.75):
    """`found` is exactly the drawn shapes."""
    assert_same(found, np.column_stack([boxes, np.ones(len(boxes)), labels]), iou=iou, score=0.75, conf=-1)
