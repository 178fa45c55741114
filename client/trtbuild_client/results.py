"""What an engine found in one image or frame."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trtbuild_client._core.tasks.records import fields_of
from trtbuild_client._core.tasks.results import BaseResult


@dataclass(frozen=True, eq=False, kw_only=True)
class Result(BaseResult):
    """The fields of `trtbuild.Result`, best first, read by the same code. One that no row has is `None`."""

    engine_id: str
    _record: Mapping[str, Any] = field(repr=False)

    @property
    def corners(self) -> NDArray[np.float32] | None:
        """[n, 4, 2]. They are the server's, which it worked out before it rounded the angles."""
        rows = self._record["detections"]
        return None if self.angles is None else np.array([row["corners"] for row in rows], np.float32)

    def to_dict(self) -> dict[str, Any]:
        """As the server sent it, with any fields that this client does not know."""
        return dict(self._record)

    @classmethod
    def from_dict(
        cls,
        record: Mapping[str, Any],
        engine_id: str = "",
        device: str = "unknown",
        *,
        tracked: bool = False,
        secondary_id: str = "",
    ) -> Self:
        fields = fields_of(record, lambda x: cls.from_dict(x, secondary_id, device))
        if tracked:  # JSON with no rows cannot say so
            fields.setdefault("track_ids", np.empty(0, np.int64))
        return cls(engine_id=engine_id, device=device, _record=record, **fields)
