"""Between a manifest and the selection kernel: what it is compiled for, and the result that its rows are."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.bundle.head import HEAD_TENSORS
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.images.placement import Placement
from trtbuild.core.tasks import result_of
from trtbuild.core.tasks.results import Result
from trtbuild.core.tasks.task import Array, Outputs
from trtbuild.core.tasks.thresholds import Thresholds
from trtbuild_plugins.selection import MOST_CANDIDATES, Head


class Selected(NamedTuple):
    """Of one image."""

    rows: NDArray[np.float32]
    """[n, 6 + extras], best first: corners in the input's pixels, score, label and extras."""
    candidates: int
    others: dict[str, Any]
    """The head plan's outputs that the kernel does not read, without their batch axis, or the masks' `CUTS`."""


def kernel_head(manifest: Manifest) -> Head:
    head = manifest.head
    assert head is not None
    is_raw = manifest.head_outputs is not None  # otherwise nms=none, whose plan decodes every anchor
    scores = next(
        y for y in manifest.head_outputs or manifest.outputs if y.name in (HEAD_TENSORS[1], "scores")
    )
    encoded = is_raw and head.boxes == "distances"
    return Head(
        scores.dtype,
        classes=scores.shape[-1],
        bins=head.bins if encoded else 0,
        logits=is_raw and head.logits,
        extras=math.prod(head.extra_shape) if head.extra else 0,
        point=head.extra_shape[-1] if encoded and head.extra == "keypoints" else 0,
        rotated=head.extra == "angles",
        direct=head.direct or not encoded,
    )


def kernel_thresholds(head: Head, wanted: Thresholds) -> Array:
    return head.thresholds(**vars(wanted))


def columns_of(rows: Array, manifest: Manifest) -> dict[str, Array]:
    """By the names of the self-contained plan's outputs. They are copies, since `rows` may be a reused buffer."""
    columns = {
        "bboxes": rows[..., :4].copy(),
        "scores": rows[..., 4].copy(),
        "labels": rows[..., 5].astype(np.int32),
    }
    if (head := manifest.head) and head.extra:
        columns[head.extra] = rows[..., 6:].reshape(*rows.shape[:-1], *head.extra_shape).copy()
    return columns


def as_outputs(images: Sequence[Array], manifest: Manifest) -> dict[str, Array]:
    """Each image's kept rows, padded with zeros as a self-contained plan pads them."""
    padded = np.zeros((len(images), manifest.options.max_det, images[0].shape[1]), np.float32)
    for own, rows in zip(padded, images, strict=True):
        own[: len(rows)] = rows
    return {"num_dets": np.array([[len(rows)] for rows in images], np.int32), **columns_of(padded, manifest)}


def result_of_rows(
    rows: Array,
    candidates: int,
    others: Outputs,
    at: Placement,
    manifest: Manifest,
    device: str = "cpu",
    image_notes: Sequence[str] = (),
) -> Result:
    """The result keeps `others`, which have no batch axis, so they must not be a reused buffer."""
    outputs: dict[str, Any] = {name: y[None] for name, y in columns_of(rows, manifest).items()}
    outputs |= {name: [y] for name, y in others.items()}
    outputs["num_dets"] = np.array([[len(rows)]])
    notes = []
    if candidates > MOST_CANDIDATES and not (manifest.head and manifest.head.end_to_end):
        notes.append(
            f"Over {MOST_CANDIDATES:,} candidates scored above conf, and NMS saw only that many of the best. "
            "Raise conf, or choose classes."
        )
    return result_of(outputs, 0, at, manifest, device, notes, image_notes)
