"""Ids and names. They share a URL segment, so neither can look like the other."""

import re
import secrets
from typing import Literal

from trtbuild import InputError

_ID_PREFIXES = ("bld_", "eng_")


def new_id(kind: Literal["bld", "eng", "wrk"]) -> str:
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
