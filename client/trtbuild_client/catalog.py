"""What the server keeps: lists, names, downloads and pruning."""

import hashlib
import json
import os
import secrets
import zipfile
import zlib
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from trtbuild_client import errors
from trtbuild_client.jobs import Jobs
from trtbuild_client.progress import Report
from trtbuild_client.records import (
    Build,
    Engine,
    Evaluation,
    Gate,
    MovedName,
    Name,
    NameHistory,
    Page,
    PastMove,
    Pruned,
)
from trtbuild_client.session import AnyRecord, given, segment, understanding
from trtbuild_client.uploads import one_or_many

AnyPage = TypeVar("AnyPage", bound=Page[Any] | NameHistory)
_PAGE_SIZE = 100


class Catalog(Jobs):
    def builds(
        self,
        *,
        name: str | None = None,
        tags: str | Iterable[str] = (),
        status: str | None = None,
        source_sha256: str | None = None,
    ) -> AsyncGenerator[Build]:
        """Newest first. As with every list, pages are fetched as they are needed."""
        query = {"name": name, "tag": one_or_many(tags), "status": status, "source_sha256": source_sha256}
        return self._items(Page[Build], "/v1/builds", query)

    def engines(self, *, name: str | None = None, tags: str | Iterable[str] = ()) -> AsyncGenerator[Engine]:
        return self._items(Page[Engine], "/v1/engines", {"name": name, "tag": one_or_many(tags)})

    def evaluations(
        self, ref: str | None = None, *, status: str | None = None, dataset_sha256: str | None = None
    ) -> AsyncGenerator[Evaluation]:
        path = "/v1/evaluations" if ref is None else f"/v1/engines/{segment(ref)}/evaluations"
        return self._items(Page[Evaluation], path, {"status": status, "dataset_sha256": dataset_sha256})

    def names(self) -> AsyncGenerator[Name]:
        return self._items(Page[Name], "/v1/names", {})

    async def history(self, name: str) -> AsyncGenerator[PastMove]:
        """A name's moves, newest first."""
        async for page in self._pages(NameHistory, f"/v1/names/{segment(name)}", {}):
            for move in page.history:
                yield move

    async def get_engine(self, ref: str, *, target: str | None = None) -> Engine:
        return await self._session.record(
            Engine, "GET", f"/v1/engines/{segment(ref)}", query={"target": target}
        )

    async def delete_engine(self, ref: str) -> None:
        await self._session.fetch("DELETE", f"/v1/engines/{segment(ref)}")

    async def get_name(self, name: str) -> Name:
        found = await self._session.record(Name, "GET", f"/v1/names/{segment(name)}", query={"limit": 1})
        return Name.model_validate(found.model_dump(exclude={"history", "next"}))

    async def move(
        self,
        name: str,
        build: Build | str,
        *,
        protected: bool | None = None,
        gate: Gate | None = None,
        expected_build_id: str | None = None,
        force: bool = False,
        dry_run: bool = False,
    ) -> MovedName:
        """Point a name, new or old, at a build. With `expected_build_id`, only if it is at that one now."""
        build_id = build.id if isinstance(build, Build) else build
        target = given({"build_id": build_id, "protected": protected, "expected_build_id": expected_build_id})
        target |= {"gate": gate.model_dump()} if gate else {}
        path, query = f"/v1/names/{segment(name)}", {"force": force, "dry_run": dry_run}
        return await self._session.record(
            MovedName, "PUT", path, query=query, json=target, repeatable=dry_run
        )

    async def protect(self, name: str, protected: bool = True) -> Name:
        """Make a name refuse moves that change its classes, tensors or settings, unless they are forced."""
        path = f"/v1/names/{segment(name)}"
        return await self._session.record(
            MovedName, "PUT", path, json={"protected": protected}, repeatable=True
        )

    async def set_gate(self, name: str, gate: Gate | None) -> Name:
        """Make a name refuse moves that lose more accuracy than `gate` allows. `None` removes it."""
        target = {"gate": gate.model_dump() if gate else False}
        return await self._session.record(
            MovedName, "PUT", f"/v1/names/{segment(name)}", json=target, repeatable=True
        )

    async def rollback(
        self, name: str, *, expected_build_id: str | None = None, force: bool = False, dry_run: bool = False
    ) -> MovedName:
        """Undo a name's last move. Each call goes one further back."""
        path, query = f"/v1/names/{segment(name)}/rollback", {"force": force, "dry_run": dry_run}
        expectation = given({"expected_build_id": expected_build_id}) or None
        return await self._session.record(
            MovedName, "POST", path, query=query, json=expectation, repeatable=dry_run
        )

    async def delete_name(self, name: str, *, force: bool = False) -> None:
        await self._session.fetch("DELETE", f"/v1/names/{segment(name)}", query={"force": force})

    async def prune(
        self,
        *,
        older_than_days: float | None = None,
        keep: int | None = None,
        keep_history: int | None = None,
        dry_run: bool = False,
    ) -> Pruned:
        """Remove old builds and their engines, except what names need."""
        rule = given({"older_than_days": older_than_days, "keep": keep, "keep_history": keep_history})
        return await self._session.record(
            Pruned, "POST", "/v1/prune", query={"dry_run": dry_run}, json=rule, repeatable=dry_run
        )

    async def download_plan(
        self, ref: str, path: str | os.PathLike[str], *, target: str | None = None, file: str = "model.engine"
    ) -> Path:
        """Save a bare plan, checked against the manifest's hash."""
        engine = await self.get_engine(ref, target=target)  # by id from here on, since a name may move
        stored = engine.manifest.files.get(file)

        def is_whole(saved: Path) -> bool:
            with saved.open("rb") as content:
                digest = hashlib.file_digest(content, "sha256").hexdigest()
            return stored is not None and digest == stored.sha256

        route = f"/v1/engines/{segment(engine.id)}/plan"
        return (await self._download(route, {"file": file}, path, is_whole))[0]

    async def download_bundle(
        self, ref: str, path: str | os.PathLike[str], *, target: str | None = None
    ) -> Path:
        """Save the bundle as a zip, which `trtbuild.load` takes as it is."""
        route = f"/v1/engines/{segment(ref)}/bundle"
        return (await self._download(route, {"target": target}, path, _is_whole_zip))[0]

    async def download_export(
        self,
        ref: str,
        format: Literal["ultralytics", "deepstream"],
        path: str | os.PathLike[str],
        *,
        target: str | None = None,
        progress: Report | bool = True,
        timeout: float | None = None,
    ) -> list[str]:
        """Save Ultralytics' `.engine` or a zip for DeepStream, built first if need be. Returns notes on using it."""
        engine = await self.get_engine(ref, target=target)
        route = f"/v1/engines/{segment(engine.id)}/exports/{segment(format)}"
        is_whole = _is_whole_zip if format == "deepstream" else Path.exists
        try:
            _, headers = await self._download(route, {}, path, is_whole)
        except errors.ConflictError:
            await self._submit(Build, route, [], {}, True, progress, timeout)
            _, headers = await self._download(route, {}, path, is_whole)
        with understanding():
            return list(json.loads(headers.get("Trtbuild-Notes", "[]")))

    async def _download(
        self, route: str, query: dict[str, Any], to: str | os.PathLike[str], is_whole: Callable[[Path], bool]
    ) -> tuple[Path, Mapping[str, str]]:
        """With the answer's headers."""
        path, session = Path(to).expanduser(), self._session
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder. Give the path of the file to write.")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{secrets.token_hex(8)}.partial")

        async def attempt() -> Mapping[str, str]:
            with partial.open("wb") as file:
                async with session.open("GET", route, query) as response:
                    async for chunk in session.wire.chunks(response):
                        file.write(chunk)
                file.flush()
                await session.wire.run(lambda: os.fsync(file.fileno()))
            if not await session.wire.run(lambda: is_whole(partial)):
                raise errors.TransportError(f"The download arrived damaged, so {path} was not written.")
            return response.headers

        try:
            headers = await session.retrying(attempt, repeatable=True)
            return partial.replace(path), headers
        finally:
            partial.unlink(missing_ok=True)

    async def _items(
        self, kind: type[Page[AnyRecord]], path: str, query: dict[str, Any]
    ) -> AsyncGenerator[AnyRecord]:
        async for page in self._pages(kind, path, query):
            for item in page.items:
                yield item

    async def _pages(self, kind: type[AnyPage], path: str, query: dict[str, Any]) -> AsyncGenerator[AnyPage]:
        query = query | {"limit": _PAGE_SIZE}
        while True:
            yield (page := await self._session.record(kind, "GET", path, query=query))
            if page.next is None:
                return
            query["cursor"] = page.next


def _is_whole_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error):
        return False
