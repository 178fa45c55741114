"""An uploaded dataset: its zip is checked and unpacked, and nothing outside it is read."""

import math
import os
import shutil
import stat
import sys
import traceback
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from trtbuild import InputError
from trtbuild.core.files import MIB, open_archive
from trtbuild_api.service.settings import Limits

_BLOCK_BYTES = 4096
_READS = ("open", "os.listdir", "os.scandir")


def check_archive(upload: Path, limits: Limits) -> None:
    if not zipfile.is_zipfile(upload):
        raise InputError(f"{upload.name} is not a whole zip. Zip the dataset's folder, with its labels.")
    with open_archive(upload, to_unpack=True) as archive:
        entries = archive.infolist()
    # Even an empty file or folder takes space.
    folders = {folder for entry in entries for folder in _path_of(entry).parents}
    expanded = sum(max(entry.file_size, _BLOCK_BYTES) for entry in entries) + len(folders) * _BLOCK_BYTES
    limits.check("max_expanded_mb", math.ceil(expanded / MIB), f"{upload.name} expands to {{}} MiB")
    for entry in entries:
        path, shown = _path_of(entry), f"{upload.name} holds {entry.filename[:200]!r}"
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"{shown}, which leads out of it. Zip the dataset from its own folder.")
        if stat.S_ISLNK(entry.external_attr >> 16):
            raise InputError(f"{shown}, which is a link. Zip the files themselves.")
        if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"{shown}, which is encrypted, or compressed with something other than deflate.")


def unpack(upload: Path, folder: Path) -> None:
    """Only for a zip that has passed `check_archive`."""
    folder.mkdir(parents=True)
    with open_archive(upload, to_unpack=True) as archive:
        for entry in archive.infolist():
            if entry.filename.endswith(("/", "\\")):
                continue
            try:
                (path := folder / _path_of(entry)).parent.mkdir(parents=True, exist_ok=True)
                with archive.open(entry) as content, path.open("xb") as file:
                    shutil.copyfileobj(content, file, MIB)
            except OSError as error:
                raise InputError(f"Cannot unpack {entry.filename[:200]!r}: {error.strerror}.") from error


def _path_of(entry: zipfile.ZipInfo) -> PurePosixPath:
    """Windows' tools write backslashes."""
    return PurePosixPath(entry.filename.replace("\\", "/"))


def find_data(folder: Path, split: str | None, has_boxes: bool) -> Path:
    """The dataset at the zip's top or in the one folder there; for COCO, its only JSON file."""
    inside = _visible(folder)
    if len(inside) == 1 and inside[0].is_dir() and inside[0].name != split:
        below = _visible(inside[0])
        if any(x.is_dir() or x.suffix.lower() in (".json", ".txt", ".yaml", ".yml") for x in below):
            return find_data(inside[0], split, has_boxes)
    documents = [x for x in (*inside, *_visible(folder / "annotations")) if x.suffix.lower() == ".json"]
    is_yolo = any(x.name.lower() == "labels" or x.suffix.lower() in (".yaml", ".yml") for x in inside)
    return documents[0] if len(documents) == 1 and has_boxes and not is_yolo else folder


def _visible(folder: Path) -> list[Path]:
    return [x for x in folder.glob("*") if not x.name.startswith((".", "__MACOSX"))]


def within(folder: Path, path: str | Path) -> Path:
    if not (found := Path(os.path.normpath(folder / path))).is_relative_to(folder):
        raise _outside(path)
    return found


def _outside(path: object) -> InputError:
    return InputError(f"The dataset names {path}, which is outside its zip. Use paths within the zip.")


@contextmanager
def reading_only(*folders: Path) -> Iterator[None]:
    """Refuse to open or list anything else, except to import a module.

    A dataset's YAML, lists and JSON may name any path. The hook cannot be removed, so this is for a child process.
    """
    allowed = [folder.resolve() for folder in folders]

    def refuse_others(event: str, arguments: tuple[Any, ...]) -> None:
        if not allowed or event not in _READS or isinstance(arguments[0], int):
            return
        path = Path(os.fsdecode(arguments[0] or "."))
        if not any(map(path.resolve().is_relative_to, allowed)) and not _is_importing():
            raise _outside(path)

    sys.addaudithook(refuse_others)
    try:
        yield
    finally:
        allowed.clear()


def _is_importing() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame, _ in frames)
