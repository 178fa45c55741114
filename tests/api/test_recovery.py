import asyncio
import resource
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
from starlette.requests import ClientDisconnect, Request

import trtbuild
from tests.support import shapes
from tests.support.detections import assert_finds, json_rows
from tests.support.kills import kills
from tests.support.load import post
from tests.support.server import Server, assert_problem, wait_for
from tests.support.soak import soak
from trtbuild_api.http.disconnects import WhileConnected
from trtbuild_api.service.problems import DiskFullError, problem_for
from trtbuild_api.service.store.database import Database

IMAGE = shapes.encode(shapes.scene(0)[0])


def test_a_short_soak():
    report = soak(clients=16, seconds=4)
    assert (list(report.statuses), report.wrong_answers, len(report.answers_by_engine)) == ([200], 0, 2)
    assert report.mean_batch > 1


def test_a_few_kills():
    report = kills(4)
    assert (report.endings, report.engines_that_load, report.stray_files) == ({"succeeded": 5}, 5, [])


def test_a_full_database_is_a_507(tmp_path):
    with (
        pytest.raises(DiskFullError, match=str(tmp_path)) as caught,
        Database(tmp_path / "db").writing() as session,
    ):
        session.connection().exec_driver_sql("PRAGMA max_page_count = 1")
        session.connection().exec_driver_sql("CREATE TABLE large AS SELECT zeroblob(1000000)")
    assert problem_for(caught.value).status == 507


def test_a_client_that_leaves_cancels_its_work():
    async def main():
        async def receive():
            return {"type": "http.disconnect"}

        work = asyncio.get_running_loop().create_future()
        with pytest.raises(ClientDisconnect), WhileConnected(Request({"type": "http"}, receive)):
            await work
        return work

    assert asyncio.run(main()).cancelled()


def test_no_room_corruption_and_a_drain(tmp_path):
    with Server(tmp_path, drain_seconds=180) as server:
        (engine,) = server.build(name="shapes")["engine_ids"]

        # No file may grow past 1 MB: the upload fits, and the bundle does not.
        unlimited = resource.prlimit(
            server.process.pid, resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY)
        )
        failed = server.submit(conf=0.3).json()
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, unlimited)
        assert (failed["status"], failed["error"]) == ("failed", "Cannot write the bundle: File too large.")
        assert [path.name for path in (server.data_dir / "engines").iterdir()] == [engine]

        (server.data_dir / "engines" / engine / "model.engine").write_bytes(b"rot")
        assert_problem(server.predict("shapes", IMAGE), 500, "is corrupt", "model.engine")
        assert not server.build(name="shapes")["cached"]

        request = post("/v1/engines/shapes/predict", IMAGE, "image/png")
        with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=180) as client:
            client.sendall(request[:-10])
            wait_for(lambda: 'queue="requests"} 1.0' in server.http.get("/metrics").text)
            server.process.terminate()
            wait_for(lambda: "Shutting down" in server.log.read_text())
            client.sendall(request[-10:])
            assert client.recv(12) == b"HTTP/1.1 200"


def test_format_1_still_opens(tmp_path):
    """A store of the first schema. Never make this archive again: add one for each new format."""
    shutil.unpack_archive(Path(__file__).with_name("store-format-1.tar.xz"), tmp_path / "data", filter="data")
    with Server(tmp_path) as server:
        builds = server.http.get("/v1/builds").json()["items"]
        assert [(build["name"], build["status"]) for build in builds] == [
            ("bright", "succeeded"),
            ("double", "succeeded"),
        ]
        tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, -2]}
        assert server.http.post("/v2/models/double/infer", json={"inputs": [tensor]}).json()["outputs"][0][
            "data"
        ] == [2, -4]
        picture = np.zeros((32, 32, 3), np.uint8)
        picture[8:16, 16:24] = 255
        assert_finds(
            json_rows(server.predict("bright", shapes.encode(picture)).json()["results"][0]),
            [[12, 4, 28, 20]],
            [0],
        )
    for folder in (tmp_path / "data/engines").iterdir():
        rebuilt = trtbuild.build(folder, verify=False)
        assert rebuilt.manifest.outputs == trtbuild.Bundle.open(folder).manifest.outputs
