import io
import zipfile

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from PIL import Image

import trtbuild
from tests.support import shapes
from tests.support.detections import assert_finds, json_rows
from tests.support.events import parse_events
from tests.support.server import Server, assert_problem, cli
from tests.vision.test_decode import png_claiming
from trtbuild_api.service.store.database import open_database
from trtbuild_api.service.store.tables import Base

PICTURE, BOXES, LABELS = shapes.scene(0)
IMAGE = shapes.encode(PICTURE)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("service")) as running:
        running.first = running.build(name="shapes", max_batch=2, verify=True, files=[("calibration", IMAGE)])
        yield running


def test_a_build_reports_its_engine_log_and_events(server):
    build = server.first
    engine = server.http.get("/v1/engines/shapes").json()
    assert ([engine["id"]], engine["names"]) == (build["engine_ids"], ["shapes"])
    assert engine["manifest"]["verification"]["samples"] == "1 calibration image(s)"
    assert "trtbuild.tensorrt" in server.http.get(f"/v1/builds/{build['id']}/log").text
    events = parse_events(server.http.get(f"/v1/builds/{build['id']}/events").text)
    assert (events[0][0], events[0][1]["message"]) == ("progress", "Reading the weights")
    assert events[-1] == ("status", build)


def test_predict_by_multipart_and_by_body(server):
    other, boxes, labels = shapes.scene(1, 240, 200)
    answer = server.predict("shapes", IMAGE, shapes.encode(other), IMAGE).json()
    assert (answer["engine_id"], answer["device"]) == (server.first["engine_ids"][0], "cpu")
    assert [(r["width"], r["height"]) for r in answer["results"]] == [(260, 200), (200, 240), (260, 200)]
    assert_finds(json_rows(answer["results"][1]), boxes, labels)
    as_curl_sends_it = {"content-type": "application/x-www-form-urlencoded"}
    raw = server.http.post(
        f"/v1/engines/{answer['engine_id']}/predict", content=IMAGE, headers=as_curl_sends_it
    )
    assert_finds(json_rows(raw.json()["results"][0]), BOXES, LABELS)


def test_exif_is_applied_to_boxes_and_to_the_drawing(server):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = shapes.encode(np.rot90(PICTURE), "JPEG", exif=exif, quality=95)
    assert_finds(json_rows(server.predict("shapes", sideways).json()["results"][0]), BOXES, LABELS)
    drawn = np.asarray(Image.open(io.BytesIO(server.predict("shapes", sideways, render=True).content)))
    assert drawn.shape == PICTURE.shape
    assert np.abs(drawn.astype(int) - PICTURE).max() > 100


def test_filters(server):
    label = int(LABELS[0])
    for classes in (label, shapes.NAMES[label]):
        result = server.predict("shapes", IMAGE, classes=classes).json()["results"][0]
        assert_finds(json_rows(result), BOXES[label == LABELS], LABELS[label == LABELS])
    assert server.predict("shapes", IMAGE, conf=1).json()["results"][0]["detections"] == []
    lowered = server.predict("shapes", IMAGE, conf=0).json()["results"][0]["detections"]
    assert min(found["score"] for found in lowered) < 0.25
    assert_problem(server.predict("shapes", IMAGE, confidence=0.9), 422, "'confidence'")
    assert_problem(server.predict("shapes", IMAGE, classes="dog"), 422, "'dog'")


def test_bad_predictions(server):
    assert_problem(server.predict("shapes", IMAGE, IMAGE[:500]), 422, "Image 1", "truncated")
    assert_problem(server.predict("shapes", png_claiming(60000, 60000)), 413, "pixels")
    assert_problem(server.predict("shapes"), 422, "empty")
    assert_problem(server.predict("shapes", IMAGE, IMAGE, render=True), 422, "one image")
    assert_problem(server.predict("nothing", IMAGE), 404, "'nothing'")
    assert_problem(server.http.get("/v1/nowhere"), 404, "/docs")


def test_bad_builds_are_refused_at_once_and_leave_nothing(server):
    def state():
        return sorted(server.data_dir.glob("*/*")), server.http.get("/v1/builds").json()

    before = state()
    assert_problem(
        server.submit(("../../best.pt", b"PK\x03\x04 cut"), wait=False), 422, "best.pt is a truncated"
    )
    assert_problem(server.submit(size=1080, wait=False), 422, "1056 or 1088")
    assert_problem(server.submit(presicion="fp32"), 422, "did you mean precision")
    assert_problem(server.submit(half="true"), 422, "Use precision=fp16.")
    assert_problem(
        server.submit(files=[("calibration", ("a.jpg", b"text"))], verify=True), 422, "a.jpg is not an image"
    )
    assert_problem(server.submit(name="eng_1234"), 422, "looks like an id")
    assert_problem(server.submit(name="../x"), 422, "not a valid name")
    assert_problem(server.submit(calibration="images/"), 422, "uploaded file, not text")
    assert_problem(server.http.post("/v1/builds", json={}), 422, "-F model=@best.pt")
    assert state() == before


