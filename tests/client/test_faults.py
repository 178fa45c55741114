"""Both clients against a scripted server on loopback: retries, cuts, silence, and a later server's fields."""

import asyncio
import inspect
import json
import os
import pickle
import socket
import threading
import time
import tracemalloc
import zipfile
from contextlib import ExitStack
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from websockets.sync.server import serve

import trtbuild_client as tc
from trtbuild_api.service.store.bundles import zipped
from trtbuild_client import uploads, wires

QUEUED = {"id": "bld_1", "status": "queued", "name": None, "filename": "a", "options": {}, "engine_ids": []}
QUEUED |= {"cached": False, "error": None, "created_at": "2026-01-01T00:00:00Z", "finished_at": None}
BUILT = QUEUED | {"status": "succeeded", "finished_at": "2026-01-01T00:01:00Z"}
FRAME = {"width": 2, "height": 2, "frame": 0, "detections": []}
ABOUT = {"X-Engine-Id": "eng_1", "X-Device": "cpu"}
SILENCE = None


def reply(body=b"", status=200, headers=None):
    return status, headers or {}, body if isinstance(body, bytes) else json.dumps(body).encode()


def busy(status, retry_after="3"):
    return reply({"detail": "Not now."}, status, {"Retry-After": retry_after})


def cut(body):
    return reply(body, headers={"Content-Length": str(len(body) + 100)})


