"""History, protection, evaluations' records and pruning, in both stores."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic import command

import trtbuild
from tests.store.test_store import add, built, finish, settings, store, stored  # noqa: F401
from tests.support.graphs import document, node
from trtbuild_api.service.problems import ConflictError
from trtbuild_api.service.schemas import PruneRule
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store import Store, database
from trtbuild_api.service.store.builds import About, NewPart
from trtbuild_api.service.store.files import engine_key
from trtbuild_api.service.store.move import copy_store
from trtbuild_api.service.store.pruning import prune

# ruff: noqa: F811


@pytest.fixture(scope="module")
def models():
    graphs = [document({"x": [1, width]}, node("relu", "x")) for width in (4, 5)]
    return [{"sm89": trtbuild.build(graph, target="sm89", verify=False)} for graph in graphs]


def test_rollbacks_walk_back_to_the_start(store, models):
    a, b, c = (built(store, models[0], key, name="live").id for key in "abc")
    assert store.names.roll_back("live", dry_run=True).build_id == b
    assert store.names.roll_back("live").build_id == b
    store.names.point("live", c)
    assert [store.names.roll_back("live").build_id for _ in range(2)] == [b, a]
    with pytest.raises(ConflictError, match="no earlier build"):
        store.names.roll_back("live")
    assert [move.build_id for move in store.names.get("live").history] == [a, b, c, b, c, b, a]


def test_a_protected_name_refuses_other_tensors_unless_forced(store, models):
    old = built(store, models[0], "a", name="live")
    store.names.point("live", None, True)
    new = built(store, models[1], "b", name="live")
    assert (new.status, [change.what for change in new.move.changes]) == ("failed", ["inputs", "outputs"])
    assert "1x5" in "".join(store.journal.read(new.id, "log").values())
    assert store.names.point("live", new.id, dry_run=True).refused
    with pytest.raises(ConflictError, match="is protected"):
        store.names.point("live", new.id)
    assert store.names.point("live", new.id, force=True).previous_build_id == old.id
    with pytest.raises(ConflictError, match=r"POST /v1/names/live/rollback\?force=true"):
        store.names.roll_back("live")
    assert store.names.roll_back("live", force=True).build_id == old.id


def test_of_those_who_expect_one_build_only_one_moves_the_name(store, models):
    def move(build):
        try:
            return store.names.point("live", build.id, expected=first.id, force=True).build_id
        except ConflictError as error:
            assert f"was expected at {first.id}" in str(error)

    first, *others = (built(store, models[0]) for _ in range(7))
    with pytest.raises(ConflictError, match="does not exist"):
        store.names.point("live", first.id, expected=first.id)
    store.names.point("live", first.id, expected="none")
    with pytest.raises(ConflictError, match="expected to be new"):
        store.names.point("live", others[0].id, expected="none", dry_run=True)
    with ThreadPoolExecutor(6) as people:
        (winner,) = filter(None, people.map(move, others))
    for change in (store.names.roll_back, store.names.delete):
        with pytest.raises(ConflictError, match=f"is at {winner}"):
            change("live", expected=first.id)
    assert [x.build_id for x in store.names.get("live").history] == [winner, first.id]
    assert store.names.roll_back("live", expected=winner).build_id == first.id


def test_a_build_expects_its_name_when_it_is_submitted_and_when_it_ends(store, models):
    def submit(build_id):
        part = NewPart("b", "sm89", {"target": "sm89"})
        return store.builds.add(build_id, [part], "live", "a.pt", {}, About(replaces=first.id))

    first = built(store, models[0], name="live")
    late, other = submit("bld_late"), add(store, name="live")
    with pytest.raises(ConflictError, match=f"is at {other.id}"):
        submit("bld_never")
    finish(store, store.parts.claim("w"), models[0])
    late = store.builds.get(late.id)
    assert (late.status, late.move.refused, len(late.engine_ids)) == ("failed", True, 1)
    assert store.names.get("live").build_id == other.id


def test_pruning_spares_names_their_history_and_busy_engines(store, models):
    a, b, _ = (built(store, models[0], key, name="live") for key in "abc")
    busy, loose, _ = (built(store, models[0], key) for key in "def")
    store.evaluations.add("evl_1", NewPart("evl_1", "q", {}), busy.engine_ids[0], "a.zip", "0" * 64, {})
    assert prune(store, PruneRule(older_than_days=1)).build_ids == []
    for dry_run in (True, False):
        pruned = prune(store, PruneRule(keep=1, keep_history=1), dry_run=dry_run)
        assert (pruned.build_ids, pruned.engine_ids) == ([a.id, loose.id], a.engine_ids + loose.engine_ids)
        assert bool(stored(store, engine_key(a.engine_ids[0]))) == dry_run
    assert store.names.roll_back("live").build_id == b.id
    store.engines.delete(busy.engine_ids[0])
    assert store.evaluations.page(None, 9).items == []


def test_history_and_evaluations_move_to_another_store(store, models, tmp_path):
    with closing(Store(Settings(data_dir=tmp_path / "old"))) as old:
        _, last = (built(old, models[0], key, name="live") for key in "ab")
        old.names.point("live", None, True)
        old.evaluations.add("evl_1", NewPart("evl_1", "q", {}), last.engine_ids[0], "a.zip", "0" * 64, {})
        assert copy_store(old, store, print) == {"engines": 2, "builds": 2, "names": 1, "evaluations": 1}
        assert store.names.get("live") == old.names.get("live")
        assert store.evaluations.get("evl_1") == old.evaluations.get("evl_1")


def test_schema_2_gets_the_history_that_its_builds_show(settings, monkeypatch):
    settings.data_dir.mkdir()
    upgrade = command.upgrade
    with monkeypatch.context() as patch:
        patch.setattr(command, "upgrade", lambda config, _: upgrade(config, "2"))
        engine = database.open_database(settings.database_url or settings.data_dir / "trtbuild.db")
    build = sa.text(
        "INSERT INTO builds (id, status, name, filename, options, cached, created_at, finished_at) "
        "VALUES (:id, 'succeeded', 'live', 'a.pt', '{}', false, '2026-01-01 00:00:00', '2026-01-01 00:00:01')"
    )
    with engine.begin() as connection:
        connection.execute(build, [{"id": "bld_a"}, {"id": "bld_b"}])
        connection.execute(sa.text("INSERT INTO names VALUES ('live', 'bld_a')"))
    engine.dispose()
    with closing(Store(settings)) as opened:
        assert [(x.build_id, x.previous_build_id, x.cause) for x in opened.names.get("live").history] == [
            ("bld_a", "bld_b", "unrecorded"),
            ("bld_b", "bld_a", "build"),
            ("bld_a", None, "build"),
        ]
