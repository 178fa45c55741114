"""`trtbuild serve BUNDLE...`: those very plans, with no store and no build."""

import json
import re
import shutil
import sys

import pytest
from websockets.sync.client import connect

import trtbuild
from tests.api.test_access import SCOPES
from tests.support import shapes, videos
from tests.support.server import Server, assert_problem, cli
from trtbuild import InputError
from trtbuild_api.http.app import Application
from trtbuild_api.service.inference.catalog import BundleCatalog
from trtbuild_api.service.settings import Settings

IMAGE = shapes.encode(shapes.scene(0)[0])
KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def yard(bundle, tmp_path_factory):
    return bundle.save(tmp_path_factory.mktemp("bundles") / "yard.trt")


@pytest.fixture(scope="module")
def server(yard):
    gate = shutil.make_archive(yard.with_name("gate"), "zip", yard)
    with Server(yard.parent, yard, gate, api_keys="secret") as running:
        running.http.headers.update(KEY)
        yield running


def test_each_bundle_answers_under_its_name_as_the_library_does(server, yard):
    with trtbuild.load(yard, "cpu") as model:
        expected = json.loads(json.dumps(model.predict(IMAGE)[0].to_dict()))
    assert expected["detections"]
    (engine,) = server.http.get("/v1/engines").json()["items"]  # the two are the same bundle
    assert engine["names"] == ["yard", "gate"] and server.http.get("/v1/engines/gate").json() == engine
    for ref in ("yard", "gate", engine["id"]):
        assert server.predict(ref, IMAGE).json()["results"] == [expected]
    assert_problem(server.predict("absent", IMAGE), 404, "'absent'")
    assert_problem(server.http.get("/v1/engines/yard?target=sm1"), 404, "'sm1'")
    assert server.http.get("/v1/engines?name=absent").json()["items"] == []
    assert not server.data_dir.exists()


def test_keys_probes_metrics_video_and_v2_work(server, tmp_path):
    assert_problem(server.http.get("/v1/engines", headers={"Authorization": ""}), 401)
    assert all(server.http.get(path).is_success for path in ("/", "/readyz", "/v2/models/yard/ready"))
    assert [x["name"] for x in server.http.post("/v2/repository/index").json()] == ["gate", "yard"]
    tensor = server.http.get("/v2/models/yard").json()["inputs"][0]
    tensor |= {"shape": [1, 3, shapes.SIZE, shapes.SIZE], "data": [0] * (3 * shapes.SIZE**2)}
    assert server.http.post("/v2/models/yard/infer", json={"inputs": [tensor]}).json()["outputs"]
    assert 'inference_seconds_count{name="yard",status="200"}' in server.http.get("/metrics").text
    clip = videos.write(tmp_path / "clip.mp4", videos.moving(2)).read_bytes()
    lines = server.http.post("/v1/engines/gate/video", content=clip).text.splitlines()
    assert json.loads(lines[-1]) == {"done": True, "frames": 2}
    url = f"{server.url.replace('http', 'ws')}/v1/engines/gate/stream"
    with connect(url, additional_headers=KEY, proxy=None) as socket:
        socket.recv()
        socket.send(IMAGE)
        assert json.loads(socket.recv())["detections"]


def test_every_route_that_needs_a_store_says_that_the_server_does_not_build(server):
    for route in [*SCOPES["build",], "GET /v1/names", "GET /v1/names/{name}", "GET /v1/graph.schema.json"]:
        method, path = re.sub(r"\{\w+\}", "yard", route).split()
        assert_problem(server.http.request(method, path), 404, "does not build")
    assert_problem(server.submit(("large.pt", bytes(2 << 20))), 404, "does not build")
    assert "/v1/builds" not in server.http.get("/openapi.json").json()["paths"]


def test_a_bundle_that_cannot_be_served_is_named(yard, tmp_path):
    for name in ("yard", "my model.trt"):
        (tmp_path / name).symlink_to(yard)
    (shutil.copytree(yard, tmp_path / "cut.trt") / "model.engine").write_bytes(b"")
    (tmp_path / "empty").mkdir()
    faults = {
        "absent.trt": "does not exist",
        "empty": "is not a bundle",
        "cut.trt": "is truncated",
        "my model.trt": "not a valid name",
        "yard": "both be served as yard",
    }
    for name, fault in faults.items():
        with pytest.raises(InputError, match=f"{name}.*{fault}"):
            BundleCatalog([yard, tmp_path / name])


def test_a_plan_that_does_not_load_stops_the_start(simulated, yard):
    simulated.teach(trtbuild.Bundle.open(yard))
    simulated.change(memory=1 << 10)
    done = cli("serve", yard, "--port", 0)
    assert done.returncode == 1 and "Serving on" not in done.stderr and "Traceback" not in done.stderr
    assert f"error: Cannot serve {yard}." in done.stderr


def test_a_gpu_is_served_with_nothing_that_builds_or_stores(simulated, tmp_path):
    path = trtbuild.build(shapes.WEIGHTS, size=64).save(tmp_path / "yard.trt")
    simulated.change(idle=True)  # a simulated engine that did its work would need torch itself
    server = Server(tmp_path, path, self_check="warn")
    server.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    with server:
        assert server.predict("yard", IMAGE).json()["device"] == "cuda:0"
        assert server.http.get("/openapi.json").is_success
    imported = re.findall(r"^import time:.*\| +(\S+)$", server.log.read_text(), re.MULTILINE)
    unwanted = r"(sqlalchemy|alembic|torch|matplotlib|trtbuild\.(builder|evaluation)|.*service\.(store|jobs|cluster))\b"
    assert "uvicorn" in imported and [name for name in imported if re.match(unwanted, name)] == []


def test_an_install_that_cannot_build_asks_for_bundles(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "trtbuild.builder", None)
    with pytest.raises(InputError, match=r"`pip install \.`, or name the bundles"):
        Application(Settings(data_dir=tmp_path))
