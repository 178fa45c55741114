"""`Bundle`: a built engine with its FP32 source and manifest, in memory, in a folder or in a zip."""

import hashlib
import json
import logging
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from trtbuild.core.bundle.manifest import FORMAT, ONNX_SOURCE, Manifest, StoredFile
from trtbuild.core.bundle.manifest import HEAD_PLAN as HEAD_PLAN
from trtbuild.core.bundle.manifest import PLAN as PLAN
from trtbuild.core.bundle.manifest import SELF_CHECK as SELF_CHECK
from trtbuild.core.bundle.manifest import SOURCE as SOURCE
from trtbuild.core.errors import InputError
from trtbuild.core.files import open_archive, read_bytes, read_entry, write_folder

MANIFEST = "manifest.json"
FILES = (PLAN, SOURCE, ONNX_SOURCE, MANIFEST, HEAD_PLAN, SELF_CHECK)
# The files that a bundle can do without, and what is lost with each.
_OPTIONAL = {HEAD_PLAN: "its thresholds are the built ones", SELF_CHECK: "it does not check itself at load"}
_PLAIN_NAME = re.compile(r"\w[\w.-]*")  # a name from a manifest must not lead out of the folder
_log = logging.getLogger("trtbuild.bundle")


def source_name(manifest: Manifest) -> str:
    return ONNX_SOURCE if manifest.is_onnx else SOURCE


def describe_file(content: bytes) -> StoredFile:
    return StoredFile(sha256=hashlib.sha256(content).hexdigest(), bytes=len(content))


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    plan: bytes = field(repr=False)
    """The bare plan, as TensorRT wrote it."""
    source: bytes = field(repr=False)
    """The FP32 graph from before any pass, as safetensors; or the ONNX model."""
    _others: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The head plan, the self-check, and any file that a later release added."""
    _manifest_file: bytes = field(default=b"", repr=False, compare=False)
    """As it was read, so that a copy keeps the keys that a later release added."""

    def __post_init__(self) -> None:
        """The manifest promises only the optional files that are here."""
        if absent := (self.manifest.files.keys() & _OPTIONAL) - self._others.keys():
            files = {name: file for name, file in self.manifest.files.items() if name not in absent}
            update = {"files": files, "head_outputs": None} if HEAD_PLAN in absent else {"files": files}
            object.__setattr__(self, "manifest", self.manifest.model_copy(update=update))

    @property
    def head_plan(self) -> bytes | None:
        """The plan that ends in `manifest.head_outputs`. With `nms=kernel`, it is `plan`."""
        return self.plan if self.manifest.plan_is_head else self._others.get(HEAD_PLAN)

    def files(self) -> dict[str, bytes]:
        """The folder's contents, by file name."""
        unchanged = self._manifest_file and _parse_manifest(self._manifest_file, "memory") == self.manifest
        return {
            PLAN: self.plan,
            source_name(self.manifest): self.source,
            **{name: content for name, content in self._others.items() if name in self.manifest.files},
            MANIFEST: self._manifest_file if unchanged else self.manifest.model_dump_json(indent=2).encode(),
        }

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the folder `path`, whole or not at all. An earlier bundle there is replaced."""
        folder = check_destination(Path(path))
        try:
            write_folder(folder.resolve(), self.files())
        except OSError as error:
            raise InputError(f"Cannot write {folder}: {error.strerror}.") from error
        return folder

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Read a bundle's folder or zip, checking each file against its hash."""
        with _files_of(Path(path)) as read:
            manifest = _parse_manifest(as_read := read(MANIFEST), path)
            for y in manifest.head_outputs or ():  # no hash covers the manifest, and people edit its names
                if y.name == "class_logits" and y.shape[-1] > len(manifest.names):
                    counts = f"{len(manifest.names)} names, and the model has {y.shape[-1]} classes"
                    raise InputError(f"{MANIFEST} in {path} has {counts}.")
            main = PLAN, source_name(manifest)
            plan, source = (_checked(read, manifest, name) for name in main)
            others = {}
            for name in manifest.files:
                if name in _OPTIONAL and not _holds(Path(path), name):
                    lost = _OPTIONAL[name]
                    _log.warning("%s has no %s, so %s. Copy that file too, or rebuild it.", path, name, lost)
                elif name not in main and _PLAIN_NAME.fullmatch(name):
                    others[name] = _checked(read, manifest, name)
            return cls(manifest, plan, source, others, as_read)


def read_manifest(path: Path) -> Manifest:
    with _files_of(path) as read:
        return _parse_manifest(read(MANIFEST), path)


def source_files(path: Path) -> dict[str, bytes]:
    """What a rebuild needs. The plan is never read, so it may be damaged, absent or untrusted."""
    with _files_of(path) as read:
        manifest = _parse_manifest(as_read := read(MANIFEST), path)
        return {MANIFEST: as_read, (name := source_name(manifest)): _checked(read, manifest, name)}


def is_bundle(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return path.is_dir() and not any(path.glob("saved_model.pb*"))
    with open_archive(path) as archive:
        return _folder_in(archive) is not None


def check_destination(folder: Path) -> Path:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a bundle is a folder. Choose another path.")
    if folder.exists() and (others := sorted(p.name for p in folder.iterdir() if p.name not in FILES)):
        raise InputError(
            f"{folder} holds other files ({others[0]}), which saving would remove. Choose a new folder."
        )
    if folder.exists() and not (folder / MANIFEST).exists() and any(folder.iterdir()):
        raise InputError(f"{folder} holds files that are not a bundle's. Choose a new folder.")
    return folder


def _folder_in(archive: zipfile.ZipFile) -> str | None:
    manifests = [name for name in archive.namelist() if name.rpartition("/")[2] == MANIFEST]
    return manifests[0].removesuffix(MANIFEST) if len(manifests) == 1 else None


def _holds(path: Path, name: str) -> bool:
    if path.is_dir():
        return (path / name).exists()
    with open_archive(path) as archive:
        return f"{_folder_in(archive)}{name}" in archive.namelist()


@contextmanager
def _files_of(path: Path) -> Iterator[Callable[[str], bytes]]:
    if (path / MANIFEST).is_file():
        yield lambda name: read_bytes(path / name)
    elif path.is_file() and is_bundle(path):
        with open_archive(path) as archive:
            yield lambda name: read_entry(archive, f"{_folder_in(archive)}{name}")
    elif path.exists():
        raise InputError(f"{path} is not a bundle: it has no {MANIFEST}. Make one with `trtbuild build`.")
    else:
        raise InputError(f"{path} does not exist.")


def _parse_manifest(content: bytes, path: object) -> Manifest:
    try:
        fields = json.loads(content)
        newer = fields["format"] > FORMAT
        if not newer:
            return Manifest.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"{MANIFEST} in {path} is damaged at {'.'.join(map(str, fault['loc']))}: {fault['msg']}."
        ) from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{MANIFEST} in {path} is not a trtbuild manifest ({error!r}).") from None
    raise InputError(
        f"{path} has bundle format {fields['format']}, and this trtbuild reads up to {FORMAT}. Upgrade it."
    )


def _checked(read: Callable[[str], bytes], manifest: Manifest, name: str) -> bytes:
    content, expected = read(name), manifest.files.get(name)
    if describe_file(content) == expected:
        return content
    damage = "does not match the hash in the manifest"
    if expected and len(content) < expected.bytes:
        damage = f"is truncated: it has {len(content)} of {expected.bytes} bytes"
    fix = "Copy it again" + ", or rebuild it with `trtbuild build BUNDLE`" * (name != source_name(manifest))
    raise InputError(f"The bundle's {name} {damage}. {fix}.")
