"""Evaluate, upgrade and prune, on one server and in a cluster."""

import hashlib
import json
import sqlite3
from contextlib import closing, suppress

import psutil
import pytest
from typer.testing import CliRunner

from examples.shapes.drawing import NAMES
from tests.cluster.farm import Farm
from tests.release.models import _classifier
from tests.support import shapes
from tests.support.server import Server, assert_problem, paused, wait_for
from trtbuild_api.cli import app
from trtbuild_api.service.store.bundles import zipped


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("lifecycle")) as running:
        running.first = running.build(name="live", tags="nightly, run=1", target="sm89")
        yield running


def dataset(val="images"):
    files = {"set/data.yaml": json.dumps({"val": val, "names": list(NAMES)}).encode()}
    for seed in range(3):
        image, boxes, labels = shapes.scene(seed, 200, 200)
        rows = zip(labels.tolist(), (boxes / 200).tolist(), strict=True)
        lines = [f"{k} {(a + c) / 2} {(b + d) / 2} {c - a} {d - b}" for k, (a, b, c, d) in rows]
        files[f"set/images/{seed}.png"] = shapes.encode(image)
        files[f"set/labels/{seed}.txt"] = "\n".join(lines).encode()
    return zipped(files)


def evaluate(server, content):
    return server.http.post("/v1/engines/live/evaluations?wait=true", files={"dataset": ("a.zip", content)})


def assert_scores(server):
    done = evaluate(server, content := dataset()).json()
    assert (done["error"], done["dataset_sha256"]) == (None, hashlib.sha256(content).hexdigest())
    score = done["score"]
    assert (score["metric"], score["images"], score["device"]) == ("box.map50_95", 3, "cpu")
    assert score["metrics"]["box"]["map50"] > 0.9
    assert server.http.get("/v1/engines/live").json()["evaluation"] == done
    assert "3 of 3 images" in server.http.get(f"/v1/evaluations/{done['id']}/events").text
    assert_problem(server.http.get(f"/v1/builds/{done['id']}"), 404)


def test_a_score_is_kept_with_the_engine(server):
    assert_scores(server)


@pytest.mark.cluster
def test_a_worker_evaluates(tmp_path, postgres, valkey, s3):
    with Farm(tmp_path, postgres, valkey, s3, lease_seconds=600) as farm:
        farm.worker("sm89")
        farm.wait_for_workers(replica := farm.replica())
        replica.build(name="live", target="sm89")
        assert_scores(replica)


def test_nothing_outside_the_zip_is_read(server, tmp_path):
    assert_problem(evaluate(server, zipped({"../a.txt": b""})), 422, "leads out")
    assert "outside its zip" in evaluate(server, dataset(str(tmp_path))).json()["error"]


def test_cancelling_an_evaluation_stops_its_child(server):
    def scorers():
        with suppress(psutil.Error):
            return [
                x
                for x in psutil.Process(server.process.pid).children()
                if "trtbuild_api.service.jobs.child" in x.cmdline()
            ]

    before = server.http.get("/v1/engines/live").json()["evaluation"]
    path = server.http.post("/v1/engines/live/evaluations", files={"dataset": dataset()}).headers["location"]
    with paused(wait_for(scorers)[0].pid) as child:
        cancelled = server.http.delete(path).json()
        assert not child.is_running()
    assert (cancelled["status"], cancelled["score"]) == ("cancelled", None)
    assert server.http.delete(path).json() == cancelled
    assert server.http.get("/v1/engines/live").json()["evaluation"] == before
    assert not (server.data_dir / "builds" / cancelled["id"]).exists()


def test_an_old_engine_is_marked_rebuilt_and_pruned(server):
    def run(*arguments):
        return CliRunner().invoke(app, [*arguments, "--url", server.url], catch_exceptions=False).stdout

    with closing(sqlite3.connect(server.data_dir / "trtbuild.db")) as database, database:
        database.execute("UPDATE engines SET manifest = json_set(manifest, '$.tensorrt_version', '0.9')")
    assert "0.9" in server.http.get("/v1/engines").json()["items"][0]["unloadable"]
    assert "Rebuilt 1 of 1" in run("upgrade")
    new, old = server.http.get("/v1/builds?tag=nightly&tag=run=1&name=live&status=succeeded").json()["items"]
    assert new["source_sha256"] == hashlib.sha256(shapes.WEIGHTS.read_bytes()).hexdigest()
    assert server.http.get("/v1/builds?tag=other").json()["items"] == []
    assert "Removed 0 build" in run("prune", "--keep", "0")
    assert old["id"] in run("prune", "--keep", "0", "--keep-history", "0")
    assert_problem(server.http.post("/v1/names/live/rollback"), 409, "has been deleted")


def test_a_detector_s_name_says_when_it_moves_to_a_classifier(server, tmp_path):
    detector = server.http.get("/v1/names/live").json()["build_id"]
    options = {"size": 64, "family": "yolov8-cls", "target": "sm89", "verify": False}
    build, said = server.build(_classifier(tmp_path), name="live", **options), "from detect to classify"
    assert said in build["move"]["changes"][0]["message"] and said in server.log.read_text()
    server.http.put("/v1/names/live", json={"build_id": detector, "protected": True}).raise_for_status()
    assert_problem(server.http.put("/v1/names/live", json={"build_id": build["id"]}), 409, "protected", said)
    assert_problem(server.submit(_classifier(tmp_path), name="live", **options), 409, "protected", said)
    assert server.http.get("/v1/names/live").json()["build_id"] == detector
    forced = server.http.put("/v1/names/live?force=true", json={"build_id": build["id"]}).json()
    assert [change["what"] for change in forced["changes"]] == ["task", "classes", "inputs", "outputs"]


def test_json_without_its_content_type_says_so(server):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}  # as from curl -d
    answer = server.http.put("/v1/names/live", content=b'{"protected": true}', headers=headers)
    assert (answer.status_code, "use --json" in answer.json()["detail"]) == (422, True)
