"""One server with many uploads, many listeners, a full disk, a lost database or SIGTERM."""

import asyncio
import shutil
import subprocess
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from starlette.requests import Request

from tests.cluster.farm import Scaling, infer, listed
from tests.store.test_store import add
from tests.support.events import parse_events
from tests.support.server import COMMAND, Server, assert_problem
from trtbuild_api.http.routes.forms import read_build_request
from trtbuild_api.service.jobs.watch import Watches
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store import Store

FORMAT_1 = Path(__file__).with_name("store-format-1.tar.xz")


def test_many_photos_go_to_disk_as_they_arrive(tmp_path):
    count, size = 900, 60_000

    def photo(number):
        return number.to_bytes(2) * (size // 2)

    def chunks():
        for number in range(count):
            head = b'--b\r\nContent-Disposition: form-data; name="calibration"; filename="a.jpg"\r\n\r\n'
            yield head + photo(number) + b"\r\n"
        yield b"--b--\r\n"

    async def receive():
        chunk = next(body, b"")
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    async def main():
        service = SimpleNamespace(store=SimpleNamespace(files=SimpleNamespace(folder=tmp_path)))
        scope = {
            "type": "http",
            "query_string": b"",
            "app": SimpleNamespace(state=SimpleNamespace(service=service)),
        }
        scope["headers"] = [(b"content-type", b"multipart/form-data; boundary=b")]
        async with read_build_request(Request(scope, receive), ["calibration"]) as order:
            return [x.file.read(1 << 20) == photo(k) for k, x in enumerate(order.uploads["calibration"])]

    body = chunks()
    tracemalloc.start()
    try:
        assert asyncio.run(main()) == [True] * count
        assert tracemalloc.get_traced_memory()[1] < count * size / 10
    finally:
        tracemalloc.stop()


def test_a_hundred_listeners_share_one_poll(tmp_path):
    def get(job_id):
        polls.append(job_id)
        if len(polls) == 3:
            store.builds.cancel(job_id)
        store.journal.append(job_id, {"events": f'{{"message": "{len(polls)}"}}\n'})
        return store.builds.get(job_id)

    async def listen():
        return "".join([text async for text in watches.events(jobs, build.id)])

    async def main():
        return await asyncio.gather(watches.wait(jobs, build), *(listen() for _ in range(100)))

    with closing(Store(Settings(data_dir=tmp_path))) as store:
        build, watches, jobs, polls = add(store), Watches(store.journal), SimpleNamespace(get=get), []
        ended, *streams = asyncio.run(main())
    assert (ended.status, len(polls), len(set(streams))) == ("cancelled", 3, 1)
    said = [data.get("message") or data["status"] for _, data in parse_events(streams[0])]
    assert said == ["1", "queued", "2", "3", "cancelled"]


def test_sigterm_answers_a_waiting_client_and_a_lost_database_is_not_ready(tmp_path):
    shutil.unpack_archive(FORMAT_1, tmp_path / "data", filter="data")
    with Server(tmp_path) as server, ThreadPoolExecutor(1) as client:
        with server.building() as held:
            waiting = client.submit(Scaling().submit, server)
            held()
            server.process.terminate()
            answer = waiting.result()
            server.process.wait(180)  # or the build could still end before the server stops it
        assert (answer.status_code, answer.headers["location"]) == (202, f"/v1/builds/{answer.json()['id']}")
    (server.data_dir / "trtbuild.db").write_bytes(b"")
    with Server(tmp_path) as server:
        for path in ("/readyz", "/v1/engines"):
            assert_problem(server.http.get(path), 503, "is empty", "trtbuild recover")
    assert "trtbuild recover" in server.log.read_text()
    assert [len(list(server.data_dir.glob(f"{kind}/*"))) for kind in ("engines", "builds")] == [2, 1]


@pytest.fixture
def small_disk(tmp_path):
    """A tmpfs in a mount namespace of its own, which is reached through its holder's root."""
    script = 'mount -t tmpfs -o size=8m tmpfs "$0" && echo mounted && read _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare"):
        pytest.skip("needs unshare")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs mount namespaces")
        yield (
            ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"],
            Path(f"/proc/{holder.pid}/root{tmp_path}"),
        )


def test_a_full_disk_still_starts_serves_and_deletes(small_disk, tmp_path, tmp_path_factory, monkeypatch):
    def fill():
        with suppress(OSError), (disk / "other").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    entering, disk = small_disk
    shutil.unpack_archive(FORMAT_1, source := tmp_path_factory.mktemp("source"), filter="data")
    Store(Settings(data_dir=source)).close()
    shutil.copytree(source, disk / "data")
    fill()
    monkeypatch.setattr(Server, "command", [*entering, *COMMAND])
    with Server(tmp_path) as server:
        assert infer(server, "double").json()["outputs"][0]["data"] == [2, -4]
        (engine_id,) = server.http.get("/v1/names/bright").json()["engine_ids"]
        fill()
        assert_problem(Scaling().submit(server), 507, str(server.data_dir))
        for path in ("names/bright", f"engines/{engine_id}"):
            fill()
            assert server.http.delete(f"/v1/{path}").status_code == 204
        assert not (disk / "data/engines" / engine_id).exists()
        assert len(listed(server, "engines")) == 1
