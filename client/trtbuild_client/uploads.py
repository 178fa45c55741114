"""Files, folders and images as the parts of a multipart request."""

import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from trtbuild_client.progress import Progress, Report

File = str | os.PathLike[str] | bytes
Image = File | NDArray[np.uint8] | PIL.Image.Image
Part = tuple[str, tuple[str, Any]]


def one_or_many(given: Any) -> list[Any]:
    is_one = isinstance(given, str | os.PathLike | bytes | np.ndarray | PIL.Image.Image | io.IOBase)
    return [given] if is_one else list(given)


def checked_channels(channels: str) -> str:
    if channels not in ("rgb", "bgr"):
        raise ValueError(f"channels must be 'rgb' or 'bgr', not {channels!r:.40}.")
    return channels


def image_file(image: Image, channels: str = "rgb") -> tuple[str, bytes]:
    """A name for the server's messages, and the content. Pixels go as PNG, which loses nothing."""
    if isinstance(image, bytes):
        return "image", image
    if isinstance(image, str | os.PathLike):
        return _name(Path(image)), Path(image).expanduser().read_bytes()
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or not (image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (3, 4))):
            raise ValueError(
                f"An image array is uint8, as [height, width, 3], not {image.dtype} {image.shape}."
            )
        if channels == "bgr" and image.ndim == 3:
            image = image[..., [2, 1, 0, 3][: image.shape[2]]]
        image = PIL.Image.fromarray(image)
    if not isinstance(image, PIL.Image.Image):
        raise TypeError(f"An image is a path, bytes, an array or a Pillow image, not {type(image).__name__}.")
    if image.mode in ("CMYK", "YCbCr"):  # PNG has neither
        image = image.convert("RGB")
    image.save(content := io.BytesIO(), "PNG", compress_level=1, exif=image.getexif())
    return "image.png", content.getvalue()


def file_part(field: str, file: File, stack: ExitStack, report: Report | None = None) -> Part:
    """A file is read as it is sent, and a folder is zipped on disk first. `stack` closes them."""
    if isinstance(file, bytes):
        return field, (field, file)
    path = Path(file).expanduser()
    name, content = _name(path.absolute()), None
    if path.is_dir():
        name, content = f"{name}.zip", stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        _zip(path, content)
    opened = content or stack.enter_context(path.open("rb"))
    if not opened.seekable():
        raise ValueError(f"{path} is a pipe, which cannot be sent twice. Save it to a file first.")
    return field, (name, _Watched(opened, name, report) if report else opened)


def _name(path: Path) -> str:
    return os.fsencode(path.name).decode(errors="replace")


def _zip(folder: Path, target: BinaryIO) -> None:
    """The same files give the same bytes, so the server's hashes and its cache see them as the same."""
    with zipfile.ZipFile(target, "w") as archive:
        for path in _files(folder, ()):
            entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())
            entry.file_size = path.stat().st_size
            with path.open("rb") as source, archive.open(entry, "w") as copy:
                shutil.copyfileobj(source, copy)
    target.flush()


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        raise ValueError(f"{folder} is a link to a folder that holds it. Remove the link.")
    for path in sorted(folder.iterdir()):
        if path.name != ".git":
            yield from _files(path, (*above, real)) if path.is_dir() else [path]


class _Watched:
    """Reports each hundredth of a file that httpx reads."""

    def __init__(self, file: BinaryIO, name: str, report: Report) -> None:
        self.fileno, self.seek, self._file, self._report = file.fileno, file.seek, file, report
        self._message, self._size, self._percent = f"Uploading {name}", os.fstat(file.fileno()).st_size, -1

    def read(self, size: int) -> bytes:
        chunk = self._file.read(size)
        if chunk and (percent := 100 * self._file.tell() // max(self._size, 1)) != self._percent:
            self._percent = percent
            self._report(Progress(message=self._message, fraction=percent / 100))
        return chunk
