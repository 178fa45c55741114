"""Builds and evaluations: start one, and follow it to its end."""

import json
import math
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import webencodings

from trtbuild_client import errors
from trtbuild_client.progress import Progress, Report, reporting
from trtbuild_client.records import Build, Evaluation
from trtbuild_client.session import Calls, given, segment, understanding
from trtbuild_client.uploads import File, file_part, one_or_many

AnyJob = TypeVar("AnyJob", Build, Evaluation)
_QUIET_SECONDS, _POLL_SECONDS = 5.0, 0.2


class Jobs(Calls):
    async def build(
        self,
        /,
        model: File,
        *,
        name: str | None = None,
        tags: str | Iterable[str] = (),
        weights: File | None = None,
        calibration: File | Iterable[File] = (),
        expected_build_id: str | None = None,
        force: bool = False,
        wait: bool = True,
        progress: Report | bool = True,
        timeout: float | None = None,
        **options: Any,
    ) -> Build:
        """Upload a file or a folder, and build it with `options`, which are those of `trtbuild.build`."""
        files = [("model", model), *(("calibration", file) for file in one_or_many(calibration))]
        files += [] if weights is None else [("weights", weights)]
        fields = options | {"name": name, "tags": tags, "force": force or None}
        fields["expected_build_id"] = expected_build_id
        return await self._submit(Build, "/v1/builds", files, fields, wait, progress, timeout)

    async def rebuild(
        self,
        /,
        ref: str,
        *,
        name: str | None = None,
        tags: str | Iterable[str] = (),
        calibration: File | Iterable[File] = (),
        expected_build_id: str | None = None,
        force: bool = False,
        wait: bool = True,
        progress: Report | bool = True,
        timeout: float | None = None,
        **options: Any,
    ) -> Build:
        """Build again from an engine's stored weights, with its options and then these."""
        files = [("calibration", file) for file in one_or_many(calibration)]
        fields = options | {"name": name, "tags": tags, "force": force or None}
        fields["expected_build_id"] = expected_build_id
        path = f"/v1/engines/{segment(ref)}/rebuild"
        return await self._submit(Build, path, files, fields, wait, progress, timeout)

    async def upgrade(
        self, name: str, *, wait: bool = True, progress: Report | bool = True, timeout: float | None = None
    ) -> Build:
        """Rebuild a name's engines for the server's TensorRT and GPU."""
        return await self._submit(
            Build, f"/v1/names/{segment(name)}/upgrade", [], {}, wait, progress, timeout
        )

    async def evaluate(
        self,
        /,
        ref: str,
        dataset: File,
        *,
        wait: bool = True,
        progress: Report | bool = True,
        timeout: float | None = None,
        **options: Any,
    ) -> Evaluation:
        """Score an engine on a zip or a folder. `options` are the route's form fields, such as `against`."""
        path = f"/v1/engines/{segment(ref)}/evaluations"
        return await self._submit(Evaluation, path, [("dataset", dataset)], options, wait, progress, timeout)

    async def get_build(self, build_id: str) -> Build:
        return await self._session.record(Build, "GET", f"/v1/builds/{segment(build_id)}")

    async def get_evaluation(self, evaluation_id: str) -> Evaluation:
        return await self._session.record(Evaluation, "GET", f"/v1/evaluations/{segment(evaluation_id)}")

    async def wait(
        self, job: AnyJob, *, progress: Report | bool = True, timeout: float | None = None
    ) -> AnyJob:
        """The job once it has succeeded. It goes on if the wait ends first."""
        with reporting(progress) as report:
            return await self._follow(job, report, timeout)

    async def cancel(self, job: AnyJob) -> AnyJob:
        return await self._session.record(type(job), "DELETE", _path(job))

    async def log(self, job: Build | Evaluation) -> str:
        """What the job and TensorRT have logged so far."""
        body, _ = await self._session.fetch("GET", f"{_path(job)}/log")
        return body.decode(errors="replace")

    async def _submit(
        self,
        kind: type[AnyJob],
        path: str,
        files: list[tuple[str, File]],
        fields: Mapping[str, Any],
        wait: bool,
        progress: Report | bool,
        timeout: float | None,
    ) -> AnyJob:
        form = {name: _form_text(name, value) for name, value in given(fields).items()}
        with reporting(progress) as report:
            with ExitStack() as stack:
                parts = await self._session.wire.run(lambda: [file_part(*x, stack, report) for x in files])
                job = await self._session.record(kind, "POST", path, data=form, files=parts)
            return await self._follow(job, report, timeout) if wait else job

    async def _follow(self, job: AnyJob, report: Report, timeout: float | None) -> AnyJob:
        deadline, reported = time.monotonic() + (math.inf if timeout is None else timeout), 0

        async def read_events() -> None:
            nonlocal reported
            quiet = min(_QUIET_SECONDS, max(deadline - time.monotonic(), 0.01))
            async with self._session.open("GET", f"{_path(job)}/events", timeout=quiet) as response:
                event, seen = b"", 0
                async for line in self._session.lines(response):
                    if time.monotonic() > deadline:
                        return
                    if line.startswith(b"event:"):
                        event = line[6:].strip()
                    # Each connection repeats the progress from its start.
                    elif line.startswith(b"data:") and event == b"progress" and (seen := seen + 1) > reported:
                        with understanding():
                            step, reported = Progress.model_validate_json(line[5:]), seen
                        report(step)

        while not job.has_ended:
            if time.monotonic() > deadline:
                raise errors.TimeLimitError(
                    f"{job.id} is still {job.status} after {timeout} s. It goes on: wait again, or cancel it."
                )
            # Events are only for show. The record decides, and asking for it tells if the server has gone.
            with suppress(errors.TransportError, errors.TimeLimitError, errors.ServiceError):
                await read_events()
            try:
                job = await self._session.record(type(job), "GET", _path(job))
            except errors.ClientError as error:
                error.add_note(f"The server had accepted the job as {job.id}.")
                raise
            if not job.has_ended:
                await self._session.wire.sleep(_POLL_SECONDS)
        if job.status != "succeeded":
            raise errors.JobError(job)
        return job


def _path(job: Build | Evaluation) -> str:
    return f"/v1/{'builds' if isinstance(job, Build) else 'evaluations'}/{segment(job.id)}"


def _form_text(name: str, value: Any) -> str:
    if isinstance(value, os.PathLike) and name == "names":  # the server reads no file that an option names
        return _read_text(Path(value).expanduser())
    if isinstance(value, os.PathLike):
        return Path(value).as_posix()
    if isinstance(value, Mapping):
        return json.dumps(dict(value))
    if isinstance(value, str) or not isinstance(value, Iterable):
        return str(value)
    texts = list(map(str, value))
    if name in ("names", "inputs", "outputs"):
        return json.dumps(texts)
    if any("," in text for text in texts):
        raise ValueError(f"None of {name} may hold a comma, because the server splits them there.")
    return ",".join(texts)


def _read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that a byte order mark announces, as the library reads it."""
    with suppress(UnicodeDecodeError):
        text: str = webencodings.decode(path.read_bytes(), "utf-8", "strict")[0]
        if "\0" not in text:  # UTF-16 without the mark would pass for UTF-8
            return text
    raise ValueError(f"{path} is not UTF-8 text. Save the file as UTF-8.")
