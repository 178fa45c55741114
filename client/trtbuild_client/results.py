"""What an engine found in one image or frame."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trtbuild_client.errors import ClientError


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """The fields of `trtbuild.Result`, best first. One that no row has is `None`."""

    boxes: NDArray[np.float32]
    """[n, 4]: x1, y1, x2, y2 in the upright image's pixels, before any rotation. A classifier has no rows."""
    scores: NDArray[np.float32]
    labels: NDArray[np.int32]
    names: list[str]
    width: int
    height: int
    engine_id: str
    device: str
    """`cuda:N` is the TensorRT engine, and `cpu` the reference executor."""
    keypoints: NDArray[np.float32] | None
    angles: NDArray[np.float32] | None
    corners: NDArray[np.float32] | None
    probabilities: NDArray[np.float32] | None
    notes: tuple[str, ...]
    frame: int | None
    time: float | None
    dropped: int | None
    track_ids: NDArray[np.int64] | None
    _record: Mapping[str, Any] = field(repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    @functools.cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """[n, height, width], decoded on first use. It needs the extra `masks`."""
        if not (encoded := [row["mask"] for row in self._record["detections"] if row.get("mask")]):
            return None
        try:
            from faster_coco_eval.core.mask import decode
        except ImportError as error:
            raise ClientError(
                "Decoding masks needs the extra: pip install './client[masks]'. to_dict() has them as COCO's RLE."
            ) from error
        return np.stack([decode(dict(mask)) for mask in encoded]).astype(bool)

    def to_dict(self) -> dict[str, Any]:
        """As the server sent it, with any fields that this client does not know."""
        return dict(self._record)

    @classmethod
    def from_dict(
        cls, record: Mapping[str, Any], engine_id: str = "", device: str = "unknown", *, tracked: bool = False
    ) -> Self:
        found = record["detections"]
        rows = record.get("classes") or found

        def column(key: str, dtype: type, *, always: bool = False) -> Any:
            is_there = always or (found and found[0].get(key) is not None)
            return np.array([row[key] for row in found], dtype) if is_there else None

        probabilities = record.get("probabilities")
        return cls(
            boxes=column("box", np.float32, always=True).reshape(-1, 4),
            scores=np.array([row["score"] for row in rows], np.float32),
            labels=np.array([row["label"] for row in rows], np.int32),
            names=[row["name"] for row in rows],
            width=record["width"],
            height=record["height"],
            engine_id=engine_id,
            device=device,
            keypoints=column("keypoints", np.float32),
            angles=column("angle", np.float32),
            corners=column("corners", np.float32),
            probabilities=None if probabilities is None else np.array(probabilities, np.float32),
            notes=tuple(record.get("notes") or ()),
            frame=record.get("frame"),
            time=record.get("time"),
            dropped=record.get("dropped"),
            track_ids=column("track_id", np.int64, always=tracked and not found),
            _record=record,
        )
