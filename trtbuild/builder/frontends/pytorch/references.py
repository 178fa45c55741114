"""A config may name an architecture that is installed. It may not name a file, a hub repository or code."""

import re
from typing import Any

from trtbuild.core.errors import InputError

_PLAIN = re.compile(r"(\w[\w.-]*)?", re.ASCII)
_FETCHES = re.compile(r"pretrained(?!_window)|checkpoint_|(?<!drop_)path|_dir|file|url|hub|weights$")


def plain_name(name: Any, where: str) -> str:
    """timm would fetch `hf-hub:…`, and read `local-dir:…`."""
    if not isinstance(name, str) or not name or not _PLAIN.fullmatch(name):
        raise InputError(
            f"{where} is {name!r:.80}, which is not an architecture's name. Nothing is downloaded, and no other "
            "file is read: name the architecture itself, such as resnet50."
        )
    return name


def plain_arguments(arguments: Any, where: str) -> dict[str, Any]:
    """For a timm model's constructor."""
    if not isinstance(arguments or {}, dict):
        raise InputError(f"{where} is a {type(arguments).__name__}, not a JSON object.")
    for key, value in (arguments or {}).items():
        if _FETCHES.search(key) or not _is_plain(value):
            raise InputError(
                f"{where} sets {key!r:.80}, which could refer to another file or a download. Remove it."
            )
    return dict(arguments or {})


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return not any(map(_FETCHES.search, value)) and all(map(_is_plain, value.values()))
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return not isinstance(value, str) or bool(_PLAIN.fullmatch(value))
