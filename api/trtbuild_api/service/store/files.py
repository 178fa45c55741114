"""Uploads and bundles: folders under keys, which here are paths in the data folder."""

import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout


def engine_key(engine_id: str) -> str:
    return f"engines/{engine_id}"


def uploads_key(build_id: str) -> str:
    return f"builds/{build_id}"


class Files:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._scratch = folder / "scratch" / secrets.token_hex(8)
        self._in_use = FileLock(f"{self._scratch}.lock", thread_local=False)
        self._in_use.acquire()
        for lock in self._scratch.parent.glob("*.lock"):
            with suppress(Timeout, OSError), FileLock(lock, timeout=0):  # its process has died
                shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
                lock.unlink()
        self._scratch.mkdir(parents=True)

    def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        Path(self._in_use.lock_file).unlink(missing_ok=True)
        self._in_use.release()

    def scratch(self) -> Path:
        """A new local folder, which the caller removes."""
        (folder := self._scratch / secrets.token_hex(8)).mkdir()
        return folder

    def put(self, key: str, source: Path) -> None:
        """Store a scratch folder, which may be gone afterwards."""
        (self.folder / key).parent.mkdir(exist_ok=True)
        source.rename(self.folder / key)

    def get(self, key: str, scratch: Path) -> Path:
        """The stored folder, to read. It is copied to `scratch` if it is not on this machine."""
        return self.folder / key

    def cached(self, key: str) -> Path:
        """As `get`, for a folder that never changes and will be wanted again."""
        return self.folder / key

    def forget(self, key: str) -> bool:
        """Drop this machine's copy of a folder. False if that is no copy, but the folder itself."""
        return False

    def ids(self, parent: str) -> list[str]:
        """The names of the folders under a key that ends with a slash."""
        return [path.name for path in self.folder.glob(f"{parent}*")]

    def delete(self, key: str) -> bool:
        """Whether it is gone. Never raises: its record is gone already, and a leftover costs only space."""
        shutil.rmtree(self.folder / key, ignore_errors=True)
        return not (self.folder / key).exists()
