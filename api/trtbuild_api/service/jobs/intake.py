"""From a request to a job's record. Bad input is refused before a job exists."""

import asyncio
import functools
import hashlib
import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from starlette.datastructures import UploadFile

from trtbuild import BuildOptions, InputError, __version__
from trtbuild.facade import (
    identify,
    task_for,
)
from trtbuild_api.service.ids import new_id
from trtbuild_api.service.jobs.attempt import UNCHECKED
from trtbuild_api.service.jobs.capabilities import choose_capability, local_capabilities, local_capability
from trtbuild_api.service.jobs.folder import JobFolder, safe_filename
from trtbuild_api.service.jobs.placement import evaluation_queues, place
from trtbuild_api.service.jobs.process import run_child
from trtbuild_api.service.problems import ConflictError, DiskFullError, OverloadError, UnavailableError
from trtbuild_api.service.schemas import Build, Capability, Engine, Evaluation, EvaluationOptions
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store import Store
from trtbuild_api.service.store.builds import NOTHING_KNOWN, About, NewPart, Record
from trtbuild_api.service.store.bundles import has_whole_engine
from trtbuild_api.service.store.files import uploads_key
from trtbuild_api.service.store.space import Answer, writing_to

Uploads = Mapping[str, Sequence[UploadFile]]


class Intake:
    def __init__(self, store: Store, settings: Settings, own_target: str | None) -> None:
        self._store, self._settings, self._own_target = store, settings, own_target
        self._checks = asyncio.Semaphore(2)
        self._arriving = 0
        self._storage = ThreadPoolExecutor(16, "storage")

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        """Hold a place in the queue while an upload arrives, or refuse before it does."""
        queued = await asyncio.to_thread(self._store.builds.count_queued)
        if queued + self._arriving >= self._settings.max_queued_builds:
            raise OverloadError(
                f"The builds that are waiting have reached {self._settings.describe('max_queued_builds')}."
            )
        self._arriving += 1
        try:
            with writing_to(self._store.files.folder):
                yield
        finally:
            self._arriving -= 1

    async def submit(
        self,
        uploads: Uploads,
        variants: Sequence[BuildOptions],
        name: str | None,
        about: About = NOTHING_KNOWN,
    ) -> Build:
        """`variants` are the options, once for each target."""
        capabilities = await asyncio.to_thread(self._capabilities, variants)
        store, folder, build_id = self._store, self._store.files.scratch(), new_id("bld")
        job, options = JobFolder(folder, folder / "uploads"), variants[0].given()
        if variants[1:]:
            options["target"] = ",".join(variant.target for variant in variants)
        try:
            request = await asyncio.to_thread(_stage, job, uploads, variants[0])
            parts = {capability: part_for(request, capability) for capability in capabilities}
            missing = [x for x in parts if not await self.on_storage(has_whole_engine, store, parts[x].key)]
            for capability in missing:
                if not await self._check(job, options | parts[capability].options, capability):
                    parts[capability].options[UNCHECKED] = True
            filename = safe_filename(uploads["model"][0].filename)
            if not about.rebuilt_from:
                first = {field: hashes[0] for field, hashes in request["files"].items()}
                about = about._replace(source_sha256=first["model"], weights_sha256=first.get("weights"))
            record = functools.partial(
                store.builds.add, build_id, list(parts.values()), name, filename, options, about
            )
            if not missing:
                with suppress(ConflictError):  # an engine was deleted just now
                    return await self.on_storage(functools.partial(record, has_uploads=False))
            return await self._record(build_id, job, record)
        finally:
            await asyncio.to_thread(job.remove)

    async def submit_evaluation(
        self, engines: Sequence[Engine], dataset: UploadFile, options: EvaluationOptions
    ) -> Evaluation:
        """Of one of `engines`, which are a name's."""
        if not ((task := task_for(engines[0].manifest)).has_boxes or task.ranks_classes):
            raise InputError(
                "This engine gives neither detections nor classes, so it has no accuracy to measure."
            )
        engine, queue, target = place(
            engines, options.device, await asyncio.to_thread(self._evaluation_queues)
        )
        folder, job_id = self._store.files.scratch(), new_id("evl")
        job, part = JobFolder(folder, folder / "uploads"), NewPart(job_id, queue, {"target": target})
        try:
            sha256 = await asyncio.to_thread(job.add_upload, "dataset", dataset.filename, dataset.file)
            async with self._checks:
                await run_child("check", job, {}, self._settings)
            about = engine.id, safe_filename(dataset.filename), sha256, options.model_dump(exclude_unset=True)
            return await self._record(job_id, job, lambda: self._store.evaluations.add(job_id, part, *about))
        finally:
            await asyncio.to_thread(job.remove)

    def live_capabilities(self) -> set[Capability]:
        return (
            self._store.workers.live_capabilities()
            if self._settings.broker_url
            else set(local_capabilities())
        )

    def _evaluation_queues(self) -> set[str]:
        if self._settings.broker_url:
            return self._store.workers.evaluation_queues(live=True)
        return set(evaluation_queues(self._settings, local_capabilities()))

    async def on_storage(self, call: Callable[..., Answer], *arguments: Any) -> Answer:
        """On threads of its own, so that a storage that hangs holds up no lease and no poll."""
        return await asyncio.wrap_future(self._storage.submit(call, *arguments))

    async def _record(self, job_id: str, job: JobFolder, record: Callable[[], Record]) -> Record:
        store, key = self._store, uploads_key(job_id)
        await asyncio.to_thread(store.leftovers.expect, key)
        await self.on_storage(store.files.put, key, job.inputs)
        try:
            return await self.on_storage(record)  # which deletes the uploads of a build that ends at once
        except Exception:
            with suppress(UnavailableError, DiskFullError):
                await self.on_storage(store.leftovers.discard, key)
            raise

    def _capabilities(self, variants: Sequence[BuildOptions]) -> list[Capability]:
        if not self._settings.broker_url:
            return list(map(local_capability, variants))
        capabilities = self._store.workers.live_capabilities()
        return [choose_capability(options, capabilities, self._own_target) for options in variants]

    async def _check(self, job: JobFolder, options: dict[str, Any], capability: Capability) -> bool:
        """False leaves it to the worker."""
        if self._settings.broker_url and not await asyncio.to_thread(_can_build_here, capability):
            # Only the worker has that toolchain. RTX stands in for it, except where the parser decides.
            if not await asyncio.to_thread(_rtx_can_check, job.uploads("model")[0]):
                return False
            options = options | {"flavor": "rtx", "target": "portable"}
            options |= {"nms": "native"} if options.get("nms") == "efficient" else {}
        async with self._checks:
            await run_child("check", job, options, self._settings)
        return True


