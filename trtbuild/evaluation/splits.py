"""Telling a dataset's folders by their names: its splits, and where it starts."""

import re
from pathlib import Path

from trtbuild.core.errors import InputError
from trtbuild.core.images.listing import is_hidden
from trtbuild.evaluation.dataset import some

_SPLIT = re.compile(r"(?:obj_)?(train|val|test)(?:id|idation|ing)?(?:[ _-]?(?:data|set|images))?[0-9]*")
CONTENTS = ("images", "labels")


def usual_split(name: str) -> str | None:
    """`train`, `val` or `test`, for such names as `Validation`, `val2017` and CVAT's `obj_valid_data`."""
    return found[1] if (found := _SPLIT.fullmatch(name.lower())) else None


def matching(split: str | None, names: list[str]) -> list[str]:
    """The names that best stand for the split."""
    split = split or "val"
    spellings = [split, "val", "valid", "validation"] if split in ("val", "valid", "validation") else [split]
    for spelling in map(str.lower, spellings):
        if found := [x for x in names if x.lower() in (spelling, f"obj_{spelling}_data")]:
            return [split] if split in found else found
    return [x for x in names if usual_split(x) in spellings]


def subfolders(folder: Path) -> list[Path]:
    return sorted(x for x in folder.iterdir() if x.is_dir() and not is_hidden(x.name))


def choose_split(folder: Path, split: str | None) -> Path:
    """The split's subfolder, or `folder` itself where it has no splits and none is asked for."""
    inside = [x.name for x in subfolders(folder)]
    if len(found := matching(split, inside)) == 1:
        return folder / found[0]
    splits = list(filter(usual_split, inside))
    if split is None and not splits:
        return folder
    if split is None and splits == ["obj_train_data"]:  # CVAT's name for a task with no splits
        return folder / splits[0]
    fix = f"Choose one of {some(splits)} with --split" if splits else "It has no splits: leave out --split"
    raise InputError(f"{folder} has no single split `{split or 'val'}`. {fix}.")


def holds_dataset(folder: Path) -> bool:
    return any(x.name.lower() in CONTENTS or usual_split(x.name) for x in subfolders(folder))


def dataset_root(folder: Path) -> Path:
    """Above `images/val`, `valid/labels` and the like."""
    contents = next((x for x in (folder, *folder.parents[:2]) if x.name.lower() in CONTENTS), None)
    root = contents.parent if contents else folder
    return root.parent if usual_split(root.name) else root
