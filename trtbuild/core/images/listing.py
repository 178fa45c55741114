"""The files under a folder, through linked subfolders too."""

import os
from collections import deque
from pathlib import Path, PurePath

from trtbuild.core.images.decode import starts_like_image

_READABLE = ".jpg .jpeg .jpe .jfif .jif .pjpeg .mpo .png .apng .webp .avif .bmp .dib .gif .tif .tiff"
_OTHERS = (
    ".heic .heif .hif .jxl .jp2 .j2k .jpx .jpeg2000 .ppm .pgm .pbm .pnm .pfm .tga .exr .hdr .psd .dcm "
    ".dng .cr2 .cr3 .nef .arw .orf .raf .rw2"
)
_SUFFIXES = frozenset(f"{_READABLE} {_OTHERS}".split())


def image_files(folder: Path) -> list[Path]:
    """Everything that is meant as an image, and whatever could hide one, such as a broken link.

    What cannot be read is listed too, so that reading it reports the cause.
    """
    return [x for x in files_under(folder) if has_image_suffix(x) or not x.is_file() or _is_unnamed_image(x)]


def has_image_suffix(path: PurePath) -> bool:
    return path.suffix.lower() in _SUFFIXES


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def files_under(folder: Path) -> list[Path]:
    """Sorted, with broken links and closed folders. A folder counts once, and under its own name if it can."""
    root = folder.resolve()
    files: list[Path] = []
    seen, pending = set(root.parents), deque([folder])  # a link upwards is a loop
    while pending:
        current = pending.popleft()
        if (real := current.resolve()) in seen:
            continue
        seen.add(real)
        try:
            entries = sorted(os.scandir(current), key=lambda entry: entry.name)
        except OSError:
            files.append(current)
            continue
        for entry in entries:
            path = current / entry.name
            if is_hidden(entry.name):
                continue
            if os.path.isdir(entry):  # noqa: PTH112 (it never raises)
                (pending.append if entry.is_symlink() else pending.appendleft)(path)
            elif os.path.isfile(entry) or not os.path.exists(entry):  # noqa: PTH110, PTH113 (not a pipe)
                files.append(path)
    return sorted(files)


def _is_unnamed_image(path: Path) -> bool:
    if path.suffix:
        return False
    try:
        with path.open("rb") as file:
            return starts_like_image(file.read(64))
    except OSError:
        return True