class Scripted(BaseHTTPRequestHandler):
    def answer(self):
        left = size = int(self.headers.get("Content-Length", 0))
        while left and (chunk := self.rfile.read(min(left, 1 << 16))):
            left -= len(chunk)
        self.server.seen.append((self.path, size - left))
        if (step := self.server.script.pop(0)) is SILENCE:
            self.rfile.read()  # until the client leaves
            return
        status, headers, body = step
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = answer


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as running:
        running.seen, running.url = [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    async def sleep(_, seconds):
        taken.append(seconds)

    taken = []
    for wire in (wires.AsyncWire, wires.BlockingWire):
        monkeypatch.setattr(wire, "sleep", sleep)
    return taken


@pytest.fixture(params=[tc.Client, tc.AsyncClient])
def ask(request, server, pauses):
    """`ask(call, *script)`. The blocking client runs inside an event loop too, as it does in a notebook."""

    async def settled(value):
        if inspect.isasyncgen(value):
            return [item async for item in value]
        return (
            list(value)
            if inspect.isgenerator(value)
            else await value
            if inspect.isawaitable(value)
            else value
        )

    def ask(call, *script, url=server.url, **settings):
        async def main():
            client = request.param(url, "", trust_env=False, **settings)
            try:
                return await settled(call(client))
            finally:
                await settled(client.close())

        server.script = list(script)
        return asyncio.run(main())

    return ask


def test_an_upload_is_streamed_and_sent_whole_again_after_429(ask, server, pauses, tmp_path):
    with (tmp_path / "big.pt").open("wb") as file:
        file.truncate(size := 32 << 20)
    ask(lambda c: c.build(b"", progress=False), reply(BUILT))  # so that imports are not counted
    tracemalloc.start()
    try:
        build = ask(lambda c: c.build(tmp_path / "big.pt"), busy(429), reply(BUILT, 202))
        assert tracemalloc.get_traced_memory()[1] < size / 8
    finally:
        tracemalloc.stop()
    assert build.id == "bld_1" and [sent > size for _, sent in server.seen[1:]] == [True, True]
    assert len(pauses) == 1 and 3 <= pauses[0] <= 3.75


CALLS = {
    "get": (3, lambda c: c.get_build("bld_1")),
    "predict": (3, lambda c: c.predict("live", b"x")),
    "infer": (3, lambda c: c.infer("live", {"x": np.ones(1)})),
    "move": (1, lambda c: c.move("live", "bld_1")),
    "dry run": (3, lambda c: c.rollback("live", dry_run=True)),
    "rollback": (1, lambda c: c.rollback("live")),
    "build": (1, lambda c: c.build(b"x")),
    "prune": (1, lambda c: c.prune(keep=1)),
    "delete": (1, lambda c: c.delete_name("live")),
}


@pytest.mark.parametrize("name", CALLS)
def test_only_what_is_safe_is_repeated_after_503_or_a_cut(ask, server, name):
    attempts, call = CALLS[name]
    for fault, error in ((busy(503), tc.UnavailableError), (cut(b"{"), tc.TransportError)):
        with pytest.raises(error):
            ask(call, *[fault] * 3, retries=2)
    assert len(server.seen) == 2 * attempts


def test_retry_after_may_be_a_date_and_a_long_one_is_not_waited_for(ask, pauses):
    with pytest.raises(tc.OverloadError) as caught:
        ask(
            lambda c: c.get_build("a"), busy(429, formatdate(time.time() + 50, usegmt=True)), busy(429, "900")
        )
    assert len(pauses) == 1 and pauses[0] > 20
    assert pickle.loads(pickle.dumps(caught.value)).retry_after == 900


def test_no_connection_is_retried_with_longer_pauses(ask, pauses):
    with socket.socket() as closed, pytest.raises(tc.ConnectError, match="Is the service running"):
        closed.bind(("127.0.0.1", 0))
        ask(lambda c: c.rollback("live"), url=f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert len(pauses) == 5 and pauses == sorted(pauses)


def test_silence_has_a_time_limit(ask, pauses):
    with pytest.raises(tc.TimeLimitError, match="silent"):
        ask(lambda c: c.get_build("a"), SILENCE, timeout=0.05)
    assert not pauses


def test_a_wait_has_a_time_limit(ask):
    with pytest.raises(tc.TimeLimitError, match="bld_1 is still queued"):
        ask(lambda c: c.build(b"x", timeout=0), reply(QUEUED), SILENCE, reply(QUEUED))


def test_progress_goes_on_after_a_cut_and_is_not_repeated(ask):
    one, two = (b'event: progress\ndata: {"message": "%d\xe2\x80\xa8"}\n\n' % n for n in (1, 2))
    script = reply(QUEUED), cut(one), busy(503), reply(QUEUED), reply(one + two), reply(BUILT)
    steps = []
    assert ask(lambda c: c.build(b"x", progress=steps.append), *script).status == "succeeded"
    assert [step.message for step in steps] == ["1\u2028", "2\u2028"]


def test_a_later_servers_fields_and_statuses_are_kept(ask):
    later = QUEUED | {"status": "paused", "cost": 3}
    assert ask(lambda c: c.get_build("a"), reply(later)).model_extra == {"cost": 3}
    result = FRAME | {
        "normals": 1,
        "detections": [{"box": [0] * 4, "score": 1, "label": 0, "name": "a", "z": 2}],
    }
    answer = {"engine_id": "e", "device": "cpu", "results": [result], "cost": 3}
    assert ask(lambda c: c.predict("a", b"x"), reply(answer))[0].to_dict() == result


def test_a_failed_download_leaves_the_old_file(ask, tmp_path):
    (path := tmp_path / "live.zip").write_bytes(b"old")
    whole = zipped({"a": b"new" * 50})
    with pytest.raises(tc.TransportError, match="damaged"):
        ask(lambda c: c.download_bundle("live", path), cut(whole[:40]), reply(whole[:40]), retries=1)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
    assert ask(lambda c: c.download_bundle("live", path), cut(whole), reply(whole)).read_bytes() == whole


def test_a_video_that_stops_early_is_an_error(ask):
    line = json.dumps(FRAME).encode() + b"\n"
    with pytest.raises(tc.TransportError, match="ended before"):
        ask(lambda c: c.video("a", b"x"), reply(line + line[:9], headers=ABOUT))
    with pytest.raises(tc.InputError, match="truncated"):
        ask(
            lambda c: c.video("a", b"x"),
            reply(line + b'{"error": "truncated", "status": 422}\n', headers=ABOUT),
        )
    script = busy(429), reply(line + b'{"done": true}\n', headers=ABOUT)
    assert ask(lambda c: c.video("a", b"x", track=True), *script)[0].track_ids.shape == (0,)


def test_another_kind_of_server_is_named_as_such(ask):
    with pytest.raises(tc.AnswerError, match="Check the URL"):
        ask(lambda c: c.get_build("a"), reply(b"<html>"))
    with pytest.raises(tc.ServiceError, match=r"upstream is down \(HTTP 502\)"):
        ask(lambda c: c.get_build("a"), reply(b"upstream is down", 502))


@pytest.mark.parametrize("name", ["", "..", "live/rollback"])
def test_a_name_cannot_pick_another_route(server, name):
    with tc.Client(server.url, trust_env=False) as client, pytest.raises(ValueError, match="not a name"):
        client.delete_name(name)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-le"])
def test_names_in_an_unannounced_encoding_are_not_sent(server, tmp_path, encoding):
    (file := tmp_path / "classes.txt").write_text("café\n" if encoding == "latin-1" else "cat\n", encoding)
    with tc.Client(server.url, trust_env=False) as client, pytest.raises(ValueError, match="as UTF-8"):
        client.build(b"x", names=file)
    assert not server.seen


def test_a_stream_waits_for_room_and_has_a_time_limit(pauses):
    def handle(connection):
        connection.send(json.dumps(greetings.pop(0)))
        for _ in connection:
            pass

    greetings = [{"error": "Full.", "status": 429}, {"engine_id": "eng_1", "device": "cpu"}]
    with serve(handle, "127.0.0.1", 0) as running:
        threading.Thread(target=running.serve_forever).start()
        url = f"http://127.0.0.1:{running.socket.getsockname()[1]}"
        with tc.Client(url, timeout=2, trust_env=False) as client, client.stream("live") as stream:
            assert (stream.engine_id, len(pauses)) == ("eng_1", 1)
            with pytest.raises(tc.TimeLimitError):
                stream.predict(b"x")
            with pytest.raises(RuntimeError, match="receive"):  # it would get the earlier frame's result
                stream.predict(b"x")


def test_a_folder_gives_the_same_zip_each_time_with_its_links_followed(tmp_path):
    def zipped_folder():
        with ExitStack() as stack:
            _, (_, file) = uploads.file_part("dataset", tmp_path / "set", stack)
            assert zipfile.ZipFile(file).namelist() == ["images/a.jpg"]
            file.seek(0)
            return file.read()

    for name in ("set", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere/a.jpg").write_bytes(b"a")
    (tmp_path / "set/images").symlink_to(tmp_path / "elsewhere")
    before = zipped_folder()
    os.utime(tmp_path / "elsewhere/a.jpg", (0, 0))
    assert zipped_folder() == before


def test_an_export_is_built_if_the_server_has_none(ask, server, tmp_path):
    manifest = {"task": "detect", "flavor": "tensorrt", "tensorrt_version": "10", "options": {}, "files": {}}
    manifest |= {field: [] for field in ("targets", "names", "inputs", "outputs")}
    engine = {"id": "eng_1", "names": [], "created_at": QUEUED["created_at"], "manifest": manifest}
    saved = reply(b"plan", headers={"Trtbuild-Notes": '["It needs sm89."]'})
    script = reply(engine), reply({"detail": "Build it first."}, 409), reply(BUILT, 202), saved
    notes = ask(lambda client: client.download_export("live", "ultralytics", tmp_path / "a.engine"), *script)
    assert (notes, [file.read_bytes() for file in tmp_path.iterdir()]) == (["It needs sm89."], [b"plan"])
    assert [path for path, _ in server.seen[1:]] == ["/v1/engines/eng_1/exports/ultralytics"] * 3
