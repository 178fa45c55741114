"""Many records, dispatching a build, and each step's cost to the database: `python -m benchmarks.cluster`."""

import functools
import io
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path

import numpy as np
import psutil
import sqlalchemy as sa
from PIL import Image

from benchmarks.common import Ratio, medians_in_turn, seconds
from benchmarks.http_overhead import BODY
from examples.shapes.drawing import draw_scene
from tests.support.load import drive, post
from tests.support.running import MODEL, SHAPES, Running, trtbuild_server
from tests.support.services import AWS_SETTINGS, S3, Postgres, Valkey, tethered
from trtbuild_api.service.jobs.capabilities import local_capabilities
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store import Store
from trtbuild_api.service.store.builds import NewPart
from trtbuild_api.service.store.database import Database
from trtbuild_api.service.store.tables import BuildRow, EngineRow, NameRow, PartRow

MANY, FEW, WORKERS, QUEUED = 10_000, 100, 100, 100
LEASE = timedelta(seconds=Settings.model_fields["lease_seconds"].default)
_batches = itertools.count(2)


class Cluster(ExitStack):
    """One replica and one worker."""

    def __init__(self, folder: Path, postgres: Postgres, valkey: Valkey, s3: S3) -> None:
        super().__init__()
        urls = {"database": postgres.fresh_url(), "broker": valkey.fresh_url(), "storage": s3.fresh_url()}
        self.settings = {f"{name}_url": url for name, url in urls.items()}
        self.folder = folder

    def start(self) -> None:
        variables = {f"TRTBUILD_{name.upper()}": url for name, url in self.settings.items()}
        command = [sys.executable, "-m", "trtbuild_api", "worker", "--data-dir", str(self.folder)]
        with Path(os.devnull).open("w") as log:
            self.worker = self.enter_context(tethered(command, log, env=os.environ | variables))
        self.replica = self.enter_context(trtbuild_server(str(self.folder), device="cpu", **self.settings))
        self.database = self.enter_context(closing(Database(self.settings["database_url"])))
        while not self.replica.http.get("/v1/workers").json()["items"]:
            if self.worker.poll() is not None:
                raise RuntimeError("The worker exited")
            time.sleep(0.1)

    def fill(self, count: int) -> None:
        """Two real engines, then copies of the detector's record, each with a build and a name."""
        self.replica.submit(MODEL, name="relu", verify=False)
        self.replica.submit(SHAPES.read_bytes(), name="shapes", size=160, verify=False)
        with self.database.writing() as session:
            build = session.get_one(NameRow, "shapes").build
            for number in range(count - 2):
                when = {"created_at": build.created_at}
                engine = EngineRow(
                    id=f"eng_{number}", key=str(number), manifest=build.engines[0].manifest, **when
                )
                copy = BuildRow(id=f"bld_{number}", status="succeeded", filename="a.pt", options={}, **when)
                copy.engines = [engine]
                session.add(NameRow(name=f"copy-{number}", build=copy))
            session.flush()
            session.execute(sa.text("ANALYZE"))  # as autovacuum would, a minute later


def walk(server: Running) -> tuple[int, str]:
    """How many engines the pages hold, and the last page's cursor."""
    ids, cursor = set(), str(1 << 30)
    while True:
        page = server.http.get("/v1/engines", params={"cursor": cursor}).raise_for_status().json()
        ids |= {engine["id"] for engine in page["items"]}
        if not page["next"]:
            return len(ids), cursor
        cursor = page["next"]


def many_records(many: Running, few: Running) -> Iterator[Ratio]:
    def get_ms(server: Running, path: str) -> float:
        return 1e3 * seconds(lambda: server.http.get(path).raise_for_status())

    def post_ms(server: Running, request: bytes) -> float:
        outcome = drive(server.port, [request], 0.25)
        if list(outcome.statuses) != [200]:
            raise RuntimeError(f"The answers were {outcome.statuses}")
        return outcome.median_ms

    (count, last), (_, last_of_few) = walk(many), walk(few)
    yield Ratio("engines found by paging, to those stored", "engines", count, MANY, at_least=1, at_most=1)
    pages = {f"the first page of {what}": [f"/v1/{what}"] * 2 for what in ("engines", "builds", "names")}
    pages["the last page of engines"] = [f"/v1/engines?cursor={cursor}" for cursor in (last, last_of_few)]
    for what, paths in pages.items():
        turns = [functools.partial(get_ms, *pair) for pair in zip((many, few), paths, strict=True)]
        ours, peer = medians_in_turn(*turns, rounds=50)
        yield Ratio(f"{what}, among {MANY:,} and {FEW}", "ms", ours, peer, at_most=1.5)
    image = io.BytesIO()
    Image.fromarray(draw_scene(np.random.default_rng(0), 200, 260)[0]).save(image, "JPEG")
    for what, request in {
        "predict": post("/v1/engines/shapes/predict", image.getvalue(), "image/jpeg"),
        "a trivial engine at /v2": post("/v2/models/relu/infer", BODY, "application/json"),
    }.items():
        ours, peer = medians_in_turn(
            *(functools.partial(post_ms, s, request) for s in (many, few)), rounds=15
        )
        yield Ratio(f"{what}, among {MANY:,} and {FEW}", "ms", ours, peer, at_most=1.1)