def test_downloads_and_rebuilding_from_the_zip(server, tmp_path):
    (tmp_path / "b.zip").write_bytes(server.http.get("/v1/engines/shapes/bundle").content)
    bundle = trtbuild.Bundle.open(tmp_path / "b.zip")
    assert server.http.get("/v1/engines/shapes/plan", params={"target": "sm89"}).content == bundle.plan
    assert_problem(
        server.http.get("/v1/engines/shapes/plan", params={"target": "sm75"}), 404, "only for sm80"
    )
    with zipfile.ZipFile(tmp_path / "tampered.zip", "w") as archive:
        for name, content in (bundle.files() | {"model.engine": b"not ours"}).items():
            archive.writestr(name, content)
    (engine,) = server.build(tmp_path / "tampered.zip", verify=False)["engine_ids"]
    assert server.http.get(f"/v1/engines/{engine}/plan").content[1:4] == b"trt"


def test_cache_names_paging_and_deletion(server):
    first = server.build(conf=0.3, name="live")
    again = server.build(conf="0.30", precision="fp16", target="portable", name="twin")
    second = server.build(conf=0.4, name="live")
    assert (first["cached"], again["cached"], second["cached"]) == (False, True, False)
    (engine,) = first["engine_ids"]
    assert again["engine_ids"] == [engine] != second["engine_ids"]
    assert [server.predict("live", IMAGE).json()["engine_id"]] == second["engine_ids"]

    server.http.put("/v1/names/live", json={"build_id": first["id"]}).raise_for_status()
    assert server.predict("live", IMAGE).json()["engine_id"] == engine
    page = server.http.get("/v1/builds", params={"limit": 2}).json()
    rest = server.http.get("/v1/builds", params={"limit": 1, "cursor": page["next"]}).json()
    assert page["items"] + rest["items"] == [second, again, first]

    assert_problem(server.http.delete(f"/v1/engines/{engine}"), 409, "live")
    for route in ("names/live", "names/twin", f"engines/{engine}"):
        assert server.http.delete(f"/v1/{route}").status_code == 204
    assert not (server.data_dir / "engines" / engine).exists()
    assert_problem(server.predict(engine, IMAGE), 404)
    assert_problem(server.http.put("/v1/names/live", json={"build_id": first["id"]}), 409, "deleted")


def test_a_crash_fails_one_build_and_nothing_else(server):
    with server.building() as child:
        accepted = server.submit(conf=0.5, wait=False)
        child().kill()
    assert (accepted.status_code, accepted.json()["status"]) == (202, "queued")
    assert "SIGKILL" in server.ended(accepted.json()["id"])["error"]
    assert server.predict("shapes", IMAGE).status_code == 200
    assert not server.build(conf=0.5)["cached"]


def test_cancelling_stops_the_child(server):
    with server.building() as held:
        build_id, child = server.submit(conf=0.6, wait=False).json()["id"], held()
        assert server.http.delete(f"/v1/builds/{build_id}").json()["status"] == "cancelled"
        assert not child.is_running()
    assert_problem(server.http.delete(f"/v1/builds/{server.first['id']}"), 409, "already succeeded")


def test_probes_and_openapi(server):
    assert [server.http.get(path).status_code for path in ("/healthz", "/readyz", "/docs")] == [200] * 3
    body = server.http.get("/openapi.json").json()["paths"]["/v1/builds"]["post"]["requestBody"]
    assert set(body["content"]["multipart/form-data"]["schema"]["properties"]) > set(
        trtbuild.BuildOptions.model_fields
    )


def test_one_server_owns_a_data_folder(server):
    done = cli("serve", "--port", 0, "--data-dir", server.data_dir)
    assert (done.returncode, done.stderr.startswith("error: Another trtbuild server")) == (1, True)


def test_engines_names_and_unfinished_builds_survive_a_restart(tmp_path):
    with Server(tmp_path) as server:
        server.build(name="shapes")
        with server.building() as held:
            interrupted = server.submit(conf=0.3, wait=False).json()["id"]
            held()
            server.process.kill()
            server.process.wait()
    with Server(tmp_path) as server:
        assert_finds(json_rows(server.predict("shapes", IMAGE).json()["results"][0]), BOXES, LABELS)
        assert server.ended(interrupted)["status"] == "succeeded"
        assert server.build()["cached"]


def test_the_migrations_make_the_declared_schema(tmp_path):
    with open_database(tmp_path / "odd %name?.db").connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []
