"""All that a child process shares with its parent."""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

Kind = Literal["log", "events"]
FILE_NAMES: dict[Kind, str] = {"log": "log.txt", "events": "events.jsonl"}


def safe_filename(filename: str | None) -> str:
    """Keep enough of an upload's name for error messages, and nothing that a path could trip on."""
    last = re.split(r"[/\\]", filename or "")[-1]
    return re.sub(r"[^A-Za-z0-9._-]", "_", last)[-100:].lstrip(".") or "upload"


@dataclass(frozen=True)
class JobFolder:
    path: Path
    """Scratch space for one run of the child."""
    inputs: Path
    """The uploads."""

    @property
    def bundle(self) -> Path:
        return self.path / "bundle"

    @property
    def dataset(self) -> Path:
        return self.path / "dataset"

    @property
    def score(self) -> Path:
        return self.path / "score.json"

    @property
    def options(self) -> Path:
        return self.path / "options.json"

    @property
    def failure(self) -> Path:
        return self.path / "failure.json"

    @property
    def log(self) -> Path:
        return self.path / FILE_NAMES["log"]

    @property
    def events(self) -> Path:
        return self.path / FILE_NAMES["events"]

    def add_upload(self, field: str, filename: str | None, content: IO[bytes]) -> str:
        """Store an upload, and return its hash."""
        (parent := self.inputs / "work" / field).mkdir(parents=True, exist_ok=True)
        (folder := parent / f"{len(os.listdir(parent)):05}").mkdir()  # noqa: PTH208 - a Path for each is slow
        digest = hashlib.sha256()
        with (folder / safe_filename(filename)).open("wb") as file:
            while chunk := content.read(1 << 20):
                digest.update(chunk)
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
        return digest.hexdigest()

    def uploads(self, field: str) -> list[Path]:
        return sorted(self.inputs.glob(f"work/{field}/*/*"))

    def whole_lines(self, kind: Kind, start: int) -> bytes:
        """From the byte `start` on. The child may be in the middle of a last one."""
        with suppress(FileNotFoundError), (self.path / FILE_NAMES[kind]).open("rb") as file:
            file.seek(start)
            return b"".join(file.read().rpartition(b"\n")[:2])
        return b""

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
