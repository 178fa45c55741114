"""A job's folder: the files through which a child process and its parent talk."""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal

Kind = Literal["log", "events"]
UNCHECKED, AS_UPLOADED = "unchecked", "as_uploaded"
"""Among a part's options. The first says that nothing has checked the uploads yet. The second lets an uploaded
bundle be stored as it is, and lists the options that the request gave, which the bundle must have."""
EXPORT = "export"
"""Also among them: the runtime for which a rebuild adds a plan."""


def safe_filename(filename: str | None) -> str:
    """Keep enough of an upload's name for error messages, and nothing that a path could trip on."""
    last = re.split(r"[/\\]", filename or "")[-1]
    return re.sub(r"[^A-Za-z0-9._-]", "_", last)[-100:].lstrip(".") or "upload"


class JobFolder:
    def __init__(self, path: Path, inputs: Path | None = None) -> None:
        self.path, self.inputs = path, inputs or path / "uploads"
        self.order = path / "order.json"
        # The child writes the rest. The first two are empty, and say something by being there.
        self.checked, self.as_uploaded = path / "checked", path / "as-uploaded"
        self.log, self.events = path / "log.txt", path / "events.jsonl"
        self.bundle, self.dataset = path / "bundle", path / "dataset"
        self.score, self.failure = path / "score.json", path / "failure.json"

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
        with suppress(FileNotFoundError), (self.log if kind == "log" else self.events).open("rb") as file:
            file.seek(start)
            return b"".join(file.read().rpartition(b"\n")[:2])
        return b""

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
