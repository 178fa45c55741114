"""A dataset's YAML file. Its `download` is never run."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from trtbuild.core.bundle.text import YAML_SUFFIXES, names_in, read_yaml
from trtbuild.core.errors import InputError
from trtbuild.core.files import read_bytes
from trtbuild.evaluation.dataset import portable_path, read_lines, some
from trtbuild.evaluation.splits import CONTENTS, holds_dataset, matching, usual_split

_NOTHING = ("", "~", "null", "Null", "NULL", "None")
_IN_ANY_CASE = ("path", "names", "nc", "kpt_shape")
_NAMES_KEY = re.compile(rb"""\bnames["']? *:""", re.IGNORECASE)
_USUAL_FILES = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")


@dataclass(frozen=True)
class DatasetYaml:
    file: Path
    settings: dict[str, Any]

    @classmethod
    def read(cls, file: Path) -> Self:
        if not isinstance(settings := read_yaml(file), dict):
            raise InputError(f"{file} is not a dataset's YAML: it needs the keys `val` and `names`.")
        given = {key: x for key, x in settings.items() if x not in _NOTHING}
        return cls(file, {key.lower() if key.lower() in _IN_ANY_CASE else key: x for key, x in given.items()})

    @classmethod
    def all_in(cls, folder: Path) -> list[Self]:
        """The one with a usual name, or else each that has class names."""
        files = sorted(
            x for x in folder.glob("[!.]*.[yY]*") if x.suffix.lower() in YAML_SUFFIXES and x.is_file()
        )
        if usual := [x for name in _USUAL_FILES for x in files if x.name.lower() == name]:
            return [cls.read(usual[0])]
        likely = (x for x in files if _NAMES_KEY.search(read_bytes(x).replace(b"\0", b"")))
        return [x for x in map(cls.read, likely) if "names" in x.settings]

    @classmethod
    def only(cls, found: Sequence[Self]) -> Self | None:
        if len(found) > 1:
            raise InputError(
                f"{found[0].file.parent} has several datasets' YAML files: {some(x.file.name for x in found)}. "
                "Give the one to score."
            )
        return found[0] if found else None

    @property
    def names(self) -> list[str] | None:
        if "names" not in self.settings:
            return None
        names = names_in(self.settings["names"], self.file)
        if (count := self.settings.get("nc", str(len(names)))) != str(len(names)):
            raise InputError(f"{self.file}: `nc` is {count}, and `names` has {len(names)}. Make them agree.")
        return names

    @property
    def keypoints(self) -> int:
        match self.settings.get("kpt_shape"):
            case None:
                return 0
            case [str(count), "2" | "3"] if count.isdecimal():
                return int(count)
        raise InputError(f"{self.file}: `kpt_shape` must be [keypoints, 2] or [keypoints, 3].")

    @property
    def has_splits(self) -> bool:
        return any(map(usual_split, self.settings))

    def mentions(self, folder: str) -> bool:
        keys = (key for key in self.settings if key != "names")
        return any(folder in portable_path(entry).parts for key in keys for entry in self._entries(key))

    def sources(self, split: str | None, notes: list[str]) -> list[Path]:
        """The split's folders and lists of images. `notes` is told of each that is not where the file says."""
        if len(keys := matching(split, list(self.settings))) != 1:
            raise InputError(
                f"{self.file} has no split `{split or 'val'}`. Its keys are {', '.join(self.settings)}: "
                "choose one with --split."
            )
        entries, origin = self._entries(keys[0]), f"{self.file}: `{keys[0]}`"
        if not entries or self.settings[keys[0]] not in (entries, entries[0]):
            raise InputError(f"{origin} must be a path, or a list of paths.")
        sources = [self._locate(entry, self.root) for entry in entries]
        for entry, source in zip(entries, sources, strict=True):
            if source is None:
                raise _not_found(origin, entry, self.root)
            written = self._here / portable_path(self.settings.get("path", ".")) / portable_path(entry)
            beside = self._here / portable_path(entry.removeprefix("../"))
            if source != written and (source != beside or written.exists()):
                notes.append(f"{origin} names {entry}, which is taken as {source}.")
        return list(filter(None, sources))

    @cached_property
    def root(self) -> Path:
        """The one folder in which every split is looked for, so that a mistyped one cannot be another dataset's.

        `path` is relative to a setting of the tool that trained, or is from another machine.
        """
        if not isinstance(written := self.settings.get("path", "."), str):
            raise InputError(f"{self.file}: `path` must be a folder.")
        here, path = self._here, portable_path(written)
        named = [x for x in (here / path, here / "datasets" / path) if path.parts and x.is_dir()]
        moved = [here / tail for tail in _tails(path, 1) if (here / tail).is_dir()]
        further = [] if named or moved or holds_dataset(here) else self._further_places(path)
        places = [*named, *moved, here, *further]
        relative = [entry for entry in self._split_entries if not portable_path(entry).is_absolute()]
        holding = [
            x for x in places if any(self._locate(entry, x) for entry in relative or self._split_entries)
        ]
        if relative and here in holding and holding[0] in moved and not named:
            raise InputError(
                f"{self.file}: there is no {written}, and both {here} and {holding[0]} have the splits. "
                "Set `path` to the one that is meant."
            )
        return (holding or places)[0]

    @property
    def _split_entries(self) -> list[str]:
        return [entry for key in filter(usual_split, self.settings) for entry in self._entries(key)]

    @property
    def _here(self) -> Path:
        return self.file.absolute().parent

    def _further_places(self, path: Path) -> list[Path]:
        """For a YAML that is kept apart from its images, and says which dataset it means."""
        if path.parts:
            return [base / path for base in (self._here.parent, Path.cwd(), Path.cwd() / "datasets")]
        firsts = [portable_path(entry).parts[:1] for entry in self._split_entries]
        is_generic = any(
            x.lower() in CONTENTS or usual_split(Path(x).stem) for first in firsts for x in first
        )
        return [Path.cwd()] if self._here.is_relative_to(Path.cwd()) and not is_generic else []

    def _entries(self, key: str) -> list[str]:
        value = self.settings[key]
        return [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, str) and x]

    def _locate(self, entry: str, root: Path) -> Path | None:
        path = portable_path(entry)
        if path.parts[:1] == ("..",) and self._is_roboflows(root):
            path = Path(*path.parts[1:])
        # One part alone, such as `images`, could be another split's.
        is_telling = (path.is_absolute() or PureWindowsPath(entry).drive) and usual_split(path.stem)
        return _first_existing(path, [root], 1 if is_telling else 2)

    def _is_roboflows(self, root: Path) -> bool:
        """Roboflow writes `../valid/images` for a folder beside the YAML. The one above is another export's."""
        paths = (portable_path(x) for key in self.settings for x in self._entries(key))
        return any(
            x.parts[:1] == ("..",) and x.parts[1:] and root.joinpath(*x.parts[1:]).exists() for x in paths
        )


def listed_images(listing: Path, roots: Sequence[Path] = ()) -> list[Path]:
    if listing.suffix.lower() != ".txt":
        raise InputError(f"{listing} is neither a folder of images nor a .txt list of them.")
    roots, images = [listing.absolute().parent, *roots], []
    for number, line in read_lines(listing):
        if not (image := _first_existing(portable_path(line), roots, 2)):
            raise _not_found(f"{listing}, line {number}", line, roots[0])
        images.append(image)
    return images


def _first_existing(path: Path, roots: Sequence[Path], fewest_parts: int) -> Path | None:
    """Datasets move between machines, so a path that is gone is looked for by its last parts."""
    candidates = (root / tail for tail in (path, *_tails(path, fewest_parts)) for root in roots)
    return next(filter(os.path.exists, candidates), None)


def _tails(path: Path, fewest_parts: int) -> Iterator[Path]:
    for start in range(1, len(path.parts) - fewest_parts + 1):
        if path.parts[start] != "..":
            yield Path(*path.parts[start:])


def _not_found(origin: str, written: str, root: Path) -> InputError:
    return InputError(
        f"{origin} names {written}, and there is no {root / portable_path(written)}. "
        "Correct the path: nothing is downloaded."
    )