def claim_ms(server: Running, database: Database) -> float:
    """From a build's record to its claim, by the database's clock. The first lease gives the claim's time."""
    build_id = server.submit(MODEL, wait=False, max_batch=next(_batches), verify=False)["id"]
    times = sa.select(BuildRow.created_at, PartRow.leased_until).join(PartRow).where(BuildRow.id == build_id)
    leased_until = None
    while leased_until is None:
        time.sleep(0.1)
        with database.reading() as session:
            created_at, leased_until = session.execute(times).one()
    while server.http.get(f"/v1/builds/{build_id}").json()["status"] == "running":
        time.sleep(0.1)
    return (leased_until - LEASE - created_at) / timedelta(milliseconds=1)


def whole_ms(server: Running) -> float:
    return 1e3 * seconds(lambda: server.submit(MODEL, max_batch=next(_batches), verify=False))


def dispatch(cluster: Cluster, folder: Path) -> Iterator[Ratio]:
    with (
        trtbuild_server(str(folder), device="cpu") as embedded,
        closing(Database(folder / "trtbuild.db")) as records,
    ):
        ours, peer = medians_in_turn(
            lambda: claim_ms(cluster.replica, cluster.database), lambda: claim_ms(embedded, records), rounds=9
        )
        yield Ratio("from accepting a build to its claim, to the embedded server", "ms", ours, peer)
        ours, peer = medians_in_turn(lambda: whole_ms(cluster.replica), lambda: whole_ms(embedded), rounds=9)
        yield Ratio("a trivial graph's whole build, to the embedded server", "ms", ours, peer)


def connections(cluster: Cluster, postgres: Postgres, valkey: Valkey) -> Iterator[Ratio]:
    def held(pid: int, port: int) -> int:
        return sum(own.raddr[1:] == (port,) for own in psutil.Process(pid).net_connections())

    replica, most = cluster.replica.process.pid, 0
    with ThreadPoolExecutor(1) as thread:
        request = b"GET /v1/builds HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"
        load = thread.submit(drive, cluster.replica.port, [request] * 32, 2)
        while not load.done():
            most = max(most, held(replica, postgres.port))
            time.sleep(0.05)
    yield Ratio(
        "a replica under load, to one at rest", "database connections", most, held(replica, postgres.port)
    )
    counts = [held(cluster.worker.pid, service.port) for service in (postgres, valkey)]
    yield Ratio("a worker's connections to the database, to the broker", "connections", counts[0], counts[1])


def steps(store: Store) -> dict[str, Callable[[], object]]:
    """What replicas and workers do again and again, with 100 workers and a full queue."""
    capabilities = list(local_capabilities())
    for number in range(WORKERS):
        store.workers.announce(f"wrk_{number}", capabilities, 1)
    for number in range(WORKERS + QUEUED):
        store.builds.add(
            f"bld_q{number}", [NewPart(f"q{number}", capabilities[0].queue, {})], None, "a.pt", {}
        )
    claim, *_ = filter(None, [store.parts.claim(f"wrk_{number}") for number in range(WORKERS)])

    queued = itertools.count(claim.serial + WORKERS)

    def sweep() -> None:
        store.parts.expire()
        store.parts.fail_unserved(store.workers.recent_queues(600), 600)
        store.parts.to_send()

    def accept() -> None:
        build_id = f"bld_n{next(_batches)}"
        store.builds.add(build_id, [NewPart(build_id, capabilities[0].queue, {})], None, "a.pt", {})

    return {
        "a replica's poll": lambda: store.database.poll(1e9, 0),
        "resolving a name": lambda: store.engines.all_of("shapes"),
        "a worker's heartbeat": lambda: store.workers.announce("wrk_0", capabilities, 1),
        "renewing a lease": lambda: store.parts.renew(claim),
        "appending to a log": lambda: store.journal.append(claim.build_id, {"log": "a line\n"}),
        "dropping a repeated message": lambda: store.parts.claim("wrk_0", serial=claim.serial),
        "finding a build's capability": store.workers.live_capabilities,
        "a sweep": sweep,
        "moving a name (one at a time)": lambda: store.names.point("moving", "bld_0"),
        "recording a build (one at a time)": accept,
        "claiming a part (one at a time)": lambda: store.parts.claim("wrk_0", serial=next(queued)),
    }


def unit_costs(cluster: Cluster, postgres: Postgres, repeats: int = 300) -> Iterator[Ratio]:
    def database_seconds() -> float:
        family = psutil.Process(postgres.process.pid).children()
        return sum(sum(member.cpu_times()[:2]) for member in family)

    settings = Settings.read(data_dir=cluster.folder, lease_seconds=3600, **cluster.settings)
    with closing(Store(settings)) as store:
        for what, step in steps(store).items():
            start, cpu_start = time.perf_counter(), database_seconds()
            for _ in range(repeats):
                step()
            wall, cpu = time.perf_counter() - start, database_seconds() - cpu_start
            yield Ratio(
                f"{what}: PostgreSQL's CPU time, to all", "ms", 1e3 * cpu / repeats, 1e3 * wall / repeats
            )


def measure() -> Iterator[Ratio]:
    os.environ.update(AWS_SETTINGS)
    with (
        tempfile.TemporaryDirectory() as name,
        Postgres(fsync=True) as postgres,
        Valkey() as valkey,
        S3() as s3,
    ):
        many, few = (Cluster(Path(name, size), postgres, valkey, s3) for size in ("many", "few"))
        with many:
            with few:
                for cluster, count in ((many, MANY), (few, FEW)):
                    cluster.start()
                    cluster.fill(count)
                yield from many_records(many.replica, few.replica)
            yield from dispatch(many, Path(name, "embedded"))
            yield from connections(many, postgres, valkey)
        yield from unit_costs(many, postgres)


if __name__ == "__main__":
    missed = False
    for ratio in measure():
        print(ratio, flush=True)
        missed |= not ratio.met
    sys.exit(missed)
