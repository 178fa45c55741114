"""The files that `trtbuild predict` writes: drawings, crops, YOLO labels and COCO JSON."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import trtbuild
from trtbuild.core.files import MARK, is_marked, write_file
from trtbuild.core.images.draw import encode_jpeg
from trtbuild_api.output import one_line

DRAWING, CROP = f"{MARK}: a drawing", f"{MARK}: a crop"
_NAMES_FILE = "classes.txt"


def without_outputs(files: list[Path], crops: Path | None) -> list[Path]:
    """A folder's images, less earlier drawings and the crops that this run saves again, unless that is all."""

    def is_output(file: Path) -> bool:
        is_among_crops = crops and os.path.realpath(file.parent.parent) == os.path.realpath(crops)
        return is_marked(file, DRAWING) or bool(is_among_crops and is_marked(file, CROP))

    return [file for file in files if not is_output(file)] or files


class FreePaths:
    """A saved file replaces only one of its kind from an earlier run, and never an input."""

    def __init__(self, inputs: Sequence[Path]) -> None:
        self._taken = {os.path.realpath(path) for path in inputs}  # `resolve` raises on a loop of links

    def claim(self, folder: Path, stem: str, suffix: str, mark: str = DRAWING) -> Path:
        path, count = folder / f"{stem}{suffix}", 1
        while os.path.realpath(path) in self._taken or (os.path.lexists(path) and not is_marked(path, mark)):
            count += 1
            path = folder / f"{stem}-{count}{suffix}"
        self._taken.add(os.path.realpath(path))
        return path


class Jpegs(FreePaths):
    def save(self, folder: Path, stem: str, image: Any, mark: str = DRAWING) -> None:
        write_file(self.claim(folder, stem, ".jpg", mark), encode_jpeg(image, mark))

    def save_crops(self, folder: Path, stem: str, result: "trtbuild.Result", image: Any) -> None:
        for row, (name, crop) in enumerate(zip(result.names, result.crops(image), strict=True)):
            plain = re.sub(r"[^\w -]", "_", name).strip()[:60] or "_"  # a class name may hold / or ..
            self.save(folder / plain, f"{stem}-{row}", crop, CROP)


class YoloLabels:
    """A label file for each image, and the class names. What is there may be made by hand, so is never replaced."""

    def __init__(self, folder: Path, images: Mapping[Path, Path], names: Sequence[str]) -> None:
        """`images` has each one's path below the folder that was given."""
        self._files = {image: folder / below.with_suffix(".txt") for image, below in images.items()}
        owners: dict[Path, Path | str] = {folder / _NAMES_FILE: "the class names"}
        for image, file in self._files.items():
            if owners.setdefault(file, image) != image:
                raise trtbuild.InputError(f"{owners[file]} and {image} would share {file}. Rename one image.")
        self._names_file = folder / _NAMES_FILE
        self._names = "".join(f"{one_line(name)}\n" for name in names).encode()
        if self._names_file.is_file() and self._names_file.read_bytes() == self._names:
            del owners[self._names_file]
        if there := next(filter(os.path.lexists, owners), None):
            raise trtbuild.InputError(
                f"{there} exists, and labels are never replaced. Give --save-yolo another folder."
            )

    def save(self, image: Path, result: "trtbuild.Result") -> None:
        if not self._names_file.exists():
            write_file(self._names_file, self._names)
        write_file(self._files[image], result.to_yolo().encode())


class CocoFile:
    """A whole dataset, whose annotations also have scores. A category's id is its label."""

    def __init__(self, file: Path, images: Mapping[Path, Path], names: Sequence[str]) -> None:
        if os.path.lexists(file):
            raise trtbuild.InputError(
                f"{file} exists, and labels are never replaced. Give --save-coco a new name, such as found.json."
            )
        self._file, self._names = file, names
        is_distinct = len(set(images.values())) == len(images)
        self._file_names = {x: (below if is_distinct else x).as_posix() for x, below in images.items()}
        self._images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []

    def add(self, image: Path, result: "trtbuild.Result") -> None:
        number, size = len(self._images) + 1, {"width": result.width, "height": result.height}
        self._images.append({"id": number, "file_name": self._file_names[image], **size})
        self._annotations += result.to_coco(number)

    def save(self) -> None:
        document = {
            "images": self._images,
            "categories": [{"id": label, "name": name} for label, name in enumerate(self._names)],
            "annotations": [{"id": number, **x} for number, x in enumerate(self._annotations, 1)],
        }
        write_file(self._file, json.dumps(document).encode())
