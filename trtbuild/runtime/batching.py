"""A session's queue. A free slot takes whatever is waiting at once, so nobody waits for company."""

import bisect
import operator
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from trtbuild.core.errors import InputError
from trtbuild.runtime.threads import Threads

_TURN = operator.attrgetter("turn")


class Client:
    """Whoever asks: one request, or one video. Fair queues serve first the client that has had least."""

    def __init__(self) -> None:
        self._served_until: dict[object, int] = {}

    def next_turn(self, queue: object, clock: int, amount: int) -> int:
        turn = self._served_until[queue] = max(clock, self._served_until.get(queue, 0)) + amount
        return turn


@dataclass(slots=True)
class Job:
    kind: Hashable
    """Only jobs of equal kind share a batch."""
    payload: Any
    rows: int
    finish: Callable[[Any], None]
    """It gets the job's result, or an exception."""
    cancelled: Callable[[], bool]
    client: Client | None = None
    turn: int = 0
    queued_at: float = field(default_factory=time.perf_counter)


class Batcher:
    """Any thread may submit."""

    def __init__(self, run: Callable[[Any, list[Any]], list[Any]], slots: int, most_rows: int) -> None:
        """`run` takes a kind and its payloads, and gives a result for each."""
        self._run, self._free_slots, self._most_rows = run, slots, most_rows
        self._waiting: list[Job] = []
        self._lock, self._clock, self._closed = threading.Lock(), 0, False
        self._threads = Threads(slots, "trtbuild-run")
        self.on_batch: Callable[[list[Job], float, float], None] = lambda *_: None
        """It is told of each batch, and when its run started and ended."""

    def __len__(self) -> int:
        return len(self._waiting)

    def submit(self, *jobs: Job) -> None:
        with self._lock:
            if self._closed:
                raise InputError("The model is closed. Load it again.")
            for job in jobs:
                client, clock = job.client, self._clock
                job.turn = client.next_turn(self, clock, job.rows) if client else clock + job.rows
                bisect.insort(self._waiting, job, key=_TURN)
            for _ in range(min(len(jobs), self._free_slots)):
                self._threads.start(self._work)
                self._free_slots -= 1

    def close(self) -> None:
        """Blocks until what is waiting has run."""
        with self._lock:
            self._closed = True
        self._threads.wait()

    def _work(self) -> None:
        while batch := self._take():
            started = time.perf_counter()
            outcomes = self._outcomes(batch)
            self.on_batch(batch, started, time.perf_counter())
            for job, outcome in zip(batch, outcomes, strict=True):
                job.finish(outcome)

    def _take(self) -> list[Job]:
        """The job whose turn it is, and those of its kind that fit beside it. With none, the slot is free again."""
        batch: list[Job] = []
        with self._lock:
            room, passed_over, seen = self._most_rows, [], 0
            for job in self._waiting:
                if room <= 0:
                    break
                seen += 1
                if job.cancelled():
                    continue
                if not batch or (job.kind == batch[0].kind and job.rows <= room):
                    batch.append(job)
                    room -= job.rows
                else:
                    passed_over.append(job)
            self._waiting[:seen] = passed_over
            if batch:
                self._clock = max(self._clock, batch[0].turn)
            else:
                self._free_slots += 1
        return batch

    def _outcomes(self, batch: list[Job]) -> list[Any]:
        try:
            return self._run(batch[0].kind, [job.payload for job in batch])
        except Exception as error:
            # One request's fault must not fail its neighbours.
            if isinstance(error, InputError) and len(batch) > 1:
                return [outcome for job in batch for outcome in self._outcomes([job])]
            return [error] * len(batch)
