import json
import shutil

import pytest

import trtbuild
from trtbuild import files


def test_round_trip_by_folder_and_zip(bundle, tmp_path):
    folder = bundle.save(tmp_path / "new" / "best.trt")
    assert sorted(path.name for path in folder.iterdir()) == [
        "graph.safetensors",
        "manifest.json",
        "model.engine",
        "selfcheck.safetensors",
    ]
    assert trtbuild.Bundle.open(bundle.save(folder)) == bundle
    assert trtbuild.Bundle.open(shutil.make_archive(tmp_path / "z", "zip", folder.parent)) == bundle


def test_saving_never_removes_other_files(bundle, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path, message in ((tmp_path, r"other files \(notes.txt\)"), (tmp_path / "notes.txt", "is a file")):
        with pytest.raises(trtbuild.InputError, match=message):
            bundle.save(path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_failed_save_leaves_the_old_bundle_whole(bundle, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    folder = bundle.save(tmp_path / "best.trt")
    monkeypatch.setattr(files.os, "fsync", full_disk)
    with pytest.raises(trtbuild.InputError, match="No space left"):
        bundle.save(folder)
    assert list(tmp_path.iterdir()) == [folder]
    assert trtbuild.Bundle.open(folder) == bundle


@pytest.mark.parametrize(
    "name, damage, message",
    [
        ("model.engine", lambda content: content[:1000], "truncated: it has 1000 of"),
        ("graph.safetensors", lambda content: content[:-1] + b"?", "does not match the hash"),
        ("manifest.json", lambda content: content[:50], "not a trtbuild manifest"),
        (
            "manifest.json",
            lambda content: json.dumps(json.loads(content) | {"format": 99}).encode(),
            "format 99",
        ),
        (
            "manifest.json",
            lambda content: json.dumps(json.loads(content) | {"inputs": 1}).encode(),
            "damaged at inputs",
        ),
    ],
)
def test_damage_is_named(name, damage, message, bundle, tmp_path):
    path = bundle.save(tmp_path / "b") / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(trtbuild.InputError, match=message):
        trtbuild.load(path.parent, "cpu")
