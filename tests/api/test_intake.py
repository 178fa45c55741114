"""What taking in a build, and stopping, leave in the store."""

import asyncio
import io
import threading
from contextlib import closing

import pytest
from starlette.datastructures import UploadFile

import trtbuild
from tests.support.server import wait_for
from trtbuild_api.service.jobs import intake
from trtbuild_api.service.jobs.process import Child, Handover
from trtbuild_api.service.jobs.queue import BuildQueue
from trtbuild_api.service.problems import UnavailableError
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store import Store


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path)


@pytest.fixture
def store(settings, monkeypatch):
    monkeypatch.setattr(Child, "check", lambda *_: asyncio.sleep(0))
    with closing(Store(settings)) as opened:
        yield opened


def submit(store, settings):
    uploads = {"model": [UploadFile(io.BytesIO(b"weights"), filename="a.pt")]}
    taking = intake.Intake(store, settings, None, Handover())
    return asyncio.run(taking.submit(uploads, [trtbuild.BuildOptions()], None))


def stored_uploads(store):
    return [path.read_bytes() for path in store.files.folder.glob("builds/**/a.pt")]


def test_a_cache_hit_stores_no_uploads(store, settings, bundle, monkeypatch):
    submit(store, settings)
    claim = store.parts.claim("wrk_a")
    bundle.save(store.files.folder / "engines" / claim.engine_id)
    store.parts.finish(claim, bundle.manifest)
    monkeypatch.setattr(store.files, "put", None)
    assert submit(store, settings).cached


def test_an_engine_deleted_during_a_cache_hit_is_built_again(store, settings, monkeypatch):
    monkeypatch.setattr(intake, "has_whole_engine", lambda *_: True)
    build = submit(store, settings)
    assert (build.status, store.builds.unfinished()) == ("queued", {build.id})
    assert stored_uploads(store) == [b"weights"]


def test_a_build_that_is_not_recorded_leaves_no_uploads(store, settings, monkeypatch):
    def down(*_):
        raise UnavailableError("down")

    monkeypatch.setattr(store.builds, "add", down)
    with pytest.raises(UnavailableError):
        submit(store, settings)
    assert stored_uploads(store) == []


def test_a_checked_upload_is_held_only_for_a_free_slot_and_not_for_long(store, settings, monkeypatch):
    async def main():
        taking = intake.Intake(store, settings, None, handover := Handover())
        for content in (b"first", b"second"):
            uploads = {"model": [UploadFile(io.BytesIO(content), filename="a.pt")]}
            await taking.submit(uploads, [trtbuild.BuildOptions()], None)
        (child,) = handover.held.values()
        assert [path.read_bytes() for path in child.job.uploads("model")] == [b"first"]
        may_expire.set()
        await asyncio.to_thread(wait_for, lambda: not child.job.path.exists())
        assert not handover.held

    may_expire, sleep = asyncio.Event(), asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: may_expire.wait() if seconds else sleep(0))
    asyncio.run(main())
    assert sorted(stored_uploads(store)) == [b"first", b"second"]


def test_a_stopping_server_gives_back_a_claim_in_flight(store, settings, monkeypatch):
    build, claim = submit(store, settings), store.parts.claim
    claiming, go_on = threading.Event(), threading.Event()

    def slow_claim(*arguments, **keywords):
        claiming.set()
        go_on.wait(60)
        return claim(*arguments, **keywords)

    async def main():
        queue = BuildQueue(store, settings)
        queue.start(None)
        assert await asyncio.to_thread(claiming.wait, 60)
        stopping = asyncio.create_task(queue.stop())
        for _ in range(20):  # more turns of the loop than a stop that does not wait needs
            await asyncio.sleep(0)
        go_on.set()
        await stopping

    monkeypatch.setattr(store.parts, "claim", slow_claim)
    asyncio.run(main())
    assert store.builds.get(build.id).status == "queued"
