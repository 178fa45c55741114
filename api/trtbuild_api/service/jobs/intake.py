"""Accept a build or an evaluation: check its uploads, store them, and queue it. Bad input leaves no record."""

import asyncio
import functools
import hashlib
import json
import os
import shutil
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import IO, Any, Protocol

from trtbuild import BuildOptions, InputError, __version__
from trtbuild.builder.frontends.read import identify
from trtbuild.core.tasks import task_for
from trtbuild_api.service.ids import new_id
from trtbuild_api.service.jobs.capabilities import choose_capability, local_capabilities, local_capability
from trtbuild_api.service.jobs.exports import export_key
from trtbuild_api.service.jobs.folder import AS_UPLOADED, EXPORT, UNCHECKED, JobFolder, safe_filename
from trtbuild_api.service.jobs.placement import evaluation_queues, place
from trtbuild_api.service.jobs.process import Child, Handover
from trtbuild_api.service.problems import ConflictError, DiskFullError, OverloadError, UnavailableError
from trtbuild_api.service.schemas import Build, Capability, Engine, Evaluation, EvaluationOptions
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store import Store
from trtbuild_api.service.store.builds import NOTHING_KNOWN, About, NewPart, Record
from trtbuild_api.service.store.bundles import has_whole_engine
from trtbuild_api.service.store.files import uploads_key
from trtbuild_api.service.store.space import Answer, writing_to


class Upload(Protocol):
    """A file that a client has sent."""

    filename: str | None

    @property
    def file(self) -> IO[bytes]: ...


Uploads = Mapping[str, Sequence[Upload]]


class Intake:
    def __init__(self, store: Store, settings: Settings, own_target: str | None, handover: Handover) -> None:
        self._store, self._settings, self._own_target = store, settings, own_target
        self._checks, self._handover = asyncio.Semaphore(2), handover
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
        export: str | None = None,
    ) -> Build:
        """`variants` are the options, once for each target. `export` names a runtime that a rebuild is for."""
        capabilities = await asyncio.to_thread(self._capabilities, variants)
        store, build_id = self._store, new_id("bld")
        job, options = JobFolder(store.files.scratch()), variants[0].given()
        if variants[1:]:
            options["target"] = ",".join(variant.target for variant in variants)
        try:
            may_run_plan = self._settings.run_uploaded_plans and not about.rebuilt_from
            request = await asyncio.to_thread(_stage, job, uploads, variants, may_run_plan)
            parts = {capability: part_for(request, capability) for capability in capabilities}
            if export:
                key = export_key(str(about.rebuilt_from), export)
                parts = {
                    x: NewPart(key, part.queue, part.options | {EXPORT: export}) for x, part in parts.items()
                }
            missing = [x for x in parts if not await self.on_storage(has_whole_engine, store, parts[x].key)]
            for capability in missing:
                if not await self._check(build_id, job, options | parts[capability].options, capability):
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
        self,
        engines: Sequence[Engine],
        dataset: Upload,
        options: EvaluationOptions,
        against: Sequence[Engine],
    ) -> Evaluation:
        """Of one of `engines`, which are a name's, and of one of `against` if there are any."""
        if not task_for(engines[0].manifest).metric:
            raise InputError(
                "This engine gives neither detections nor classes, so it has no accuracy to measure."
            )
        queues = await asyncio.to_thread(self._evaluation_queues)
        engine, other, queue, target = place(engines, against, options.device, queues)
        job_id, job = new_id("evl"), JobFolder(self._store.files.scratch())
        part = NewPart(job_id, queue, {"target": target} | ({"against": other.id} if other else {}))
        try:
            sha256 = await asyncio.to_thread(job.add_upload, "dataset", dataset.filename, dataset.file)
            async with self._checks, aclosing(self._child_for(job)) as child:
                await child.check({})
            about = engine.id, safe_filename(dataset.filename), sha256, options.model_dump(exclude_unset=True)
            return await self._record(job_id, job, lambda: self._store.evaluations.add(job_id, part, *about))
        finally:
            await asyncio.to_thread(job.remove)

    def live_capabilities(self) -> set[Capability]:
        if self._settings.broker_url:
            return self._store.workers.live_capabilities()
        return set(local_capabilities())

    def _evaluation_queues(self) -> set[str]:
        if self._settings.broker_url:
            return self._store.workers.live_queues()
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

    async def _check(
        self, build_id: str, job: JobFolder, options: dict[str, Any], capability: Capability
    ) -> bool:
        """Raise what a build would raise for its input. False leaves that check to the worker."""
        if self._settings.broker_url and options.get("tune"):  # only the worker knows if it has a GPU
            return False
        if self._settings.broker_url and not await asyncio.to_thread(_can_build_here, capability):
            # Only the worker has that toolchain. RTX stands in for it, except where the parser decides.
            if not await asyncio.to_thread(_rtx_can_check, job.uploads("model")[0]):
                return False
            options = options | {"flavor": "rtx", "target": "portable"}
            options |= {"nms": "native"} if options.get("nms") == "efficient" else {}
        async with self._checks, AsyncExitStack() as stack:
            child = await stack.enter_async_context(aclosing(self._child_for(job)))
            will_build = await asyncio.to_thread(self._has_free_slot) and await asyncio.to_thread(
                _link, child.job
            )
            await child.check({"options": options | {UNCHECKED: True}, "device": self._settings.device})
            if will_build:
                self._handover.hold((build_id, capability.target), child)
                stack.pop_all()
        return True

    def _child_for(self, job: JobFolder) -> Child:
        return Child(JobFolder(self._store.files.scratch(), job.inputs), self._settings)

    def _has_free_slot(self) -> bool:
        """Whether a new build would start here at once. One that must wait holds no model in memory."""
        settings = self._settings
        if settings.broker_url:
            return False
        return len(self._store.builds.unfinished()) + len(self._handover.held) < settings.parallel_builds


