"""`kill -9` and SIGSTOP on each kind of process. Leases are short here, so that the dead are soon missed."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.cluster.farm import ATTEMPT, Farm, Scaling, engine_ids, infer, listed, log_of, succeeded
from tests.cluster.freezes import freeze_at_random
from tests.support.server import assert_problem, wait_for
from tests.support.services import frozen

pytestmark = pytest.mark.cluster
LEASE_SECONDS = 10


@pytest.fixture(scope="module")
def started(tmp_path_factory, postgres, valkey, s3):
    with Farm(tmp_path_factory.mktemp("cluster"), postgres, valkey, s3, lease_seconds=LEASE_SECONDS) as farm:
        workers = [farm.worker("sm89"), farm.worker("sm89")]
        yield SimpleNamespace(farm=farm, workers=workers, a=farm.replica(), b=farm.replica())


@pytest.fixture
def cluster(started):
    """With a new worker or replica for each that the last test killed."""
    started.workers = [started.farm.worker("sm89") if w.is_gone else w for w in started.workers]
    if started.a.process.poll() is not None:
        started.a = started.farm.replica()
    started.farm.wait_for_workers(started.b)
    started.engines_before = engine_ids(started.b)
    return started


def assert_one_engine_each(cluster, graphs_by_build):
    engines = []
    for build_id, graph in graphs_by_build.items():
        (engine_id,) = succeeded(cluster.b, build_id)["engine_ids"]
        assert graph.answers(cluster.b, engine_id)
        engines.append(engine_id)
    assert sorted(engine_ids(cluster.b) - cluster.engines_before) == sorted(engines)


def start(replica, count):
    graphs = [Scaling() for _ in range(count)]
    return {graph.start(replica): graph for graph in graphs}


def test_a_worker_killed_in_mid_build(cluster):
    with cluster.farm.holding() as held:
        builds = start(cluster.a, 1)
        (pid,) = held()
        wait_for(lambda: ATTEMPT in log_of(cluster.b, *builds))
        next(worker for worker in cluster.workers if worker.runs(pid)).kill()
    assert_one_engine_each(cluster, builds)
    assert log_of(cluster.b, *builds).count(ATTEMPT) >= 2
    cluster.farm.wait_for_workers(cluster.b)


def test_a_replica_killed_with_builds_running_and_queued(cluster):
    with cluster.farm.holding() as held:
        builds = start(cluster.a, 3)
        held(2)
        cluster.a.process.kill()
        cluster.a.process.wait()
    assert_one_engine_each(cluster, builds)


def test_the_broker_killed_with_all_its_messages(cluster, valkey):
    with cluster.farm.holding() as held:
        builds = start(cluster.a, 3)
        held(2)
        with valkey.down():
            builds |= start(cluster.b, 1)
    assert_one_engine_each(cluster, builds)


def test_the_database_killed(cluster, postgres):
    loaded = Scaling()
    (engine_id,) = loaded.build(cluster.a, name="loaded")["engine_ids"]
    cluster.engines_before.add(engine_id)
    assert loaded.answers(cluster.b, "loaded")
    with cluster.farm.holding() as held:
        builds = start(cluster.a, 1)
        held()
        postgres.kill()
    try:
        for path in ("/readyz", "/v1/engines", "/v1/builds", "/v1/names", "/v1/workers", "/v1/engines/other"):
            assert_problem(cluster.b.http.get(path), 503)
        assert_problem(Scaling().submit(cluster.b), 503)
        assert_problem(infer(cluster.b, "other"), 503)
        for path in ("/healthz", "/readyz?store=false", "/metrics"):
            assert cluster.b.http.get(path).status_code == 200
        assert loaded.answers(cluster.b, "loaded") and loaded.answers(cluster.b, engine_id)
    finally:
        postgres.start()
    for replica in (cluster.a, cluster.b):
        wait_for(lambda replica=replica: replica.http.get("/readyz").is_success)
    assert_one_engine_each(cluster, builds)


def test_storage_killed(cluster, s3):
    graphs = loaded, on_disk, elsewhere = [Scaling() for _ in range(3)]
    ids = [succeeded(cluster.a, build)["engine_ids"][0] for build in [g.start(cluster.a) for g in graphs]]
    cluster.engines_before.update(ids)
    assert loaded.answers(cluster.b, ids[0])
    cluster.b.http.get(f"/v1/engines/{ids[1]}/plan").raise_for_status()
    with cluster.farm.holding() as held:
        builds = start(cluster.a, 1)
        held()
        s3.kill()
    try:
        accepted = len(listed(cluster.b, "builds"))
        assert_problem(Scaling().submit(cluster.b), 503)
        assert_problem(infer(cluster.b, ids[2]), 503)
        assert len(listed(cluster.b, "builds")) == accepted
        for path in ("/readyz?store=false", "/metrics"):
            assert cluster.b.http.get(path).status_code == 200
        assert loaded.answers(cluster.b, ids[0]) and on_disk.answers(cluster.b, ids[1])
    finally:
        s3.start()
    wait_for(lambda: elsewhere.answers(cluster.b, ids[2]))
    assert_one_engine_each(cluster, builds)


def test_frozen_storage_holds_up_only_what_needs_it(cluster, s3):
    old, new = Scaling(), Scaling()
    builds = [
        succeeded(cluster.a, x)["id"] for x in (old.start(cluster.a, name="moving"), new.start(cluster.a))
    ]
    assert old.answers(cluster.b, "moving")
    assert new.answers(cluster.b, *succeeded(cluster.b, builds[1])["engine_ids"])
    with ThreadPoolExecutor(2) as clients, frozen(s3.process):
        refusals = [clients.submit(Scaling().submit, cluster.b) for _ in range(2)]
        wait_for(lambda: len(list(cluster.b.data_dir.glob("scratch/*/*/uploads"))) == 2)
        cluster.a.http.put("/v1/names/moving", json={"build_id": builds[1]}).raise_for_status()
        wait_for(lambda: new.answers(cluster.b, "moving"), every=0.1)
        assert not any(refusal.done() for refusal in refusals)
        for refusal in refusals:
            assert_problem(refusal.result(), 503, "storage")


def test_a_frozen_database_and_broker_give_503_and_let_a_worker_exit(cluster, postgres, valkey):
    (loaded := Scaling()).build(cluster.b, name="steady")
    assert loaded.answers(cluster.b, "steady")
    with ThreadPoolExecutor(20) as clients, frozen(postgres.process), frozen(valkey.process):
        cluster.workers[0].stop()
        answers = clients.map(cluster.b.http.get, ["/readyz", "/v1/builds"] * 10)
        assert loaded.answers(cluster.b, "steady")
        for answer in answers:
            assert_problem(answer, 503, "database")
        assert cluster.workers[0].process.wait(180) == 0
    wait_for(lambda: cluster.b.http.get("/readyz").is_success)


def test_a_build_ends_while_the_broker_is_frozen(cluster, valkey):
    with frozen(valkey.process):
        assert_one_engine_each(cluster, start(cluster.b, 1))


def test_a_few_freezes_at_random(cluster, postgres, valkey, s3):
    report = freeze_at_random(cluster.b, cluster.workers, (postgres, valkey, s3), count=4, longest_seconds=4)
    assert (list(report.endings), report.wrong_answers) == (["succeeded"], 0), report
    assert report.answers and set(report.submissions) <= {202, 503}


def test_a_worker_that_is_told_to_stop_finishes_its_build(cluster):
    with cluster.farm.holding() as held:
        builds = start(cluster.a, 1)
        (pid,) = held()
        worker = next(worker for worker in cluster.workers if worker.runs(pid))
        worker.stop()
        cluster.farm.wait_for_workers(cluster.b)
        assert worker.runs(pid)
    assert worker.process.wait(180) == 0
    assert cluster.b.status(*builds) == "succeeded"
    assert_one_engine_each(cluster, builds)
