"""How many tiles one request may run."""

from trtbuild.facade import LimitError, Tiling
from trtbuild_api.service.settings import Limits

_TILES_FOR_EACH_IMAGE = 8


class TileAllowance:
    """Shared by a request's images. Use it from the event loop only."""

    def __init__(self, tiling: Tiling, limits: Limits) -> None:
        self.tiling, self._most, self._used = tiling, _TILES_FOR_EACH_IMAGE * limits.max_images, 0

    def take(self, height: int, width: int) -> None:
        self._used += self.tiling.count(height, width)
        if self._used > self._most:
            raise LimitError(
                f"The request needs at least {self._used:,} tiles, over the limit of {self._most:,}, which is "
                f"{_TILES_FOR_EACH_IMAGE} times TRTBUILD_MAX_IMAGES. Raise tile, lower overlap, or send fewer images."
            )
