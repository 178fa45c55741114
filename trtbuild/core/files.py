"""Writes that either finish or leave nothing behind, and archives that cannot exhaust memory."""

import codecs
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trtbuild.core.errors import InputError, LimitError

MIB = 1 << 20
MARK = "Made by trtbuild"
"""In the metadata of a drawing or a plot, which a later run may then replace."""
# Trained weights shrink by about a tenth, so a high ratio on a large archive marks a bomb.
_ALWAYS_ALLOWED_BYTES = 256 * MIB
_MAX_EXPANSION_RATIO = 20
_AS_ON_DISK = "trtbuild_file_names"
"""A codec that keeps a name's bytes, as the file system does. A zip need not say how its names are encoded."""
_FILE_NAMES = codecs.CodecInfo(
    lambda text, _="": (os.fsencode(text), len(text)),
    lambda data, _="": (os.fsdecode(bytes(data)), len(data)),
)
codecs.register({_AS_ON_DISK: _FILE_NAMES}.get)


def in_units(count: int) -> str:
    return f"{count / 1e6:,.2f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


def cache_dir() -> Path:
    if chosen := os.environ.get("TRTBUILD_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trtbuild"


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def is_marked(path: Path, mark: str) -> bool:
    """Metadata is at a file's start or, in an MP4 or a PDF, near its end."""
    with suppress(OSError):
        if path.is_file():  # a pipe would block
            with path.open("rb") as file:
                start = file.read(2048)
                if path.suffix.lower() in (".mp4", ".pdf"):
                    file.seek(max(path.stat().st_size - 65536, 0))
                    start += file.read()
                return mark.encode() in start
    return False


def _scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{uuid.uuid4().hex}.partial")


def _write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_file(path: Path, content: bytes) -> None:
    scratch = _scratch_beside(path)
    try:
        _write_durably(scratch, content)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def check_new(paths: Iterable[Path]) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise InputError(f"{path} exists. Remove it, or choose another path.")
        folder = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
        if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
            raise InputError(f"Cannot write {path}: {folder} is not a folder that you may write to.")


def write_new(files: Mapping[Path, bytes]) -> None:
    """All of them or none, and over nothing. Each is on the disk before the first appears."""
    with ExitStack() as undo:
        try:
            staged = {}
            for path, content in files.items():
                staged[path] = _scratch_beside(path)
                undo.callback(staged[path].unlink, missing_ok=True)
                _write_durably(staged[path], content)
            for path, scratch in staged.items():
                path.touch(exist_ok=False)  # a rename alone would replace a file that came meanwhile
                undo.callback(path.unlink)
                scratch.replace(path)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error
        undo.pop_all()


def write_folder(path: Path, files: Mapping[str, bytes]) -> None:
    """Create or replace the folder `path`, so that readers never see part of it."""
    fresh, previous = _scratch_beside(path), _scratch_beside(path)
    try:
        fresh.mkdir()
        for name, content in files.items():
            _write_durably(fresh / name, content)
        if path.exists():
            path.rename(previous)
        fresh.rename(path)
    finally:
        if previous.exists() and not path.exists():
            previous.rename(path)
        shutil.rmtree(fresh, ignore_errors=True)
        shutil.rmtree(previous, ignore_errors=True)


def expansion_limit(file_bytes: int) -> int:
    """How many bytes a file of this size may become in memory."""
    return max(_ALWAYS_ALLOWED_BYTES, _MAX_EXPANSION_RATIO * file_bytes)


@contextmanager
def open_archive(path: Path, *, to_unpack: bool = False) -> Iterator[zipfile.ZipFile]:
    """Open an untrusted zip. Damage found while reading it becomes an `InputError`."""
    try:
        with zipfile.ZipFile(path, metadata_encoding=_AS_ON_DISK if to_unpack else None) as archive:
            expanded = sum(entry.file_size for entry in archive.infolist())
            if expanded > (limit := expansion_limit(path.stat().st_size)):
                raise LimitError(
                    f"{path.name} would expand to {expanded // MIB} MiB, over the limit of "
                    f"{limit // MIB} MiB for an archive of its size. Save it without compression."
                )
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError, OSError) as error:
        raise InputError(
            f"{path.name} is a truncated or damaged zip archive ({error}). Copy or download it again."
        ) from error


def read_entry(archive: zipfile.ZipFile, name: str) -> bytes:
    """Read one entry, never inflating more than the size it declared."""
    try:
        entry = archive.getinfo(name)
    except KeyError:
        raise zipfile.BadZipFile(f"the entry {name} is missing") from None
    if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(
            f"The zip entry {name} is encrypted, or compressed with something other than deflate."
        )
    with archive.open(entry) as file:
        return file.read(entry.file_size)


def read_cached(path: Path) -> bytes:
    """Empty if it is not there. Losing a cache costs only time, so no fault is an error."""
    with suppress(OSError):
        return path.read_bytes()
    return b""


def write_cached(path: Path, content: bytes) -> None:
    with suppress(OSError):
        write_file(path, content)
