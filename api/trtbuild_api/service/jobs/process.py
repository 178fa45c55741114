"""The parent's side of a job's child process: start it, hold it to the limits, and raise what it raised."""

import asyncio
import errno
import json
import os
import re
import signal
import sys
import time
from asyncio.subprocess import PIPE
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import psutil

from trtbuild import BuildError, DeviceError, InputError, TrtbuildError, VerificationError
from trtbuild.core.errors import LimitError
from trtbuild.core.files import MIB
from trtbuild_api.service.jobs.folder import JobFolder
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store.space import full_disk, has_room

_POLL_SECONDS, _HOLD_SECONDS = 0.05, 10
_ERRORS = {kind.__name__: kind for kind in (InputError, LimitError, VerificationError, DeviceError)}
# The child reads strangers' files, and needs none of these.
_SECRETS = re.compile(r"AWS_.*|PGPASSWORD|TRTBUILD_(.*_URL|API_KEYS?)")


class Child:
    """It checks a job's uploads, and does the job once it is told to. It owns the job's folder."""

    def __init__(self, job: JobFolder, limits: Settings) -> None:
        self.job, self._limits = job, limits
        self._process: asyncio.subprocess.Process | None = None

    async def check(self, order: Mapping[str, Any]) -> None:
        """Start the process, and wait until it has found nothing wrong."""
        job = self.job
        job.order.write_text(json.dumps(order))
        command = [sys.executable, "-P", "-m", f"{__package__}.child", str(job.path), str(job.inputs)]
        environment = {name: value for name, value in os.environ.items() if not _SECRETS.fullmatch(name)}
        with job.log.open("ab") as log:
            # Its own session, so that Ctrl-C reaches the server alone and the build is queued again, not failed.
            self._process = await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=log, stderr=log, start_new_session=True, env=environment
            )
        await self._wait(self._process, job.checked.exists)

    async def finish(self) -> None:
        assert self._process and self._process.stdin
        if self._process.returncode is None:
            self._process.stdin.write(b"\n")
        await self._wait(self._process, lambda: False)

    async def aclose(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()
        await asyncio.to_thread(self.job.remove)

    async def _wait(self, process: asyncio.subprocess.Process, is_enough: Callable[[], bool]) -> None:
        """Memory is polled: a limit on address space would stop CUDA, which reserves far more than it uses."""
        limits, started = self._limits, time.monotonic()
        noun = "evaluation" if self.job.uploads("dataset") else "build"
        while process.returncode is None and not is_enough():
            if time.monotonic() - started > limits.max_build_seconds:
                raise LimitError(f"The {noun} took more seconds than {limits.describe('max_build_seconds')}.")
            with suppress(psutil.Error):
                used = psutil.Process(process.pid).memory_info().rss / MIB
                limits.check("max_build_memory_mb", used, f"The {noun} used {{}} MiB")
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _POLL_SECONDS)
        if process.returncode:
            error = _failure(self.job, process.returncode, noun)
            # On a full disk the child cannot write why it failed, unless it has removed what did not fit.
            has_said_so = isinstance(error, InputError) and os.strerror(errno.ENOSPC) in str(error)
            if has_said_so or not await asyncio.to_thread(has_room, self.job.path):
                raise full_disk(limits.data_dir.absolute()) from error
            raise error


class Handover:
    """Children that have just read an upload, held for its build so that the model is not read again."""

    def __init__(self) -> None:
        self.held: dict[tuple[str, str], Child] = {}
        """By build and target. Whoever takes one out closes it."""
        self._timers = set[asyncio.Task[None]]()

    def hold(self, key: tuple[str, str], child: Child) -> None:
        self.held[key] = child
        self._timers.add(timer := asyncio.create_task(self._expire(key)))
        timer.add_done_callback(self._timers.discard)

    async def _expire(self, key: tuple[str, str]) -> None:
        """The build may have been cancelled, or taken by another replica."""
        try:
            await asyncio.sleep(_HOLD_SECONDS)
        finally:  # also when the server stops
            if child := self.held.pop(key, None):
                await child.aclose()


def _failure(job: JobFolder, status: int, noun: str) -> TrtbuildError:
    with suppress(OSError, ValueError):
        reported = json.loads(job.failure.read_text())
        return _ERRORS.get(reported["kind"], BuildError)(reported["message"])
    if status < 0:
        return BuildError(
            f"The {noun} process was killed by {signal.Signals(-status).name}. See the {noun}'s log."
        )
    last_line = job.log.read_text(errors="replace").strip().rpartition("\n")[2]
    return BuildError(f"The {noun} process crashed with status {status}: {last_line[:300]}")
