import json
import os
import shutil
import zipfile

import pytest

import trtbuild
from tests.support import shapes
from trtbuild.core import files
from trtbuild.core.bundle.files import describe_file
from trtbuild.core.bundle.head import Head
from trtbuild.core.bundle.manifest import Manifest


def test_round_trip_by_folder_and_zip(bundle, tmp_path):
    folder = bundle.save(tmp_path / "new" / "best.trt")
    assert sorted(path.name for path in folder.iterdir()) == [
        "graph.safetensors",
        "head.engine",
        "manifest.json",
        "model.engine",
        "selfcheck.safetensors",
    ]
    assert trtbuild.Bundle.open(bundle.save(folder)) == bundle
    assert trtbuild.Bundle.open(shutil.make_archive(tmp_path / "z", "zip", folder.parent)) == bundle


def test_a_manifest_with_no_head_gets_the_one_that_its_plan_gives(bundle):
    fields = bundle.manifest.model_dump(mode="json") | {"format": 1}
    assert fields.pop("head")["boxes"] == "distances"
    assert Manifest.model_validate(fields).head == Head()
    fields["outputs"].append(fields["outputs"][1] | {"name": "keypoints", "shape": [1, 300, 17, 3]})
    assert Manifest.model_validate(fields).head == Head(extra="keypoints", extra_shape=(17, 3))
    assert Manifest.model_validate(fields | {"outputs": fields["outputs"][-1:]}).head is None


def test_a_later_releases_bundle_opens_serves_is_copied_whole_and_rebuilds(bundle, model, tmp_path):
    folder = bundle.save(tmp_path / "later")
    fields = json.loads((folder / "manifest.json").read_bytes())
    report = fields["verification"]
    for part in (
        fields,
        fields["letterbox"],
        fields["inputs"][0],
        report,
        report["checks"][0],
        fields["files"]["model.engine"],
    ):
        part["later"] = {"a": [1]}
    fields["options"] |= {"sparsity": True, "tactics": "all"}
    fields["requested"] |= {"sparsity": True}
    fields["files"]["later.engine"] = describe_file(b"head").model_dump()
    fields["files"]["../outside"] = describe_file(b"").model_dump()
    (folder / "later.engine").write_bytes(b"head")
    (folder / "manifest.json").write_text(json.dumps(fields))

    assert Manifest.model_validate(fields).options == bundle.manifest.options  # as the store lists it
    image = shapes.scene(0)[0]
    with trtbuild.load(folder, "cpu") as loaded:
        assert loaded.predict(image)[0].boxes.tolist() == model.predict(image)[0].boxes.tolist() != []
    copy = trtbuild.Bundle.open(folder).save(tmp_path / "copy")
    assert {p.name: p.read_bytes() for p in copy.iterdir()} == {
        p.name: p.read_bytes() for p in folder.iterdir()
    }

    rebuilt = trtbuild.build(folder, verify=False).manifest
    assert "does not know: 'sparsity'." in rebuilt.notes[-1]
    assert (rebuilt.options.max_batch, rebuilt.unknown_options, rebuilt.self_check) == (4, [], None)
    with pytest.raises(trtbuild.InputError, match="'sparsity' is not an option"):
        trtbuild.build(folder, sparsity=True)


def test_too_few_names_in_an_edited_manifest_are_named(bundle, tmp_path):
    path = bundle.save(tmp_path / "b") / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"names": ["one"]}))
    with pytest.raises(trtbuild.InputError, match="has 1 names, and the model has 3 classes"):
        trtbuild.load(path.parent, "cpu")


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
        ("selfcheck.safetensors", lambda content: content[:-1] + b"?", "selfcheck.* or rebuild it"),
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


@pytest.mark.parametrize("name", ["café 猫".encode(), "café".encode("cp850")], ids=["UTF-8", "Windows"])
def test_an_archive_to_unpack_keeps_the_bytes_of_names_that_it_does_not_explain(name, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "data.zip", "w") as archive:
        archive.writestr("x" * len(name), b"content")
    path.write_bytes(path.read_bytes().replace(b"x" * len(name), name))
    with files.open_archive(path, to_unpack=True) as archive:
        assert archive.read(os.fsdecode(name)) == b"content"
