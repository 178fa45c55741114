"""`Store`: the records and the files, opened together."""

import logging
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock, Timeout

from trtbuild import InputError
from trtbuild.core.install import require_extra
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store.builds import Builds
from trtbuild_api.service.store.database import Database
from trtbuild_api.service.store.engines import Engines
from trtbuild_api.service.store.evaluations import Evaluations
from trtbuild_api.service.store.files import Files
from trtbuild_api.service.store.journal import Journal
from trtbuild_api.service.store.leftovers import Leftovers
from trtbuild_api.service.store.names import Names
from trtbuild_api.service.store.parts import Parts
from trtbuild_api.service.store.space import Reserve, writing_to
from trtbuild_api.service.store.workers import Workers

_log = logging.getLogger("trtbuild_api.storage")


class Store:
    """A file is in place before its record exists, and outlives it."""

    def __init__(self, settings: Settings) -> None:
        folder = settings.data_dir.absolute()
        if settings.database_url or settings.storage_url:
            require_extra("cluster", "A cluster", "boto3", "celery", "psycopg", "redis")
            _refuse_half_a_move(folder, settings)
        self.reserve = Reserve(folder, is_needed=not settings.database_url)
        """Run whatever deletes through this, so that it works on a full disk too."""
        self.reserve.draw_on(self._open, folder, settings)

    def _open(self, folder: Path, settings: Settings) -> None:
        with ExitStack() as stack:
            try:
                with writing_to(folder):
                    folder.mkdir(parents=True, exist_ok=True)
                    if not settings.is_shared:
                        stack.callback(_own(folder).release)
                    self.files = _open_files(folder, settings)
            except OSError as error:
                raise InputError(f"Cannot use {folder} for data: {error.strerror}.") from error
            stack.callback(self.files.close)
            self.database = Database(settings.database_url or folder / "trtbuild.db", settings.lease_seconds)
            stack.callback(self.database.close)
            self.leftovers = Leftovers(self.database, self.files)
            self.builds = Builds(self.database, self.files)
            self.evaluations = Evaluations(self.database, self.files)
            self.parts = Parts(self.database, self.files, settings.lease_seconds)
            self.engines = Engines(self.database, self.files)
            self.names = Names(self.database)
            self.journal = Journal(self.database)
            self.workers = Workers(self.database, settings.lease_seconds)
            if not settings.is_shared and not self.database.fault:
                self._look_for_lost_engines()
            self.close = stack.pop_all().close

    def _look_for_lost_engines(self) -> None:
        if not (count := len(self.leftovers.unknown_engines())):
            return
        if self.builds.page(None, 1).items or self.engines.page(None, 1).items:
            _log.warning(
                "The database does not list %d stored bundle(s). `trtbuild recover` adds them.", count
            )
        else:
            self.database.distrust(f"is empty, but {count} bundle(s) are stored")


def _refuse_half_a_move(folder: Path, settings: Settings) -> None:
    """With only one of the two moved, records and files would no longer find each other."""
    replaced = "trtbuild.db" if settings.database_url else "engines/*"
    if not settings.is_shared and any(folder.glob(replaced)):
        raise InputError(
            f"{folder} holds an embedded store. To move it, set both TRTBUILD_DATABASE_URL and "
            "TRTBUILD_STORAGE_URL, and run `trtbuild migrate`. To start afresh, choose another --data-dir."
        )


def _own(folder: Path) -> FileLock:
    lock = FileLock(folder / "lock", thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another trtbuild server is using {folder}. Stop it, or choose another --data-dir."
        ) from None
    return lock


def _open_files(folder: Path, settings: Settings) -> Files:
    if not settings.storage_url:
        return Files(folder)
    from trtbuild_api.service.cluster.s3 import S3Files

    return S3Files(folder, settings.storage_url, settings.cache_mb)
