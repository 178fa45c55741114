"""Two replicas and two workers, all well. Leases are long here, so that nothing is taken for dead."""

import base64
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

from tests.cluster.farm import ATTEMPT, Farm, Scaling, engine_ids, infer, listed, log_of, succeeded
from tests.support import shapes
from tests.support.detections import assert_finds, json_rows
from tests.support.events import parse_events
from tests.support.server import assert_problem, wait_for
from trtbuild_api.service.schemas import Capability
from trtbuild_api.service.settings import Settings

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, postgres, valkey, s3):
    folder = tmp_path_factory.mktemp("cluster")
    with Farm(folder, postgres, valkey, s3, lease_seconds=600, visibility_seconds=1) as farm:
        ampere, ada = farm.worker("sm80", "sm86"), farm.worker("sm86", "sm89")
        a, b = farm.replica(), farm.replica()
        farm.wait_for_workers(a)
        yield SimpleNamespace(farm=farm, a=a, b=b, ampere=ampere, ada=ada)


@pytest.fixture
def broker(cluster):
    """A channel to the broker, with the workers' own settings."""
    from trtbuild_api.service.cluster.broker import make_app

    with make_app(Settings(**cluster.farm.settings)).connection_for_write() as connection:
        yield connection.default_channel


def queue_for(replica, target):
    from trtbuild_api.service.cluster.broker import broker_queue

    capabilities = [Capability(**x) for worker in listed(replica, "workers") for x in worker["offers"]]
    return next(broker_queue(x.queue) for x in capabilities if x.target == target)


def targets_of(replica, engine_id):
    return replica.http.get(f"/v1/engines/{engine_id}").json()["manifest"]["targets"]


def test_workers_are_listed_with_their_capabilities(cluster):
    workers = listed(cluster.b, "workers")
    capabilities = sorted(sorted((o["flavor"], o["target"]) for o in worker["offers"]) for worker in workers)
    assert capabilities == [[("rtx", "sm80"), ("rtx", "sm86")], [("rtx", "sm86"), ("rtx", "sm89")]]
    first = cluster.b.http.get("/v1/workers", params={"limit": 1}).json()
    second = cluster.b.http.get("/v1/workers", params={"limit": 1, "cursor": first["next"]}).json()
    assert [worker["id"] for worker in first["items"] + second["items"]] == [w["id"] for w in workers]


def test_build_through_one_replica_and_predict_through_the_other(cluster):
    (engine_id,) = cluster.a.build(name="shapes", target="sm89")["engine_ids"]
    picture, boxes, labels = shapes.scene(0)
    answer = cluster.b.predict("shapes", shapes.encode(picture)).raise_for_status().json()
    assert answer["engine_id"] == engine_id
    assert_finds(json_rows(answer["results"][0]), boxes, labels)
    plans = [replica.http.get("/v1/engines/shapes/plan").content for replica in (cluster.a, cluster.b)]
    assert plans[0] == plans[1] and len(plans[0]) > 100_000


def test_each_target_goes_to_a_worker_that_can_build_it_and_gives_an_engine(cluster):
    graph = Scaling()
    with cluster.farm.holding() as held:
        build_id = graph.start(cluster.a, name="both", target="sm80,sm89")
        pids = held(2)
        assert [sum(map(worker.runs, pids)) for worker in (cluster.ampere, cluster.ada)] == [1, 1]
        assert [worker["building"] for worker in listed(cluster.b, "workers")] == [[build_id]] * 2
    engines = succeeded(cluster.b, build_id)["engine_ids"]
    assert sorted(targets_of(cluster.b, engine) for engine in engines) == [["sm80"], ["sm89"]]
    for target in ("sm80", "sm89"):
        engine = cluster.b.http.get("/v1/engines/both", params={"target": target}).json()
        assert engine["manifest"]["targets"] == [target]
    assert graph.answers(cluster.b, "both")

    alone = graph.build(cluster.b, target="sm80")
    assert alone["cached"] and set(alone["engine_ids"]) < set(engines)


def test_a_build_waits_for_its_own_worker_as_a_number_in_json(cluster, broker):
    with cluster.farm.holding() as held:
        first, second = (Scaling().start(cluster.a, target="sm80") for _ in range(2))
        other = Scaling().start(cluster.a, target="sm89")
        held(2)
        assert [cluster.b.status(build) for build in (first, second, other)] == [
            "running",
            "queued",
            "running",
        ]
        queue = queue_for(cluster.a, "sm80")
        message = json.loads(wait_for(lambda: broker.client.lindex(queue, 0)))
        arguments, keywords, _ = json.loads(base64.b64decode(message["body"]))
        assert (message["content-type"], list(map(type, arguments)), keywords) == (
            "application/json",
            [int],
            {},
        )
    for build in (first, second, other):
        succeeded(cluster.b, build)


@pytest.mark.parametrize("fields", [{"target": "sm120"}, {"target": "sm89,sm120"}, {"flavor": "tensorrt"}])
def test_what_no_worker_can_build_is_refused_at_once(cluster, fields):
    before = listed(cluster.a, "builds")
    assert_problem(Scaling().submit(cluster.a, **fields), 422, "sm80", "sm86", "sm89")
    assert listed(cluster.a, "builds") == before


def test_identical_requests_at_once_build_once(cluster):
    graph, before = Scaling(), engine_ids(cluster.a)
    with cluster.farm.holding() as held, ThreadPoolExecutor() as threads:
        replicas = [cluster.a, cluster.b] * 2
        started = list(threads.map(lambda replica: graph.start(replica, target="sm86"), replicas))
        held()
    builds = [succeeded(cluster.a, build_id) for build_id in started]
    (engine_id,) = engine_ids(cluster.b) - before
    assert [build["engine_ids"] for build in builds] == [[engine_id]] * 4
    assert sorted(build["cached"] for build in builds) == [False, True, True, True]
    assert sum(log_of(cluster.b, build_id).count(ATTEMPT) for build_id in started) == 1


