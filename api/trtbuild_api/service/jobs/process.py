"""Start the child process, and turn how it ended into an error."""

import asyncio
import json
import os
import re
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import psutil

from trtbuild import BuildError, DeviceError, InputError, TrtbuildError, VerificationError
from trtbuild.facade import MIB, LimitError
from trtbuild_api.service.jobs.folder import JobFolder
from trtbuild_api.service.settings import Limits

_POLL_SECONDS = 0.05
_ERRORS = {kind.__name__: kind for kind in (InputError, LimitError, VerificationError, DeviceError)}
# The child reads strangers' files, and needs none of these.
_SECRETS = re.compile(r"AWS_.*|PGPASSWORD|TRTBUILD_(.*_URL|API_KEYS?)")


async def run_child(
    action: Literal["check", "build", "evaluate"], job: JobFolder, options: Mapping[str, Any], limits: Limits
) -> None:
    """Raises what the child raised. Cancelling this kills the child."""
    job.options.write_text(json.dumps(options))
    command = [
        sys.executable,
        "-P",
        "-m",
        "trtbuild_api.service.jobs.child",
        action,
        str(job.path),
        str(job.inputs),
    ]
    environment = {name: value for name, value in os.environ.items() if not _SECRETS.fullmatch(name)}
    noun = "evaluation" if job.uploads("dataset") else "build"
    with job.log.open("ab") as log:
        # Its own session, so that Ctrl-C reaches the server alone and the build is queued again, not failed.
        child = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
            env=environment,
        )
    try:
        status = await _wait_within_limits(child, limits, noun)
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()
    if status:
        raise _failure(job, status, noun)


async def _wait_within_limits(child: asyncio.subprocess.Process, limits: Limits, noun: str) -> int:
    """Memory is polled: a limit on address space would stop CUDA, which reserves far more than it uses."""
    started = time.monotonic()
    while True:
        with suppress(TimeoutError):
            return await asyncio.wait_for(child.wait(), _POLL_SECONDS)
        if time.monotonic() - started > limits.max_build_seconds:
            raise LimitError(f"The {noun} took more seconds than {limits.describe('max_build_seconds')}.")
        with suppress(psutil.Error):
            limits.check(
                "max_build_memory_mb",
                psutil.Process(child.pid).memory_info().rss / MIB,
                f"The {noun} used {{}} MiB",
            )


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
