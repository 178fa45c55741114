"""A server with a GPU takes an uploaded bundle as it is, or else rebuilds it."""

import json
from datetime import datetime

import psutil
import pytest

import trtbuild
from tests.support import shapes
from tests.support.detections import assert_finds, json_rows
from tests.support.server import Server
from trtbuild.core.bundle.files import describe_file
from trtbuild_api.service.jobs.uploaded import usable_bundle
from trtbuild_api.service.store.bundles import zipped

pytestmark = pytest.mark.gpu
IMAGE, BOXES, LABELS = shapes.scene(0)


@pytest.fixture(scope="module")
def files():
    return trtbuild.build(shapes.WEIGHTS, size=shapes.SIZE, nms="kernel", conf=0.3, verify=False).files()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("uploads")) as running:
        yield running


def upload(server, files, **fields):
    """The build, its log and its plan."""
    build = server.build(("shapes.zip", zipped(files)), verify=False, **fields)
    log = server.http.get(f"/v1/builds/{build['id']}/log").text
    return build, log, server.http.get(f"/v1/engines/{build['engine_ids'][0]}/plan").content


def test_a_bundle_that_loads_is_stored_as_it_came(server, files):
    build, log, plan = upload(server, files, name="shapes", conf=0.3)
    assert (build["as_uploaded"], plan) == (True, files["model.engine"])
    assert "as it is" in log and "Building with" not in log
    assert_finds(
        json_rows(server.predict("shapes", shapes.encode(IMAGE)).json()["results"][0]), BOXES, LABELS
    )
    again = upload(server, files, conf=0.3)[0]
    assert (again["cached"], again["as_uploaded"]) == (True, True)


def test_another_option_rebuilds_it_in_the_process_that_checked_it(server, files):
    with server.building() as held:
        before = server.submit(("shapes.zip", zipped(files)), wait=False, verify=False, conf=0.4)
        checker = [child.pid for child in psutil.Process(server.process.pid).children()]
        assert [held().pid] == checker
        assert held().create_time() < datetime.fromisoformat(before.json()["created_at"]).timestamp()
    build = server.ended(before.json()["id"])
    log = server.http.get(f"/v1/builds/{build['id']}/log").text
    assert (build["status"], build["as_uploaded"]) == ("succeeded", False)
    assert "changes conf" in log and log.count("Reading the weights") == 1


@pytest.mark.parametrize(("has_its_hash", "reason"), [(False, "truncated"), (True, "Serialization")])
def test_a_damaged_plan_is_rebuilt(server, files, has_its_hash, reason):
    manifest = json.loads(files["manifest.json"])
    if has_its_hash:
        manifest["files"]["model.engine"] = describe_file(b"damaged").model_dump()
    build, log, plan = upload(
        server, files | {"model.engine": b"damaged", "manifest.json": json.dumps(manifest).encode()}
    )
    assert (build["as_uploaded"], reason in log, plan != b"damaged") == (False, True, True)


def test_a_manifest_with_too_few_names_is_rebuilt(server, files):
    manifest = json.loads(files["manifest.json"]) | {"names": ["one"]}
    build, log, _ = upload(server, files | {"manifest.json": json.dumps(manifest).encode()}, name="edited")
    assert (build["as_uploaded"], "has 1 names" in log) == (False, True)
    assert server.predict("edited", shapes.encode(IMAGE)).status_code == 200


@pytest.mark.parametrize(
    ("edit", "reason"),
    [("task", "do not fit"), ("targets", "do not fit"), ("files", "lacks selfcheck.safetensors")],
)
def test_a_bundle_that_is_not_what_its_manifest_says_is_not_taken(files, tmp_path, caplog, edit, reason):
    manifest = json.loads(files["manifest.json"])
    listed = manifest["files"] | {"selfcheck.safetensors": describe_file(b"lost").model_dump()}
    manifest[edit] = {"task": "pose", "targets": [], "files": listed}[edit]
    (path := tmp_path / "a.zip").write_bytes(zipped(files | {"manifest.json": json.dumps(manifest).encode()}))
    with caplog.at_level("INFO"):
        assert usable_bundle(path, {}, [], "cpu", "detect", len(shapes.NAMES)) is None
    assert reason in caplog.text


def test_an_operator_can_refuse_to_run_uploaded_plans(files, tmp_path):
    with Server(tmp_path, run_uploaded_plans=False) as server:
        build, log, _ = upload(server, files)
    assert (build["as_uploaded"], "Building with" in log) == (False, True)
