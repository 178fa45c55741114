"""What each release stored still opens whole, and what it offered is still there.

`record.py` made the recordings. These tests use only public names, so no refactoring is a reason to edit them.
"""

import functools
import io
import json
import shutil
import zipfile

import pytest
from typer.testing import CliRunner

import trtbuild
from tests.release import interface
from tests.release.answers import ARCHIVE, RELEASES, answer, ask, assert_holds
from tests.support.server import Server
from trtbuild_api.cli import app

BUNDLES = [
    pytest.param(release, name, id=f"{release.name}-{name}")
    for release in RELEASES
    for name in (release / "bundles.txt").read_text().split()
]


def read_json(path):
    return json.loads(path.read_bytes())


@pytest.fixture(scope="module")
def unpack(tmp_path_factory):
    @functools.cache
    def unpack(release):
        shutil.unpack_archive(release / ARCHIVE, folder := tmp_path_factory.mktemp("release"), filter="data")
        return folder

    return unpack


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.name)
def served(request, unpack, tmp_path_factory):
    """A release, and a server on a copy of its store, which has finished the build that was left in it."""
    stored, folder = unpack(request.param), tmp_path_factory.mktemp("store")
    shutil.copytree(stored / "data", folder / "data")
    with Server(folder, device="cpu") as server:
        server.ended(read_json(stored / "store.json")["unfinished"]["id"])
        yield request.param, server


@pytest.mark.parametrize(("release", "name"), BUNDLES)
def test_a_bundle_opens_whole_and_answers_the_same(release, name, unpack, tmp_path):
    stored = unpack(release)
    folder = stored / "bundles" / name
    manifest = read_json(folder / "manifest.json")
    del manifest["format"]  # a migration may raise it
    bundle = trtbuild.Bundle.open(folder)
    for opened in (bundle, trtbuild.Bundle.open(bundle.save(tmp_path / "copy"))):
        assert_holds(opened.manifest.model_dump(mode="json"), manifest)
        assert opened.plan == (folder / "model.engine").read_bytes()
    assert_holds(answer(folder, stored / "inputs", name), read_json(stored / "answers.json")[name])


@pytest.mark.parametrize(("release", "name"), BUNDLES)
def test_a_bundle_rebuilds_and_answers_the_same(release, name, unpack):
    stored = unpack(release)
    folder = stored / "bundles" / name
    rebuilt = trtbuild.build(folder, target="sm89", verify=False)
    old, new = read_json(folder / "manifest.json"), rebuilt.manifest.model_dump(mode="json")
    assert_holds(new, {key: old[key] for key in ("task", "inputs", "outputs", "names", "batchable")})
    assert_holds(new["options"], {key: old["options"][key] for key in old["requested"]})
    if old["quantization"]:
        assert new["quantization"]["scales"] == old["quantization"]["scales"]
    assert_holds(answer(rebuilt, stored / "inputs", name), read_json(stored / "answers.json")[name])


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_the_predict_command_prints_the_same_json(release, unpack):
    stored = unpack(release)
    image, expected = str(stored / "inputs/scene.png"), read_json(stored / "answers.json")["detector"]["json"]
    arguments = ["predict", str(stored / "bundles/detector"), image, "--json", "--device", "cpu"]
    printed = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert_holds(printed, {"device": "cpu", "results": [{"image": image, **expected}]})


def test_the_interface_has_only_grown(served):
    release, server = served
    released = set((release / "interface.txt").read_text().splitlines())
    assert interface.breaks(released, interface.describe(server.http.get("/openapi.json").json())) == []
    for path in ("/", "/docs", "/healthz", "/readyz", "/metrics"):
        assert server.http.get(path).status_code == 200, path


def test_a_store_lists_what_it_held_and_finishes_what_was_left(served, unpack):
    release, server = served
    recorded = read_json(unpack(release) / "store.json")
    late = server.ended(recorded["unfinished"]["id"])
    assert_holds(late, {key: recorded["unfinished"][key] for key in ("name", "options", "created_at")})
    assert (late["status"], len(late["engine_ids"])) == ("succeeded", 1), late
    assert server.http.get(f"/v1/engines/{late['name']}").json()["id"] == late["engine_ids"][0]
    new = {late["id"], late["name"], *late["engine_ids"]}
    for kind, items in recorded["lists"].items():
        listed = server.http.get(f"/v1/{kind}").json()["items"]
        assert_holds([item for item in listed if item.get("id", item.get("name")) not in new], items, kind)


def test_a_store_gives_the_same_records_logs_events_and_predictions(served, unpack):
    release, server = served
    stored = unpack(release)
    for request, response in read_json(stored / "store.json")["responses"].items():
        assert_holds(ask(server.http, request, stored / "inputs"), response, request)


def test_a_store_gives_back_each_engines_files(served, unpack):
    release, server = served
    stored = unpack(release)
    for engine in read_json(stored / "store.json")["lists"]["engines"]:
        folder, url = stored / "data/engines" / engine["id"], f"/v1/engines/{engine['id']}"
        assert server.http.get(f"{url}/plan").content == (folder / "model.engine").read_bytes()
        with zipfile.ZipFile(io.BytesIO(server.http.get(f"{url}/bundle").content)) as archive:
            for name in engine["manifest"]["files"]:
                assert archive.read(name) == (folder / name).read_bytes()


def test_a_stored_name_rolls_back_and_its_engine_rebuilds(served, unpack):
    """It changes the store, so it comes last."""
    release, server = served
    stored = unpack(release)
    builds = read_json(stored / "store.json")["lists"]["builds"]
    earlier = [build for build in builds if build["name"] == "live"][-1]
    moved = server.http.put("/v1/names/live", json={"build_id": earlier["id"]})
    assert moved.json()["engine_ids"] == earlier["engine_ids"]
    options = {"name": "again", "target": "sm89", "verify": False}
    rebuilt = server.http.post("/v1/engines/live/rebuild?wait=true", json=options).json()
    assert rebuilt["status"] == "succeeded", rebuilt
    for name in ("live", "again"):
        found = ask(server.http, f"POST /v1/engines/{name}/predict scene.png", stored / "inputs")["body"]
        assert_holds(found["results"], [read_json(stored / "answers.json")["pose"]["json"]])


def test_a_loss_or_a_new_demand_is_a_break_and_an_addition_is_not():
    released = {"f: takes a", "f: a defaults to 1", "f: requires b"}
    assert (
        interface.breaks(released, {"f: takes a", "f: a defaults to 1", "f: takes c", "g: requires d"}) == []
    )
    assert interface.breaks(released, {"f: takes a", "f: requires a"}) == [
        "lost f: a defaults to 1",
        "new f: requires a",
    ]
    assert_holds({"a": [{"b": 1.0, "new": 0}]}, {"a": [{"b": 1.0}]})
    for changed in ({}, {"a": []}, {"a": [{"b": 1.01}]}):
        with pytest.raises(AssertionError):
            assert_holds(changed, {"a": [{"b": 1.0}]})
