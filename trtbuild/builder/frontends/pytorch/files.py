"""Hugging Face and timm folders, zipped or not. Only files with known names are read, and only as data."""

import re
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from numpy.typing import NDArray

from trtbuild.core.bundle.text import read_json
from trtbuild.core.errors import InputError
from trtbuild.core.files import open_archive, read_entry

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
Tensors = dict[str, NDArray[Any]]
# In order of preference. Shards are found by their names, because an index could point anywhere.
_WEIGHTS = (r"model(-\d+-of-\d+)?\.safetensors", r"pytorch_model(-\d+-of-\d+)?\.(bin|pth)")
_NOT_OURS = {"manifest.json", "model.weights.h5"}  # a bundle's, and a Keras model's


def is_model_folder(path: Path) -> bool:
    if path.is_dir():
        return (path / CONFIG).is_file() and not any((path / name).exists() for name in _NOT_OURS)
    entries = _entries(path)
    return bool(_configs(entries)) and _NOT_OURS.isdisjoint(entry.name for entry in entries)


def refuse_saved_program(path: Path) -> None:
    if {"archive_format", "serialized_exported_program.json"}.isdisjoint(x.name for x in _entries(path)):
        return
    raise InputError(
        f"{path.name} is a saved ExportedProgram. Loading one can unpickle objects and evaluate expressions, so "
        "trtbuild does not. If you trust the file, build it in Python:\n"
        f"  trtbuild.build(torch.export.load({path.name!r})).save({path.stem + '.trt'!r})"
    )


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    if path.is_dir():
        yield path
        return
    with open_archive(path) as archive, tempfile.TemporaryDirectory() as scratch:
        entries = {_entry(name): name for name in archive.namelist()}
        first, *others = _configs(entries)
        if rivals := [x for x in others if len(x.parts) == len(first.parts)]:
            raise InputError(
                f"{path.name} holds several models, in {str(first.parent)[:80]!r} and "
                f"{str(rivals[0].parent)[:80]!r}. Zip one of them."
            )
        beside = {entry.name: name for entry, name in entries.items() if entry.parent == first.parent}
        for name in beside.keys() & {CONFIG, PROCESSOR, *_weight_files(beside)}:
            Path(scratch, name).write_bytes(read_entry(archive, beside[name]))
        yield Path(scratch)


def read_config(path: Path) -> dict[str, Any]:
    if not isinstance(document := read_json(path), dict):
        raise InputError(f"{path.name} holds a {type(document).__name__}, not a JSON object.")
    return document


def read_tensors(folder: Path) -> Tensors:
    from trtbuild.builder.frontends.checkpoints.checkpoint import read_checkpoint  # imports the architectures

    if not (files := _weight_files(file.name for file in folder.iterdir())):
        raise InputError(
            f"There is a {CONFIG}, and no model.safetensors or pytorch_model.bin beside it. "
            "Save the model with save_pretrained, or download its whole folder."
        )
    return {key: x for name in files for key, x in read_checkpoint(folder / name).root.state_dict().items()}


def _weight_files(names: Iterable[str]) -> list[str]:
    ordered = sorted(names)
    matches = ([name for name in ordered if re.fullmatch(pattern, name)] for pattern in _WEIGHTS)
    return next(filter(None, matches), [])


def _entry(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/"))  # as Windows PowerShell writes them


def _entries(path: Path) -> list[PurePosixPath]:
    if not zipfile.is_zipfile(path):
        return []
    with open_archive(path) as archive:
        return list(map(_entry, archive.namelist()))


def _configs(entries: Iterable[PurePosixPath]) -> list[PurePosixPath]:
    """The outermost first: a trainer keeps its checkpoints inside the model's folder."""
    return sorted((x for x in entries if x.name == CONFIG), key=lambda x: len(x.parts))
