"""`trtbuild worker`, `migrate` and `recover`, which open the store themselves."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trtbuild import InputError
from trtbuild_api.output import say, tell

if TYPE_CHECKING:
    from trtbuild_api.service.settings import Settings

_DATA_DIR = "~/.local/share/trtbuild"
StoreDir = Annotated[Path | None, typer.Option(help="The embedded store.", show_default=_DATA_DIR)]


def _settings(**flags: Any) -> "Settings":
    from trtbuild_api.service.settings import Settings

    # These commands open no port, so a TRTBUILD_HOST that is meant for `serve` needs no keys.
    return Settings.read(host="127.0.0.1", **flags)


def worker(
    flavor: Annotated[str | None, typer.Option(help="Build only with rtx, or only with tensorrt.")] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(help="Build only for this target, such as sm89 or portable. Repeatable."),
    ] = None,
    concurrency: Annotated[int | None, typer.Option(min=1, help="Builds at once.", show_default="1")] = None,
    data_dir: Annotated[Path | None, typer.Option(help="Scratch space.", show_default=_DATA_DIR)] = None,
) -> None:
    """Run builds for a cluster.

    Needs TRTBUILD_DATABASE_URL, TRTBUILD_STORAGE_URL and TRTBUILD_BROKER_URL.
    """
    from trtbuild_api.service.jobs.capabilities import local_capabilities
    from trtbuild_api.service.observe import configure_logging
    from trtbuild_api.service.store import Store

    settings = _settings(data_dir=data_dir, parallel_builds=concurrency)
    if not settings.broker_url:
        raise InputError(
            "A worker needs TRTBUILD_BROKER_URL, TRTBUILD_DATABASE_URL and TRTBUILD_STORAGE_URL."
        )
    possible = list(local_capabilities())
    targets = {name.strip() for entry in target or () for name in entry.split(",")}
    capabilities = [
        own for own in possible if flavor in (None, own.flavor) and (not targets or own.target in targets)
    ]
    if not capabilities or targets - {x.target for x in capabilities}:
        asked = " ".join(filter(None, [flavor, ", ".join(sorted(targets))])) or "anything"
        can = ", ".join(f"{x.flavor} {x.target}" for x in possible) or "nothing, with no TensorRT"
        raise InputError(f"This machine cannot build {asked}. It can build: {can}.")
    configure_logging()
    with closing(Store(settings)) as store:  # first, because it names the extra if that is missing
        from trtbuild_api.service.cluster.worker import Worker

        Worker(store, settings, capabilities).run()


def migrate(data_dir: StoreDir = None) -> None:
    """Copy a single server's store into a cluster.

    It goes to TRTBUILD_DATABASE_URL and TRTBUILD_STORAGE_URL. Stop the server first.
    """
    from trtbuild_api.service.store import Store
    from trtbuild_api.service.store.move import copy_store

    settings = _settings(data_dir=data_dir)
    if not settings.is_shared:
        raise InputError("Set TRTBUILD_DATABASE_URL and TRTBUILD_STORAGE_URL to say where the store goes.")
    if not (settings.data_dir / "trtbuild.db").is_file():
        raise InputError(
            f"{settings.data_dir} holds no store: it has no trtbuild.db. Name one with --data-dir."
        )
    embedded = settings.model_copy(update={"database_url": "", "storage_url": "", "broker_url": ""})
    with closing(Store(embedded)) as source, closing(Store(settings)) as target:
        counts = copy_store(source, target, tell)
    say(f"Copied {', '.join(f'{count} {kind}' for kind, count in counts.items())}.")


def recover(data_dir: StoreDir = None) -> None:
    """Restore the engines that the database has lost.

    It reads the stored bundles. Unless this is a cluster, stop the server first.
    """
    from trtbuild_api.service.store import Store
    from trtbuild_api.service.store.recovery import recover_engines

    settings = _settings(data_dir=data_dir)
    if not (
        settings.storage_url or any((settings.data_dir / x).exists() for x in ("engines", "trtbuild.db"))
    ):
        raise InputError(f"{settings.data_dir} holds no store. Name one with --data-dir.")
    with closing(Store(settings)) as store:
        count = recover_engines(store, tell)
    advice = " Their names are not in the bundles: set each again with PUT /v1/names/NAME." * bool(count)
    say(f"Recovered {count} engine(s).{advice}")
