"""`names` as a file."""

from pathlib import Path

import pytest

from tests.support import shapes
from trtbuild import BuildOptions, InputError
from trtbuild.builder.frontends.read import read_model
from trtbuild.core.bundle.notation import parse_names
from trtbuild.core.bundle.text import read_names

NAMES = ["#1", "no", "café, noir"]


@pytest.mark.parametrize(
    "name, text",
    [
        ("classes.txt", "\ufeff# The classes\r\n#1\r\n\r\n no \r\ncafé, noir\r\n"),
        ("labels.txt", "1: no\n0: #1\n2 : café, noir"),
        ("obj.names", "#1\rno\rcafé, noir"),
        ("data.yaml", "val: images\nnames: {1: no, 0: '#1', 2: 'café, noir'}"),
        ("names.json", '["#1", "no", "caf\\u00e9, noir"]'),
    ],
)
def test_forms(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_names(tmp_path / name) == NAMES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_says_the_encoding(encoding, tmp_path):
    (file := tmp_path / "classes.txt").write_bytes("\ufeff猫\r\n개\r\n".encode(encoding))
    assert read_names(file) == ["猫", "개"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be", "utf-32"])
def test_no_encoding_is_guessed(encoding, tmp_path):
    (file := tmp_path / "classes.txt").write_bytes("tea\r\ncafé\r\n".encode(encoding))
    with pytest.raises(InputError, match="not UTF-8 text"):
        read_names(file)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff\r\n#1\r\n\r\nno\rcafé, noir\r\n",
        "# The classes\n#1\nno\ncafé, noir",
        "1: no\n0: #1\n2: café, noir",
    ],
)
def test_a_files_content_may_be_sent_as_text(text):
    assert parse_names(text) == NAMES


@pytest.mark.parametrize(
    "text, cause",
    [
        ("train: a\nval: b\nnames: [x, y, z]", "are YAML"),
        ("names: [x, y, z]", "are YAML"),
        ("names:\n  0: x\n  1: y", "are YAML"),
        ("- x\n- y", "are YAML"),
        ("0: x\n0: y", "indices must run from 0 to 1"),
        ("x\ny".encode("utf-16-le").decode(), "not UTF-8"),
    ],
)
def test_other_content_never_becomes_names(text, cause):
    with pytest.raises(InputError, match=cause):
        BuildOptions.parse({"names": text})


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
