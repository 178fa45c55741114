"""Open a stored bundle, checking its hashes, or zip it for a download."""

import io
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from trtbuild import Bundle, InputError
from trtbuild.core.bundle.files import source_files
from trtbuild_api.service.problems import NotFoundError, StoreError
from trtbuild_api.service.store.files import engine_key
from trtbuild_api.service.store.store import Store

Content = TypeVar("Content")


def open_bundle(store: Store, engine_id: str) -> Bundle:
    return _read(store, engine_id, Bundle.open)


def has_whole_engine(store: Store, key: str) -> bool:
    """A corrupt engine gives up its key, so that the same request builds a new one."""
    if engine_id := store.engines.with_key(key):
        with suppress(StoreError, NotFoundError):
            return bool(open_bundle(store, engine_id))
        store.engines.give_up_key(engine_id)
    return False


def zipped_source(store: Store, engine_id: str) -> bytes:
    """All that a rebuild reads, so a damaged plan does not stop one."""
    return zipped(_read(store, engine_id, source_files))


def zipped(files: Mapping[str, bytes]) -> bytes:
    """With no dates, so that the same files give the same bytes, and so the same cached build."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, file in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, file)
    return content.getvalue()


def _read(store: Store, engine_id: str, read: Callable[[Path], Content], fetch_again: bool = True) -> Content:
    folder = store.files.cached(engine_key(engine_id))
    try:
        return read(folder)
    except InputError as error:
        if store.files.forget(engine_key(engine_id)) and fetch_again:  # perhaps only our copy is damaged
            return _read(store, engine_id, read, fetch_again=False)
        store.engines.get(engine_id)  # a 404 if it was deleted meanwhile
        cause = str(error).replace(f"{store.files.folder}/", "").split(". ")[0].rstrip(".")
        raise StoreError(
            f"The stored engine {engine_id} is corrupt. {cause}. Submit its build again."
        ) from error
