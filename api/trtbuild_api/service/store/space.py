"""Report a full disk by its folder, and keep enough space in reserve to delete something."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from trtbuild_api.service.problems import DiskFullError

Answer = TypeVar("Answer")
_RESERVE_BYTES, _STEP_BYTES = 4 << 20, 256 << 10


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_full(error):
            raise full_disk(folder) from error
        raise


def is_full(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    code = getattr(getattr(error, "orig", None), "sqlite_errorname", None)
    return code in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")


def full_disk(folder: Path) -> DiskFullError:
    return DiskFullError(
        f"The disk that holds {folder} is full. Delete or prune engines, or free other space on it."
    )


def has_room(folder: Path) -> bool:
    """By writing, since the count of free bytes knows of neither quotas nor inodes."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(os.urandom(_STEP_BYTES))
    except OSError as error:
        return not is_full(error)
    return True


class Reserve:
    """SQLite must write to open a database or to delete a row. This file gives up the room for that."""

    def __init__(self, folder: Path, *, is_needed: bool) -> None:
        self._file, self._bytes = folder / "reserve", _RESERVE_BYTES if is_needed else 0

    def draw_on(self, action: Callable[..., Answer], *arguments: Any) -> Answer:
        """Repeat `action` with more room, until it fits or the reserve is spent. Then take back what room there is."""
        while True:
            try:
                with writing_to(self._file.parent):
                    answer = action(*arguments)
                self.refill()
                return answer
            except DiskFullError:
                if not (size := self._size()):
                    raise
                os.truncate(self._file, max(size - _STEP_BYTES, 0))

    def refill(self) -> None:
        with suppress(OSError):
            spare = shutil.disk_usage(self._file.parent).free - _STEP_BYTES
            if (count := min(self._bytes - self._size(), spare)) > 0:
                with self._file.open("ab") as file:
                    file.write(os.urandom(count))  # zeros would take no room on a compressed disk

    def _size(self) -> int:
        return self._file.stat().st_size if self._file.exists() else 0
