"""Freeze a worker, the database, the broker and the storage at random moments, while clients build and infer."""

import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tests.cluster.farm import Farm, Scaling, listed
from tests.support.server import wait_for
from tests.support.services import S3, Postgres, Valkey, frozen

LEASE_SECONDS = 6
_UNFINISHED = ("queued", "running")


@dataclass
class Report:
    freezes: Counter = field(default_factory=Counter)
    submissions: Counter = field(default_factory=Counter)
    """By HTTP status."""
    endings: Counter = field(default_factory=Counter)
    errors: list = field(default_factory=list)
    answers: int = 0
    wrong_answers: int = 0
    slowest_answer: float = 0

    @property
    def met(self) -> bool:
        has_ended = self.endings.keys().isdisjoint(_UNFINISHED) and set(self.submissions) <= {202, 503}
        return has_ended and not self.wrong_answers and self.slowest_answer < 1


def freeze_at_random(replica, workers, services, count, longest_seconds, seed=0):
    """`services` are the database, the broker and the storage. Each kind has its turn in each four freezes."""
    report, chance, stop, accepted = Report(), random.Random(seed), threading.Event(), []
    loaded = Scaling()
    twins = [loaded.build(replica, name="steady")["id"] for _ in range(2)]
    assert loaded.answers(replica, "steady")

    def infer():
        while not stop.wait(0.05):
            start = time.monotonic()
            report.wrong_answers += not loaded.answers(replica, "steady")
            report.slowest_answer = max(report.slowest_answer, time.monotonic() - start)
            report.answers += 1

    def move():
        """Each move makes the replica look the name up again."""
        while not stop.wait(0.5):
            twins.reverse()
            replica.http.put("/v1/names/steady", json={"build_id": twins[0]})

    def build():
        while not stop.is_set():
            answer = Scaling().submit(replica, wait=False)
            report.submissions[answer.status_code] += 1
            if answer.is_success:
                accepted.append(answer.json()["id"])
                while not stop.wait(0.3) and replica.status(accepted[-1]) in ("queued", 503):
                    pass

    kinds = {"worker": workers} | dict(zip(("database", "broker", "storage"), zip(services), strict=True))
    turns = [kind for _ in range(0, count, 4) for kind in chance.sample(list(kinds), 4)][:count]
    with ThreadPoolExecutor(3) as threads:
        clients = [threads.submit(client) for client in (infer, move, build)]
        try:
            for kind in turns:
                time.sleep(chance.uniform(0, 2))
                with frozen(chance.choice(kinds[kind]).process):
                    time.sleep(chance.uniform(0.2, longest_seconds))
                report.freezes[kind] += 1
        finally:
            stop.set()
    for client in clients:
        client.result()
    with suppress(AssertionError):  # the endings say which did not
        wait_for(lambda: {replica.status(x) for x in accepted}.isdisjoint((*_UNFINISHED, 503)), every=0.5)
    builds = {build["id"]: build for build in listed(replica, "builds")}
    report.endings.update(builds[x]["status"] for x in accepted)
    report.errors = [builds[x]["error"] for x in accepted if builds[x]["error"]]
    return report


def freezes(count: int) -> Report:
    with (
        tempfile.TemporaryDirectory() as name,
        Postgres() as postgres,
        Valkey() as valkey,
        S3() as s3,
        Farm(Path(name), postgres, valkey, s3, lease_seconds=LEASE_SECONDS, device="cpu") as farm,
    ):
        workers = [farm.worker("sm89"), farm.worker("sm89")]
        farm.wait_for_workers(replica := farm.replica())
        return freeze_at_random(replica, workers, (postgres, valkey, s3), count, LEASE_SECONDS + 2)
