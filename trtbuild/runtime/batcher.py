"""Gather requests into batches. A free worker takes whatever is waiting at once, so nobody waits for company."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from trtbuild.core.errors import InputError

Runner = Callable[[Any, list[Any]], list[Any]]
"""From a kind and its payloads, to one result for each."""


def _settle_all(jobs: list["Job"], started: float, ended: float) -> None:
    for job in jobs:
        with suppress(InvalidStateError):  # another thread may cancel it at any moment
            job.settle()


@dataclass(slots=True)
class Job:
    kind: Hashable
    """Only jobs of equal kind share a batch."""
    payload: Any
    rows: int
    future: Any = field(default_factory=Future)
    """A thread's future or an event loop's. If it is cancelled in time, the job is never run."""
    deliver: Callable[[list["Job"], float, float], None] = _settle_all
    """The worker calls it once for each batch, with the jobs that share it and when the run started and ended."""
    outcome: Any = None
    queued_at: float = field(default_factory=time.perf_counter)

    def settle(self) -> None:
        future, outcome = self.future, self.outcome
        if not future.done():
            (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)


class Batcher:
    """One thread for each runner. Any thread may submit."""

    def __init__(self, runners: Sequence[Runner], max_rows: int) -> None:
        self._max_rows = max_rows
        self._waiting: deque[Job] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._threads = [threading.Thread(target=self._work, args=(run,), daemon=True) for run in runners]
        for thread in self._threads:
            thread.start()

    def __len__(self) -> int:
        return len(self._waiting)

    def submit(self, *jobs: Job) -> None:
        """Returns at once. Each answer arrives in its job's future."""
        with self._changed:
            self._waiting.extend(jobs)
            self._changed.notify(len(jobs))

    def close(self) -> None:
        """Blocks until what is waiting has run."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _work(self, run: Runner) -> None:
        while batch := self._take():
            _run_and_deliver(run, batch)
            del batch  # an idle worker must not hold the last images

    def _take(self) -> list[Job]:
        """The oldest job, and those of its kind that fit beside it. Empty once closed."""
        batch: list[Job] = []
        with self._changed:
            while not batch and (self._waiting or not self._closed):
                if not self._waiting:
                    self._changed.wait()
                room, passed_over = self._max_rows, []
                while self._waiting and room > 0:
                    job = self._waiting.popleft()
                    if job.future.cancelled():
                        continue
                    if not batch or (job.kind == batch[0].kind and job.rows <= room):
                        batch.append(job)
                        room -= job.rows
                    else:
                        passed_over.append(job)
                self._waiting.extendleft(reversed(passed_over))
        return batch


def _run_and_deliver(run: Runner, batch: list[Job]) -> None:
    started = time.perf_counter()
    for job, outcome in zip(batch, _outcomes(run, batch), strict=True):
        job.outcome = outcome
    ended = time.perf_counter()
    for deliver in {job.deliver for job in batch}:
        deliver([job for job in batch if job.deliver == deliver], started, ended)


def _outcomes(run: Runner, batch: list[Job]) -> list[Any]:
    """A result or an exception for each job."""
    try:
        return run(batch[0].kind, [job.payload for job in batch])
    except Exception as error:
        # One request's fault must not fail its neighbours.
        if isinstance(error, InputError) and len(batch) > 1:
            return [outcome for job in batch for outcome in _outcomes(run, [job])]
        return [error] * len(batch)
