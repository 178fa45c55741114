"""`names` as a file."""

from pathlib import Path

import pytest

from tests.support import shapes
from trtbuild import BuildOptions, InputError
from trtbuild.bundle.notation import parse_names
from trtbuild.bundle.text import read_names
from trtbuild.frontends.read import read_model

NAMES = ["#1", "no", "café, noir"]


@pytest.mark.parametrize(
    "name, text",
    [
        ("classes.txt", "\ufeff# The classes\r\n#1\r\n\r\n no \r\ncafé, noir\r\n"),
        ("obj.names", "#1\rno\rcafé, noir"),
        ("data.yaml", "val: images\nnames: {1: no, 0: '#1', 2: 'café, noir'}"),
        ("names.json", '["#1", "no", "caf\\u00e9, noir"]'),
    ],
)
def test_forms(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_names(tmp_path / name) == NAMES


def test_a_files_content_may_be_sent_as_text():
    assert parse_names("\ufeff\r\n#1\r\n\r\nno\rcafé, noir\r\n") == NAMES


@pytest.mark.parametrize("given", ["classes.txt", Path("list"), "./list"], ids=str)
def test_a_build_stores_the_files_names(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = BuildOptions.parse({"names": given})
    with pytest.raises(InputError, match="there is no file"):
        read_model(shapes.WEIGHTS, options)
    Path(given).write_bytes("\n".join(NAMES).encode())
    source = read_model(shapes.WEIGHTS, options)
    assert list(source.options.names) == source.requested["names"] == NAMES


@pytest.mark.parametrize("given", [["classes.txt"], '["classes.txt"]', "AC/DC"], ids=str)
def test_a_list_is_never_a_file(given):
    assert BuildOptions.parse({"names": given}).given()["names"] in (["classes.txt"], [given])
