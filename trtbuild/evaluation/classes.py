"""Which of the model's classes each of a dataset's classes is."""

import re
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from trtbuild.core.errors import InputError
from trtbuild.evaluation.dataset import some

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Classes(Generic[Key]):
    labels: dict[Key, int]
    names: list[str]
    """By label: the model's, and then those that it lacks."""
    notes: list[str]


def match_classes(theirs: Mapping[Key, str], ours: Sequence[str]) -> Classes[Key]:
    """A label for each key, and notes on what was assumed.

    Names decide. Where some differ, order decides, if the counts are equal and no shared name has moved.
    """
    their_names, our_names = list(map(plain_name, theirs.values())), list(map(plain_name, ours))
    in_order = {key: label for label, key in enumerate(theirs)}
    if their_names == our_names:  # the only way to tell apart two classes of one name
        return Classes(in_order, list(ours), [])
    labels = {name: label for label, name in enumerate(our_names)}
    by_name = {key: labels[name] for key, name in zip(theirs, their_names, strict=True) if name in labels}
    unknown = [key for key in theirs if key not in by_name]
    if not unknown:
        return Classes(by_name, list(ours), [])
    if len(theirs) == len(ours) and all(their_names[at] == our_names[at] for at in by_name.values()):
        pairs = some(f"{theirs[key]!r} as {ours[in_order[key]]!r}" for key in unknown)
        note = f"Class names differ from the model's, so they are matched by order: {pairs}."
        return Classes(in_order, list(ours), [note])
    if by_name:
        lacking = {key: label for label, key in enumerate(unknown, len(ours))}
        return Classes(by_name | lacking, [*ours, *(theirs[key] for key in unknown)], [])
    raise InputError(
        f"None of the dataset's {len(theirs)} classes ({some(theirs.values())}) is among the model's "
        f"{len(ours)} ({some(ours)}). Rename them in the dataset, or rebuild the bundle with --names."
    )


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()
