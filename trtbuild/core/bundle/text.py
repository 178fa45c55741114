"""The text files that go with a model or a dataset: YAML, and lists of class names."""

import json
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import webencodings
import yaml

from trtbuild.core.bundle.notation import is_names_file, names_on_lines, parse_names
from trtbuild.core.errors import InputError
from trtbuild.core.files import read_bytes

YAML_SUFFIXES = (".yaml", ".yml")


def decode_text(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that a byte order mark announces."""
    return str(webencodings.decode(content, "utf-8", errors)[0])


def read_text(path: Path) -> str:
    try:
        text = decode_text(read_bytes(path))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(
            f"{path} is not UTF-8 text: it may be UTF-16 with no byte order mark. Save it as UTF-8."
        )
    return text


class _TextLoader(yaml.BaseLoader):
    """Every scalar stays text, so a class named `no` or `007` keeps its name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        entries: dict[Hashable, Any] = super().construct_mapping(node, deep)
        for key, value in node.value:
            if self.construct_object(value, deep) != entries[key.value]:
                problem = f"the key {key.value!r:.80} appears twice, with different values"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return entries


def read_yaml(path: Path) -> Any:
    text = read_text(path)
    try:
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where, problem = f", line {mark.line + 1}" if mark else "", getattr(error, "problem", error)
        raise InputError(f"{path}{where}: this is not valid YAML: {problem}.{_blanks(text)}") from None


def _blanks(text: str) -> str:
    """They look like spaces, and the parser's own message may point at another line."""
    if not (found := re.search("[\t\xa0]", text)):
        return ""
    line, kind = text.count("\n", 0, found.start()) + 1, "tab" if found[0] == "\t" else "no-break space"
    return f" Line {line} has a {kind}: use plain spaces."


def read_names(path: Path) -> list[str]:
    """A name on each line; or JSON or YAML with a list or a mapping, which may be under `names`."""
    if path.suffix.lower() in (*YAML_SUFFIXES, ".json"):
        document = read_json(path) if path.suffix.lower() == ".json" else read_yaml(path)
        return names_in(document.get("names", document) if isinstance(document, dict) else document, path)
    text = read_text(path)
    try:
        names = names_on_lines(text)
    except InputError as error:
        raise InputError(f"{path}: {error}.") from None
    if not names:
        raise InputError(f"{path} holds no class names. Write one on each line.")
    return names


def names_in(written: Any, file: Path) -> list[str]:
    """`written` is a value in `file`. It may name a text file beside it."""
    if is_names_file(written) and Path(written).suffix.lower() not in (*YAML_SUFFIXES, ".json"):
        return read_names(file.parent / written)
    try:
        names = parse_names(written)
    except InputError as error:
        raise InputError(f"{file}: in `names`, {error}.") from None
    if not names or not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{file}: `names` must be a list of names, or a name for each index.")
    return names


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name} is not valid JSON: {error}.") from None
