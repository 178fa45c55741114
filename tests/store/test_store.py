"""One suite for both stores: SQLite with a folder, and PostgreSQL with S3."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import trtbuild
from tests.support.graphs import document, node
from trtbuild_api.service.ids import new_id
from trtbuild_api.service.jobs.intake import part_for
from trtbuild_api.service.problems import ConflictError, NotFoundError, StoreError
from trtbuild_api.service.schemas import Capability
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store import Store
from trtbuild_api.service.store.builds import NewPart
from trtbuild_api.service.store.bundles import has_whole_engine, open_bundle
from trtbuild_api.service.store.files import engine_key, uploads_key
from trtbuild_api.service.store.move import copy_store
from trtbuild_api.service.store.tables import Base, PartRow, StateRow, WorkerRow

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)
CAPABILITY = Capability(flavor="rtx", version="1.7", target="sm89")


@pytest.fixture(scope="module")
def bundles():
    graph = document({"x": [1, 4]}, node("relu", "x"))
    return {name: trtbuild.build(graph, target=name, verify=False) for name in ("sm80", "sm89", "portable")}


@pytest.fixture(params=["embedded", pytest.param("cluster", marks=pytest.mark.cluster)])
def settings(request, tmp_path):
    urls = {"database_url": "postgres", "storage_url": "s3"} if request.param == "cluster" else {}
    urls = {name: request.getfixturevalue(service).fresh_url() for name, service in urls.items()}
    return Settings(data_dir=tmp_path / "data", lease_seconds=3600, **urls)


@pytest.fixture
def store(settings):
    with closing(Store(settings)) as opened:
        yield opened


def put(store, key, **files):
    folder = store.files.scratch()
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    store.files.put(key, folder)


def stored(store, key):
    folder = store.files.get(key, store.files.scratch())
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def add(store, key="a", targets=("sm89",), name=None):
    put(store, uploads_key(build_id := new_id("bld")), **{"work/model": b"weights"})
    parts = [NewPart(f"{key} {target}", target, {"target": target}) for target in targets]
    return store.builds.add(build_id, parts, name, "a.pt", {"conf": 0.3})


def finish(store, claim, bundles):
    bundle = bundles[claim.options["target"]]
    put(store, engine_key(claim.engine_id), **bundle.files())
    store.parts.finish(claim, bundle.manifest)


def built(store, bundles, *arguments, **keywords):
    build = add(store, *arguments, **keywords)
    while claim := store.parts.claim("w"):
        finish(store, claim, bundles)
    return store.builds.get(build.id)


def age(store, table, **columns):
    with store.database.writing() as session:
        session.execute(sa.update(table).values(**columns))


def statuses(store, *builds):
    return [store.builds.get(build.id).status for build in builds]


def test_the_migrations_make_the_declared_schema(store):
    with store.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_build_becomes_an_engine_that_outlives_the_process(settings, bundles):
    with closing(Store(settings)) as store:
        queued = add(store, name="live")
        claim = store.parts.claim("w")
        assert (queued.status, statuses(store, queued)) == ("queued", ["running"])
        assert claim.options == {"conf": 0.3, "target": "sm89"}
        assert stored(store, uploads_key(queued.id)) == {"work/model": b"weights"}
        finish(store, claim, bundles)
    with closing(Store(settings)) as store:
        build, engine = store.builds.get(queued.id), store.engines.get("live")
        assert (build.status, build.cached, build.engine_ids) == ("succeeded", False, [engine.id])
        assert timedelta(0) <= build.finished_at - queued.created_at < timedelta(minutes=10)
        assert open_bundle(store, engine.id).files() == bundles["sm89"].files()
        assert stored(store, uploads_key(queued.id)) == {}


def test_identical_builds_share_one_attempt(store, bundles):
    with ThreadPoolExecutor(4) as pool:
        builds = list(pool.map(lambda _: add(store), range(4)))
        (claim,) = filter(None, pool.map(store.parts.claim, "abcdefgh"))
    finish(store, claim, bundles)
    ended = [store.builds.get(build.id) for build in [*builds, add(store)]]
    assert [build.engine_ids for build in ended] == [[claim.engine_id]] * 5
    assert sorted(build.cached for build in ended) == [False, True, True, True, True]


def test_cancelling_one_twin_leaves_the_other(store, bundles):
    first, second = add(store), add(store)
    claim = store.parts.claim("w")
    store.builds.cancel(first.id)
    assert not store.parts.renew(claim)
    finish(store, claim, bundles)
    assert stored(store, engine_key(claim.engine_id)) == {}
    finish(store, store.parts.claim("w"), bundles)
    assert statuses(store, first, second) == ["cancelled", "succeeded"]
    with pytest.raises(ConflictError, match="already succeeded"):
        store.builds.cancel(second.id)


def test_only_the_holder_of_the_lease_can_end_a_build(store, bundles):
    build = add(store)
    lost = store.parts.claim("silent")
    store.parts.expire()
    assert store.parts.renew(lost)
    age(store, PartRow, leased_until=LONG_AGO)
    store.parts.expire()
    held = store.parts.claim("other")
    finish(store, lost, bundles)
    store.parts.fail(lost, "late")
    assert statuses(store, build) == ["running"]
    finish(store, held, bundles)
    store.parts.finish(held, bundles["sm89"].manifest)  # as after an answer that was lost
    assert [engine.id for engine in store.engines.page(None, 9).items] == [held.engine_id]
    assert (stored(store, engine_key(lost.engine_id)), has_whole_engine(store, "a sm89")) == ({}, True)


def test_a_build_that_keeps_being_interrupted_is_given_up(store):
    build, seen = add(store), []
    for blameless in (True, False, False, False):
        store.parts.claim("w")
        store.parts.give_back("w") if blameless else store.parts.expire(everything=True)
        seen += statuses(store, build)
    assert seen == ["queued", "queued", "queued", "failed"]


def test_several_targets_give_one_engine_each(store, bundles):
    earlier = built(store, bundles, targets=["portable"])
    build = add(store, targets=["sm80", "sm89", "portable"], name="all")
    finish(store, store.parts.claim("w", queues=["sm89"]), bundles)
    assert (store.parts.claim("w", queues=["sm89"]), store.names.page(None, 9).items) == (None, [])
    store.engines.delete(earlier.engine_ids[0])  # so it must be built after all
    while claim := store.parts.claim("w"):
        finish(store, claim, bundles)
    assert len(store.builds.get(build.id).engine_ids) == len(store.engines.all_of("all")) == 3
    assert store.engines.get("all", "sm89").manifest.targets == ("sm89",)
    assert "sm120" in store.engines.get("all", "sm86").manifest.targets
    with pytest.raises(NotFoundError, match="no engine for the target 'sm75'"):
        store.engines.get("all", "sm75")


def test_one_failed_target_fails_the_build(store):
    build = add(store, targets=["sm80", "sm89"], name="all")
    first, second = store.parts.claim("w"), store.parts.claim("w")
    store.parts.fail(first, "bad \0 \ud800")
    assert store.builds.get(build.id).error == r"For sm80: bad \x00 \ud800"
    assert (store.parts.renew(second), store.names.page(None, 9).items) == (False, [])


def test_a_part_is_sent_once_in_each_lease(store):
    add(store, targets=["sm80", "sm89"])
    (first, _), second = sent = store.parts.to_send()
    assert ([queue for _, queue in sent], store.parts.to_send()) == (["sm80", "sm89"], [])
    assert store.parts.claim("w", serial=first)
    assert store.parts.claim("w", serial=first) is None
    age(store, PartRow, sent_at=LONG_AGO)
    assert store.parts.to_send() == [second]


def test_a_build_that_nobody_can_build_fails_after_its_wait(store):
    served, unserved = add(store, targets=["sm80"]), add(store, targets=["sm89"])
    store.parts.fail_unserved(["sm80"], 3600)
    assert statuses(store, served, unserved) == ["queued", "queued"]
    store.parts.fail_unserved(["sm80"], -1)
    assert statuses(store, served, unserved) == ["queued", "failed"]


def test_names_move_and_guard_their_engines(store, bundles):
    old, new = built(store, bundles, "old", name="live"), built(store, bundles, "new", name="live")
    assert [store.engines.get("live").id] == new.engine_ids
    revision = store.database.revision
    assert store.names.point("live", old.id).engine_ids == old.engine_ids
    assert store.database.revision > revision
    with pytest.raises(ConflictError, match="The name live points at"):
        store.engines.delete(old.engine_ids[0])
    store.names.delete("live")
    store.engines.delete(old.engine_ids[0])
    assert stored(store, engine_key(old.engine_ids[0])) == {}
    with pytest.raises(ConflictError, match="its engine was deleted"):
        store.names.point("live", old.id)


@pytest.mark.parametrize("text", ["\0", "\ud800", "' OR 1=1 --", "%", "../x"])
def test_users_text_stays_text(text, store):
    for find in (store.engines.get, store.builds.get, store.names.delete):
        with pytest.raises(NotFoundError):
            find(text)
    assert store.names.page(text, 9).items == []


def test_pages_list_everything_once(store, bundles):
    builds = [built(store, bundles, name, name=name) for name in ("b", "A", "a-1", "a.0", "c")]

    def everything(listing, cursor=None, kind=int):
        page = listing.page(cursor, 2)
        return page.items + (everything(listing, kind(page.next), kind) if page.next else [])

    assert everything(store.builds) == builds[::-1]
    assert [[engine.id] for engine in everything(store.engines)] == [b.engine_ids for b in builds[::-1]]
    assert sorted(name.name for name in everything(store.names, kind=str)) == sorted(b.name for b in builds)


def test_a_corrupt_engine_is_named_and_built_again(store, bundles):
    (engine,) = built(store, bundles).engine_ids
    store.files.delete(engine_key(engine))
    put(store, engine_key(engine), **bundles["sm89"].files() | {"model.engine": b"rot"})
    with pytest.raises(StoreError, match=r"is corrupt.*model\.engine"):
        open_bundle(store, engine)
    assert not has_whole_engine(store, "a sm89")
    assert not built(store, bundles).cached


def test_the_journal_keeps_order_and_any_text(store):
    build = add(store)
    store.journal.append(build.id, {"log": "one \0\n", "events": "{}\n"})
    store.journal.append(build.id, {"log": "två\n", "events": ""})
    assert list(store.journal.read(build.id, "log").values()) == ["one \\x00\n", "två\n"]
    assert list(store.journal.read(build.id, "events").values()) == ["{}\n"]


def test_a_reader_of_the_journal_gets_each_run_once(store):
    build = add(store)
    for line in ("one\n", "two\n", "three\n"):
        store.journal.append(build.id, {"log": line})
    first, second, third = store.journal.read(build.id, "log")
    assert store.journal.read(build.id, "log", {first, second}) == {third: "three\n"}
    assert store.journal.read(build.id, "log", {first, third}) == {second: "two\n"}  # it was committed late


def test_workers_are_listed_while_they_speak(store):
    build = add(store)
    for worker in ("busy", "leaving", "busy"):
        store.workers.announce(worker, [CAPABILITY], 2)
    store.parts.claim("busy")
    store.workers.leave("leaving")
    (listed,) = store.workers.page(None, 9).items
    assert (listed.id, listed.building, store.workers.live_capabilities()) == (
        "busy",
        [build.id],
        {CAPABILITY},
    )
    age(store, WorkerRow, seen_at=datetime.now(UTC) - timedelta(hours=2))
    assert (store.workers.page(None, 9).items, store.workers.live_capabilities()) == ([], set())
    assert (store.workers.recent_queues(3 * 3600), store.workers.recent_queues(60)) == (
        {CAPABILITY.queue},
        set(),
    )


def test_one_poller_sweeps_and_none_just_after_an_outage(store):
    age(store, StateRow, swept_at=datetime.now(UTC) - timedelta(hours=1.5))
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(store.database.poll, [3600] * 4, [3600] * 4)) == 1
    age(store, StateRow, swept_at=LONG_AGO)
    assert [store.database.poll(0, 3600) for _ in range(2)] == [False, False]


def test_a_store_is_copied_whole_and_only_once(store, bundles, tmp_path):
    own = built(store, bundles, "shared", name="own")
    with closing(Store(Settings(data_dir=tmp_path / "old"))) as old:
        done = built(old, bundles, "shared", ["sm80", "sm89"], name="moved")
        old.journal.append(done.id, {"log": "a line\n"})
        waiting = add(old, "later")
        old.parts.claim("dead")
        assert copy_store(old, store, print) == {"engines": 2, "builds": 2, "names": 1}
        assert copy_store(old, store, print) == {"engines": 0, "builds": 0, "names": 0}
        assert store.builds.page(None, 9).items == [*old.builds.page(None, 9).items, own]
        assert store.engines.all_of("moved") == old.engines.all_of("moved")
        built(old, bundles, "clash", name="own")
        with pytest.raises(trtbuild.InputError, match=r"(?s)Nothing was moved.*own"):
            copy_store(old, store, print)
    shutil.rmtree(tmp_path / "old")
    assert open_bundle(store, store.engines.get("moved", "sm80").id).plan == bundles["sm80"].plan
    assert list(store.journal.read(done.id, "log").values()) == ["a line\n"]
    assert stored(store, uploads_key(waiting.id)) == {"work/model": b"weights"}
    finish(store, store.parts.claim("w"), bundles)
    assert statuses(store, waiting) == ["succeeded"]


def test_scratch_space_of_a_dead_process_is_cleared(settings):
    (dead := settings.data_dir / "scratch/dead").mkdir(parents=True)
    dead.with_suffix(".lock").touch()
    with closing(Store(settings)) as store:
        assert (dead.exists(), store.files.scratch().is_dir()) == (False, True)
    assert list(dead.parent.iterdir()) == []


def test_a_moved_build_keeps_the_toolchain_that_its_key_was_made_for(store, tmp_path):
    with closing(Store(Settings(data_dir=tmp_path / "old"))) as old:
        capability = Capability(flavor="rtx", version="1.7.1", target="portable")
        old.builds.add(new_id("bld"), [part_for({}, capability)], None, "a.pt", {"target": "auto"})
        copy_store(old, store, print)
    assert store.parts.claim("a GPU worker").options == {"flavor": "rtx", "target": "portable"}


def test_a_name_never_points_at_only_some_of_its_targets(store, bundles):
    targets = ["sm80", "sm89", "portable"]
    parts = [NewPart(target, target, {"target": target}) for target in targets]
    build = store.builds.add(new_id("bld"), parts, None, "a.pt", {"target": ",".join(["auto", *targets])})
    while claim := store.parts.claim("w"):
        finish(store, claim, bundles)
    sm80, _, portable = store.builds.get(build.id).engine_ids
    store.engines.delete(sm80)
    store.names.point("live", build.id)  # the portable engine serves sm80 too
    store.names.delete("live")
    store.engines.delete(portable)
    with pytest.raises(ConflictError, match="no engine for sm80, portable"):
        store.names.point("live", build.id)


def test_an_engine_is_found_by_the_target_that_it_was_ordered_with(store, bundles):
    sm89, portable = built(store, bundles, targets=["sm89", "portable"], name="live").engine_ids
    assert [store.engines.get("live", target).id for target in ("sm89", "portable")] == [sm89, portable]
    with pytest.raises(NotFoundError, match="only for sm89"):
        store.engines.get(sm89, "portable")
