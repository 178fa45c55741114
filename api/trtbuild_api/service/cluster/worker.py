"""A Celery worker that announces its capabilities, and runs the parts that it is sent."""

import asyncio
import logging
import os
import threading
import time
from contextlib import suppress
from typing import Any

from celery import signals

from trtbuild_api.service.cluster.broker import TASK, broker_queue, check_broker, make_app
from trtbuild_api.service.ids import new_id
from trtbuild_api.service.jobs.attempt import run_attempt
from trtbuild_api.service.jobs.placement import evaluation_queues
from trtbuild_api.service.problems import UnavailableError
from trtbuild_api.service.schemas import Capability
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store import Store

_EXIT_SECONDS = 8
_log = logging.getLogger("trtbuild_api.worker")


class Worker:
    def __init__(self, store: Store, settings: Settings, capabilities: list[Capability]) -> None:
        self._store, self._settings, self._capabilities = store, settings, capabilities
        self._id, self._stopping = new_id("wrk"), threading.Event()
        self._evaluates = evaluation_queues(settings, capabilities)
        self._heart = threading.Thread(target=self._announce, daemon=True)
        self._queues = [*(x.queue for x in capabilities), *self._evaluates]
        self._slots, self._busy = threading.Semaphore(settings.parallel_builds), set[str]()
        self._takers = [
            threading.Thread(target=self._take_overdue, daemon=True) for _ in range(settings.parallel_builds)
        ]

    def run(self) -> None:
        """Until SIGTERM, after which the running builds finish."""
        check_broker(self._settings)
        app = make_app(self._settings)

        def build(serial: int) -> None:  # Celery takes neither a method nor a lambda
            self._build(serial)

        app.task(name=TASK)(build)
        # A receiver keeps Celery's own set-up off.
        signals.setup_logging.connect(lambda **_: None, weak=False)
        signals.worker_ready.connect(self._on_ready)
        signals.worker_shutting_down.connect(lambda **_: self._stopping.set(), weak=False)
        threading.Thread(target=self._exit_in_time, daemon=True).start()
        # Threads are enough: each build is a child process anyway.
        app.Worker(
            hostname=self._id,
            queues=list(map(broker_queue, self._queues)),
            pool_cls="threads",
            concurrency=self._settings.parallel_builds,
            quiet=True,
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        ).start()
        self._stopping.set()
        for thread in (*self._takers, self._heart):
            if thread.is_alive():
                thread.join()

    def _build(self, serial: int) -> None:
        """A part that is not started stays queued, and is sent again."""
        if not self._slots.acquire(timeout=1):
            return
        try:
            with suppress(UnavailableError):
                if claim := self._store.parts.claim(self._id, serial=int(serial)):
                    self._busy.add(claim.engine_id)
                    try:
                        asyncio.run(run_attempt(self._store, self._settings, claim))
                    finally:
                        self._busy.discard(claim.engine_id)
                else:
                    _log.info("Part %s needs no builder: it is taken, or its build has ended", serial)
        finally:
            self._slots.release()

    def _take_overdue(self) -> None:
        """Celery can stay deaf after a fault of its broker, so no part depends on a message alone."""
        while not self._stopping.wait(self._settings.lease_seconds / 4):
            try:
                if len(self._busy) < self._settings.parallel_builds and (
                    serial := self._store.parts.overdue(self._queues)
                ):
                    self._build(serial)
            except Exception as error:
                _log.warning("Cannot take an overdue part: %s", error)

    def _on_ready(self, **_: Any) -> None:
        _log.info("Worker %s can build %s", self._id, ", ".join(x.queue for x in self._capabilities))
        for thread in (*self._takers, self._heart):
            thread.start()

    def _exit_in_time(self) -> None:
        """Celery's shutdown talks to the broker, and goes on trying if that is frozen."""
        self._stopping.wait()
        idle_since = time.monotonic()
        while time.monotonic() - idle_since < _EXIT_SECONDS:
            time.sleep(0.2)
            if self._busy:
                idle_since = time.monotonic()
        _log.warning("The broker or the database does not answer. No build is running, so the worker exits.")
        os._exit(0)

    def _announce(self) -> None:
        workers, settings = self._store.workers, self._settings
        while not self._stopping.is_set():
            with suppress(OSError):
                (settings.data_dir / "worker-alive").touch()
            try:
                workers.announce(self._id, self._capabilities, settings.parallel_builds, self._evaluates)
            except Exception as error:
                _log.warning("Cannot announce this worker: %s", error)
            self._stopping.wait(min(settings.lease_seconds / 4, 5))
        with suppress(UnavailableError):
            workers.leave(self._id)