def test_progress_and_the_log_reach_the_other_replica_while_the_build_runs(cluster):
    text = ""
    with ExitStack() as hold:
        hold.enter_context(cluster.farm.holding())
        build_id = Scaling().start(cluster.a)
        wait_for(lambda: ATTEMPT in log_of(cluster.b, build_id))
        with cluster.b.http.stream("GET", f"/v1/builds/{build_id}/events") as stream:
            for chunk in stream.iter_text():
                text += chunk
                if ATTEMPT in text and '"running"' in text:
                    hold.close()
    events = parse_events(text)
    assert [data["status"] for kind, data in events if kind == "status"] == ["running", "succeeded"]
    assert any(data.get("fraction") is not None for _, data in events)
    assert text.count(ATTEMPT) == 1 and "Building with rtx" in log_of(cluster.b, build_id)


def test_cancelling_through_the_other_replica_stops_the_worker_s_process(cluster):
    before = engine_ids(cluster.a)
    with cluster.farm.holding() as held:
        running, queued = (Scaling().start(cluster.a, name="never") for _ in range(2))
        (pid,) = held()
        for build_id in (queued, running):
            assert cluster.b.http.delete(f"/v1/builds/{build_id}").json()["status"] == "cancelled"
        wait_for(lambda: not psutil.pid_exists(pid))
    after = Scaling().build(cluster.a)  # behind the cancelled ones, on the same worker
    assert engine_ids(cluster.a) - before == set(after["engine_ids"])
    assert [cluster.a.status(running), cluster.a.status(queued)] == ["cancelled"] * 2
    assert ATTEMPT not in log_of(cluster.a, queued)
    assert_problem(cluster.a.http.get("/v1/engines/never"), 404)


def test_a_build_that_crashes_fails_with_its_reason(cluster):
    with cluster.farm.holding() as held:
        build_id = Scaling().start(cluster.a)
        psutil.Process(*held()).kill()
        build = cluster.b.ended(build_id)
    assert build["status"] == "failed" and "killed by SIGKILL" in build["error"]


def test_the_other_replica_sees_a_name_move_and_an_engine_go(cluster):
    old, new = Scaling(), Scaling()
    first = old.build(cluster.a, name="moving")
    assert old.answers(cluster.b, "moving")
    (engine_id,) = new.build(cluster.a, name="moving")["engine_ids"]
    wait_for(lambda: new.answers(cluster.b, "moving"))
    cluster.a.http.put("/v1/names/moving", json={"build_id": first["id"]}).raise_for_status()
    wait_for(lambda: old.answers(cluster.b, "moving"))

    assert new.answers(cluster.b, engine_id)
    cluster.a.http.delete(f"/v1/engines/{engine_id}").raise_for_status()
    wait_for(lambda: infer(cluster.b, engine_id).status_code == 404)
    wait_for(lambda: f"Unloaded {engine_id}" in cluster.b.log.read_text())


def test_a_damaged_copy_on_a_replica_s_disk_is_fetched_again(cluster):
    graph = Scaling()
    (engine_id,) = graph.build(cluster.a)["engine_ids"]
    plan = cluster.b.http.get(f"/v1/engines/{engine_id}/plan").raise_for_status().content
    (copy,) = cluster.b.data_dir.rglob(f"{engine_id}/model.engine")
    copy.write_bytes(b"rot")
    assert graph.answers(cluster.b, engine_id)
    assert copy.read_bytes() == plan


def test_a_rebuild_for_another_target_through_the_other_replica(cluster):
    graph = Scaling()
    (engine_id,) = graph.build(cluster.a)["engine_ids"]
    fields = {"target": "sm80", "verify": False}
    answer = cluster.b.http.post(f"/v1/engines/{engine_id}/rebuild", data=fields).raise_for_status()
    (rebuilt,) = succeeded(cluster.a, answer.json()["id"])["engine_ids"]
    assert targets_of(cluster.a, rebuilt) == ["sm80"] and graph.answers(cluster.a, rebuilt)


def test_a_build_that_outlasts_the_visibility_timeout_runs_once(cluster, broker):
    import psycopg

    workers = cluster.ampere, cluster.ada
    with cluster.farm.holding() as held:
        build_id = Scaling().start(cluster.a, target="sm86")
        (pid,) = held()
        (idle,) = (worker for worker in workers if not worker.runs(pid))
        with psycopg.connect(cluster.farm.settings["database_url"]) as database:
            ((serial,),) = database.execute("SELECT serial FROM parts WHERE build_id = %s", [build_id])

        def delivered_again():
            broker.qos.restore_visible(interval=1)  # as every worker does, but seldom
            return f"Part {serial} needs no builder" in idle.log.read_text()

        wait_for(delivered_again)
        assert held() == [pid]
    assert len(succeeded(cluster.b, build_id)["engine_ids"]) == 1
    assert log_of(cluster.b, build_id).count(ATTEMPT) == 1


class MakesAFolder:
    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return os.mkdir, (str(self._path),)


def test_a_pickled_message_is_not_opened(cluster, broker, tmp_path):
    from trtbuild_api.service.cluster.broker import TASK, make_app

    make_app(Settings(**cluster.farm.settings)).send_task(
        TASK,
        [MakesAFolder(tmp_path / "opened")],
        queue=queue_for(cluster.a, "sm89"),
        serializer="pickle",
        connection=broker.connection.client,
    )
    wait_for(lambda: "Refusing to deserialize" in cluster.ada.log.read_text())
    Scaling().build(cluster.a)
    assert not (tmp_path / "opened").exists()
