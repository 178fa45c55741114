"""One attempt at a job for one target, under a lease. It is the same in the server and in a worker."""

import asyncio
import functools
import json
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, TypeVar, get_args

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from trtbuild import TrtbuildError
from trtbuild.core.bundle.files import read_manifest
from trtbuild.core.bundle.manifest import Manifest
from trtbuild_api.service import observe
from trtbuild_api.service.jobs.folder import JobFolder, Kind
from trtbuild_api.service.jobs.placement import device_for
from trtbuild_api.service.jobs.process import Child, Handover
from trtbuild_api.service.problems import UnavailableError
from trtbuild_api.service.schemas import Score
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store import Store
from trtbuild_api.service.store.files import engine_key, uploads_key
from trtbuild_api.service.store.parts import Claim
from trtbuild_api.service.store.space import full_disk, is_full

Answer = TypeVar("Answer")
_REPORT_SECONDS = 0.2
_log = logging.getLogger("trtbuild_api.builds")


async def run_attempt(
    store: Store, settings: Settings, claim: Claim, handover: Handover | None = None
) -> None:
    """Cancelling this kills the child, and leaves the part's record as it is."""
    # In a shared store the lease runs out, and another attempt follows.
    seconds = settings.max_build_seconds if settings.is_shared else math.inf
    try:
        held = handover and handover.held.pop((claim.build_id, claim.options.get("target", "")), None)
        async with aclosing(held or Child(JobFolder(store.files.scratch()), settings)) as child:
            reporter = _Reporter(store, settings, claim, child.job)
            if claim.evaluated_id:
                score = await _while_leased(_evaluate(store, settings, claim, child), reporter)
                finish = functools.partial(store.parts.finish_evaluation, claim, score)
            else:
                with observe.BUILD_SECONDS.time():
                    built = await _while_leased(_build(store, settings, claim, child), reporter)
                finish = functools.partial(store.parts.finish, claim, *built)
        await _patiently(finish, seconds=seconds)
        return
    except TrtbuildError as error:
        reason = str(error)
    except Exception as error:
        _log.exception("Job %s failed outside its child process", claim.build_id)
        reason = f"The server could not run or store the {'evaluation' if claim.evaluated_id else 'build'}: {error}"
        reason = str(full_disk(store.files.folder)) if is_full(error) else reason
    await _patiently(
        store.reserve.draw_on, store.parts.fail, claim, reason, seconds=seconds, despite=Exception
    )


async def _while_leased(job: Awaitable[Answer], reporter: "_Reporter") -> Answer:
    work = asyncio.ensure_future(job)
    try:
        while not work.done():
            await asyncio.wait([work], timeout=_REPORT_SECONDS)
            if not await asyncio.to_thread(reporter.report):
                raise TrtbuildError("The attempt lost its lease.")  # so the store will not record this
        await asyncio.to_thread(reporter.report)
        return work.result()
    finally:
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)


async def _build(store: Store, settings: Settings, claim: Claim, child: Child) -> tuple[Manifest, bool]:
    """The stored engine's manifest, and whether it is the upload as it came."""
    seconds, job = settings.max_build_seconds, child.job
    if not job.checked.exists():
        job.inputs = await _patiently(
            store.files.get, uploads_key(claim.build_id), job.inputs, seconds=seconds
        )
        await child.check({"options": claim.options, "device": settings.device})
    await child.finish()
    manifest = read_manifest(job.bundle)
    await _patiently(store.files.put, engine_key(claim.engine_id), job.bundle, seconds=seconds)
    return manifest, job.as_uploaded.exists()


async def _evaluate(store: Store, settings: Settings, claim: Claim, child: Child) -> Score:
    options, job = dict(claim.options), child.job
    fetch = functools.partial(_patiently, store.files.get, seconds=settings.max_build_seconds)
    job.inputs = await fetch(uploads_key(claim.build_id), job.inputs)
    engine = await fetch(engine_key(str(claim.evaluated_id)), job.bundle)
    order = {"options": options, "engine": str(engine), "device": device_for(settings, options.pop("target"))}
    if against := options.get("against"):
        order["against"] = str(await fetch(engine_key(against), job.path / "against"))
    await child.check(order)
    await child.finish()
    return Score.model_validate_json(job.score.read_bytes())


async def _patiently(
    call: Callable[..., Answer], *arguments: Any, seconds: float, despite: type[Exception] = UnavailableError
) -> Answer:
    """Wait out a fault of the database or the storage."""
    retrying = AsyncRetrying(
        retry=retry_if_exception_type(despite),
        stop=stop_after_delay(seconds),
        wait=wait_fixed(1),
        reraise=True,
    )
    return await retrying(asyncio.to_thread, call, *arguments)


class _Reporter:
    """Sends on what the child has written, and keeps the lease."""

    def __init__(self, store: Store, settings: Settings, claim: Claim, job: JobFolder) -> None:
        self._store, self._claim, self._job = store, claim, job
        self._sent: dict[Kind, int] = dict.fromkeys(get_args(Kind), 0)
        self._renewed_at, self._renew_seconds = time.monotonic(), min(settings.lease_seconds / 4, 1)

    def report(self) -> bool:
        """False once the build is no longer ours. While the store is down, it goes on."""
        with suppress(Exception):
            fresh = {kind: self._job.whole_lines(kind, start) for kind, start in self._sent.items()}
            if any(fresh.values()):
                texts = {
                    kind: self._labelled(kind, lines.decode(errors="replace"))
                    for kind, lines in fresh.items()
                }
                self._store.journal.append(self._claim.build_id, texts)
                self._sent = {kind: start + len(fresh[kind]) for kind, start in self._sent.items()}
        with suppress(Exception):
            if time.monotonic() - self._renewed_at >= self._renew_seconds:
                self._renewed_at = time.monotonic()
                return self._store.parts.renew(self._claim)
        return True

    def _labelled(self, kind: Kind, text: str) -> str:
        if (target := self._claim.label) is None:
            return text
        lines = text.split("\n")[:-1]
        if kind == "log":
            return "".join(f"[{target}] {line}\n" for line in lines)
        return "".join(f"{json.dumps(json.loads(line) | {'target': target})}\n" for line in lines)
