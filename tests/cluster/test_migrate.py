"""`trtbuild migrate`, and settings that cannot work."""

import json
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest

from tests.cluster.farm import ATTEMPT, Farm, Scaling, infer, listed, log_of, succeeded
from tests.release.answers import ARCHIVE, RELEASES, ask, assert_holds
from tests.support.server import COMMAND, Server, assert_problem
from tests.support.services import PASSWORD, reserved_port
from trtbuild_api.service.settings import Settings

pytestmark = pytest.mark.cluster
FORMAT_1 = Path(__file__).parents[1] / "api/store-format-1.tar.xz"
WRONG = "wrong-password-9021"


@pytest.fixture
def farm(tmp_path, postgres, valkey, s3):
    with Farm(tmp_path, postgres, valkey, s3, lease_seconds=15) as started:
        yield started


def run(farm, *arguments):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=farm.environment, timeout=180)


def migrate(farm, folder):
    done = run(farm, "migrate", "--data-dir", folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


def contents(server, build_id):
    plans = [server.http.get(f"/v1/engines/{e['id']}/plan").content for e in listed(server, "engines")]
    return [
        *(listed(server, what) for what in ("builds", "engines", "names")),
        plans,
        log_of(server, build_id),
    ]


def test_two_stores_move_whole_into_one_cluster(farm, tmp_path):
    finished, unfinished = Scaling(), Scaling()
    with Server(tmp_path) as server:
        build_id = finished.build(server, name="finished")["id"]
        with server.building() as held:
            waiting = unfinished.start(server, name="unfinished")
            held()
            refused = run(farm, "migrate", "--data-dir", server.data_dir)
            assert refused.returncode and "Stop it" in refused.stderr
            before = contents(server, build_id)
            server.process.kill()
            server.process.wait()
    before[0][0]["status"] = "queued"

    assert migrate(farm, server.data_dir) == "Copied 1 engines, 2 builds, 1 names.\n"
    assert migrate(farm, server.data_dir) == "Copied 0 engines, 0 builds, 0 names.\n"
    replica = farm.replica()
    assert contents(replica, build_id) == before and ATTEMPT in before[-1]
    assert finished.answers(replica, "finished")
    assert_problem(Scaling().submit(replica), 503, "No worker")
    farm.worker("sm89")

    shutil.unpack_archive(FORMAT_1, tmp_path / "old", filter="data")
    assert migrate(farm, tmp_path / "old") == "Copied 2 engines, 2 builds, 2 names.\n"
    assert infer(replica, "double").json()["outputs"][0]["data"] == [2, -4]

    succeeded(replica, waiting)
    assert unfinished.answers(replica, "unfinished")
    farm.wait_for_workers(replica)
    assert finished.build(replica)["cached"]
    with Server(tmp_path) as original:
        assert finished.answers(original, "finished")


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_release_s_store_moves_whole(farm, tmp_path, release):
    shutil.unpack_archive(release / ARCHIVE, stored := tmp_path / "release", filter="data")
    recorded = json.loads((stored / "store.json").read_bytes())
    migrate(farm, stored / "data")
    replica, late = farm.replica(device="cpu", worker_wait_seconds=1e8), recorded["unfinished"]["id"]
    for kind, items in recorded["lists"].items():
        assert_holds([item for item in listed(replica, kind) if item.get("id") != late], items, kind)
    for request, response in recorded["responses"].items():
        assert_holds(ask(replica.http, request, stored / "inputs"), response, request)
    for engine in recorded["lists"]["engines"]:
        plan = (stored / "data/engines" / engine["id"] / "model.engine").read_bytes()
        assert replica.http.get(f"/v1/engines/{engine['id']}/plan").content == plan
    assert replica.status(late) == "queued"
    assert len(replica.http.get("/v1/names/live").json()["history"]) > 1


@pytest.mark.parametrize(
    ("command", "setting", "url", "phrase"),
    [
        ("serve", "database_url", "{database}", "password authentication failed"),
        (
            "worker",
            "database_url",
            f"postgresql://me:{WRONG}@127.0.0.1:{{closed}}/x",
            "Cannot open the database",
        ),
        ("worker", "database_url", f"mysql://me:{WRONG}@127.0.0.1:{{closed}}/x", "postgresql://"),
        ("worker", "storage_url", f"s3://trtbuild:{WRONG}@bucket?endpoint={{s3}}", "Cannot use the bucket"),
        (
            "worker",
            "storage_url",
            f"s3://bucket?endpoint=http://me:{WRONG}@127.0.0.1:{{closed}}",
            "STORAGE_URL",
        ),
        ("worker", "broker_url", f"valkey://:{WRONG}/@127.0.0.1:{{closed}}/0", "TRTBUILD_BROKER_URL"),
        ("worker", "broker_url", f"valkey://:{WRONG}@127.0.0.1:{{closed}}/first", "TRTBUILD_BROKER_URL"),
        ("worker", "broker_url", "{broker}", "TRTBUILD_BROKER_URL"),
        ("worker", "storage_url", f"s3://key:/{WRONG}@bucket?endpoint={{s3}}", "STORAGE_URL"),
    ],
)
def test_a_bad_url_is_named_without_its_password(farm, tmp_path, s3, command, setting, url, phrase):
    database, broker = (farm.settings[key].replace(PASSWORD, WRONG) for key in ("database_url", "broker_url"))
    with reserved_port() as closed:
        farm.settings[setting] = url.format(database=database, broker=broker, s3=s3.endpoint, closed=closed)
        done = run(farm, command, "--data-dir", tmp_path, *(["--port", 0] if command == "serve" else []))
    said = done.stdout + done.stderr
    assert done.returncode and phrase in said, said
    assert not [word for word in (WRONG, PASSWORD, "Traceback") if word in said], said


@pytest.mark.parametrize("scheme", ["valkeys", "rediss"])
def test_the_broker_s_certificate_is_checked(scheme):
    from trtbuild_api.service.cluster.broker import make_app

    with make_app(Settings(broker_url=f"{scheme}://127.0.0.1:1/0")).connection_for_write() as unopened:
        assert unopened.ssl["ssl_cert_reqs"] == ssl.CERT_REQUIRED