def _link(job: JobFolder) -> bool:
    """Give the job hard links to its uploads, which are about to move into the store. Not every disk has them."""
    with suppress(OSError):
        job.inputs = shutil.copytree(job.inputs, job.path / "uploads", copy_function=os.link)
        return True
    return False


def _can_build_here(capability: Capability) -> bool:
    return any(
        (own.flavor, own.target) == (capability.flavor, capability.target) for own in local_capabilities()
    )


def _rtx_can_check(model: Path) -> bool:
    return any(own.flavor == "rtx" for own in local_capabilities()) and not identify(model).needs_parser


def _stage(
    job: JobFolder, uploads: Uploads, variants: Sequence[BuildOptions], may_run_plan: bool
) -> dict[str, Any]:
    """Store the uploads. Returns everything that decides the engine, except the toolchain."""
    hashes = {
        field: [job.add_upload(field, upload.filename, upload.file) for upload in files]
        for field, files in uploads.items()
        if files
    }
    model, options = identify(job.uploads("model")[0]), variants[0]
    given = sorted(options.given().keys() - {"flavor", "target"})
    request = {
        "files": hashes,
        "options": options.model_dump(mode="json", exclude={"flavor", "target"}),
        "given": given if model.brings_options else None,
        "trtbuild": __version__,
    }
    if may_run_plan and model.is_rebuild and hashes.keys() == {"model"} and not variants[1:]:
        named = [name for name in ("flavor", "target") if getattr(options, name) not in ("auto", "current")]
        request[AS_UPLOADED] = given + named
    return request


def part_for(request: dict[str, Any], capability: Capability) -> NewPart:
    """It names its toolchain: on another machine, `auto` could make a different engine under the same key."""
    key = hashlib.sha256(json.dumps([request, capability.queue], sort_keys=True).encode()).hexdigest()
    options = {"flavor": capability.flavor, "target": capability.target}
    if AS_UPLOADED in request:
        options[AS_UPLOADED] = request[AS_UPLOADED]
    return NewPart(key, capability.queue, options)
