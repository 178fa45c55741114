"""Ids and names. They share a URL segment, so neither can look like the other."""

import re
import secrets
from collections.abc import Iterable
from typing import Literal

from trtbuild import InputError

_ID_PREFIXES = ("bld_", "eng_")
_MOST_TAGS, _LONGEST_TAG = 32, 128


def new_id(kind: Literal["bld", "eng", "evl", "wrk"]) -> str:
    return f"{kind}_{secrets.token_hex(10)}"


def is_well_formed(ref: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", ref))


def check_name(name: str) -> str:
    if name.startswith(_ID_PREFIXES):
        raise InputError(f"The name {name[:80]!r} looks like an id. A name cannot start with bld_ or eng_.")
    if not is_well_formed(name):
        raise InputError(
            f"{name[:80]!r} is not a valid name. Use up to 64 letters, digits, dots, dashes and underscores, "
            "starting with a letter or digit."
        )
    return name


def check_tags(texts: Iterable[object]) -> tuple[str, ...]:
    """Each text is a tag, or several split by commas."""
    tags: set[str] = set()
    for text in texts:
        if not isinstance(text, str):
            raise InputError('Tags are text, as in {"tags": ["nightly", "run=42"]}.')
        tags.update(filter(None, map(str.strip, text.split(","))))
    for tag in sorted(tags):
        if len(tag) > _LONGEST_TAG or not tag.isprintable():
            raise InputError(
                f"{tag[:80]!r} is not a valid tag. Use up to {_LONGEST_TAG} printable characters."
            )
    if len(tags) > _MOST_TAGS:
        raise InputError(f"Give up to {_MOST_TAGS} tags, not {len(tags)}.")
    return tuple(sorted(tags))
