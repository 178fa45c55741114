"""Where a server finds its engines: in the store, or among the bundles on its command line."""

import hashlib
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

from trtbuild import Bundle, InputError
from trtbuild_api.service.ids import check_name
from trtbuild_api.service.problems import NotFoundError
from trtbuild_api.service.schemas import Engine, Page


class Catalog(Protocol):
    """What inference needs to know of engines."""

    @property
    def revision(self) -> int:
        """Changes when a name or an engine has. Reading it never waits."""

    async def engines_of(self, ref: str) -> list[Engine]:
        """The engine with that id, or that name's engines."""

    async def bundle(self, engine_id: str) -> Bundle: ...

    async def page(
        self, cursor: int | None, limit: int, name: str | None = None, tags: Collection[str] = ()
    ) -> Page[Engine]: ...

    async def check_ready(self) -> None:
        """Raises if the engines cannot be looked up."""


class BundleCatalog:
    """A fixed set of bundles, each under its folder's name. They are read once, so later edits change nothing."""

    revision = 0

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths: dict[str, Path] = {}
        for path in paths:
            if (name := _name_of(path)) in self.paths:
                raise InputError(
                    f"{self.paths[name]} and {path} would both be served as {name}. Rename one of them."
                )
            self.paths[name] = path
        self._bundles: dict[str, Bundle] = {}
        self._engines: dict[str, Engine] = {}
        for name, path in self.paths.items():
            self._add(name, path)

    def _add(self, name: str, path: Path) -> None:
        try:
            bundle = Bundle.open(path)
        except InputError as error:
            raise InputError(f"Cannot serve {path}. {error}") from error
        # The manifest has every file's hash, so each server gives the same bundle the same id.
        own_id = "eng_" + hashlib.sha256(bundle.manifest.model_dump_json().encode()).hexdigest()[:20]
        created = datetime.fromtimestamp(path.stat().st_mtime, UTC)
        engine = Engine(id=own_id, names=[], created_at=created, manifest=bundle.manifest)
        self._engines.setdefault(own_id, engine).names.append(name)
        self._bundles[own_id] = bundle

    async def engines_of(self, ref: str) -> list[Engine]:
        if engines := [x for x in self._engines.values() if ref == x.id or ref in x.names]:
            return engines
        raise NotFoundError(
            f"There is no engine with the id or name {ref[:80]!r}. GET /v1/engines lists them."
        )

    async def bundle(self, engine_id: str) -> Bundle:
        return self._bundles[engine_id]

    async def page(
        self, cursor: int | None, limit: int, name: str | None = None, tags: Collection[str] = ()
    ) -> Page[Engine]:
        """In the command line's order. No engine here has a tag."""
        engines = [x for x in self._engines.values() if not tags and (not name or name in x.names)]
        start = cursor or 0
        end = start + limit
        return Page(items=engines[start:end], next=str(end) if end < len(engines) else None)

    async def check_ready(self) -> None:
        """It is in memory, and so always ready."""


def _name_of(path: Path) -> str:
    """`yard` for `yard.trt` or `yard.zip`. A link keeps its own name, and not its target's."""
    if not path.exists():
        raise InputError(f"Cannot serve {path}: it does not exist.")
    try:
        return check_name((path.name or Path.cwd().name).removesuffix(".zip").removesuffix(".trt"))
    except InputError as error:
        raise InputError(
            f"Cannot serve {path} under its own name. {error} Rename it, or link to it."
        ) from None