def _can_build_here(capability: Capability) -> bool:
    return any(
        (own.flavor, own.target) == (capability.flavor, capability.target) for own in local_capabilities()
    )


def _rtx_can_check(model: Path) -> bool:
    return any(own.flavor == "rtx" for own in local_capabilities()) and not identify(model).needs_parser


def _stage(job: JobFolder, uploads: Uploads, options: BuildOptions) -> dict[str, Any]:
    """Store the uploads. Returns everything that decides the engine, except the toolchain."""
    hashes = {
        field: [job.add_upload(field, upload.filename, upload.file) for upload in files]
        for field, files in uploads.items()
        if files
    }
    (model,) = job.uploads("model")
    return {
        "files": hashes,
        "options": options.model_dump(mode="json", exclude={"flavor", "target"}),
        "given": sorted(options.given().keys() - {"flavor", "target"})
        if identify(model).brings_options
        else None,
        "trtbuild": __version__,
    }


def part_for(request: dict[str, Any], capability: Capability) -> NewPart:
    """It names its toolchain: on another machine, `auto` could make a different engine under the same key."""
    key = hashlib.sha256(json.dumps([request, capability.queue], sort_keys=True).encode()).hexdigest()
    return NewPart(key, capability.queue, {"flavor": capability.flavor, "target": capability.target})
