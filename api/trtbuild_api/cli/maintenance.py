"""`trtbuild upgrade` and `trtbuild prune`. They ask a running server, which alone may write to an embedded store."""

import json
import os
import time
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any
from urllib.error import HTTPError

import typer

from trtbuild import InputError
from trtbuild.core.files import in_units
from trtbuild_api.cli.flags import AsJson
from trtbuild_api.output import one_line, say, tell

Url = Annotated[
    str, typer.Option(envvar="TRTBUILD_URL", help="The server. Its key comes from TRTBUILD_API_KEY.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")]
_LOCAL = "http://127.0.0.1:8000"
_TIMEOUT_SECONDS, _POLL_SECONDS = 600, 0.5


def upgrade(
    everything: Annotated[bool, typer.Option("--all", help="Rebuild every name, even if it loads.")] = False,
    dry_run: DryRun = False,
    url: Url = _LOCAL,
) -> None:
    """Rebuild the engines that a server cannot load.

    Use it after a change of TensorRT or GPU. Each name moves to its rebuilt engine.
    """
    names = [name for name in _names(url) if everything or name["unloadable"]]
    for name in names:
        (say if dry_run else tell)(f"{name['name']}: {name['unloadable'] or 'It loads.'}")
    if dry_run:
        say(f"Would rebuild {len(names)} name(s).")
        return
    started, faults = {}, {}
    for name in (name["name"] for name in names):
        try:
            started[name] = _ask(url, "POST", f"names/{name}/upgrade")
        except InputError as error:
            faults[name] = str(error)
    for name, build in started.items():
        while build["status"] in ("queued", "running"):
            time.sleep(_POLL_SECONDS)
            build = _ask(url, "GET", f"builds/{build['id']}")
        if build["status"] != "succeeded":
            faults[name] = build["error"] or f"Build {build['id']} was cancelled."
        elif reason := _ask(url, "GET", f"names/{name}")["unloadable"]:
            faults[name] = f"The rebuilt engine does not load either. {reason} Upgrade the workers."
        else:
            say(
                " ".join([f"{name} is now {build['id']}.", *(x["message"] for x in build["move"]["changes"])])
            )
    for name, fault in faults.items():
        tell(f"error: {name}: {one_line(fault)}")
    say(f"Rebuilt {len(names) - len(faults)} of {len(names)} name(s).")
    if faults:
        raise typer.Exit(1)


def prune(
    older_than_days: Annotated[
        float | None, typer.Option(min=0, help="Remove only builds older than this.")
    ] = None,
    keep: Annotated[int | None, typer.Option(min=0, help="Keep this many of the newest builds.")] = None,
    keep_history: Annotated[
        int, typer.Option(min=0, help="Keep what this many rollbacks of each name need.")
    ] = 3,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    url: Url = _LOCAL,
) -> None:
    """Remove a server's old builds and engines.

    Those that names and their recent history need are kept.
    """
    if older_than_days is None and keep is None:
        raise InputError("Say what is old: give --older-than-days, --keep or both.")
    rule = {"older_than_days": older_than_days, "keep": keep, "keep_history": keep_history}
    pruned = _ask(url, "POST", f"prune?dry_run={dry_run}", rule)
    if as_json:
        print(json.dumps(pruned))
        return
    removed = {kind: pruned[f"{kind}_ids"] for kind in ("build", "engine", "evaluation")}
    for ids in filter(None, removed.values()):
        say("\n".join(ids))
    counts = ", ".join(f"{len(ids)} {kind}(s)" for kind, ids in removed.items())
    say(f"{'Would remove' if dry_run else 'Removed'} {counts}: {in_units(pruned['bytes'])}.")


def _names(url: str) -> Iterator[dict[str, Any]]:
    cursor = ""
    while cursor is not None:
        page = _ask(url, "GET", f"names?cursor={cursor}")
        yield from page["items"]
        cursor = page["next"]


def _ask(url: str, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
    """A full queue is waited for."""
    if not url.startswith(("http://", "https://")):
        raise InputError(f"--url is not like {_LOCAL}.")
    content = json.dumps(body).encode() if body else None
    request = urllib.request.Request(f"{url.rstrip('/')}/v1/{path}", content, method=method)
    request.add_header("Content-Type", "application/json")
    if key := os.environ.get("TRTBUILD_API_KEY", "").strip():
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    while True:
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.load(response)
        except HTTPError as error:
            with error:
                if error.code != 429:
                    raise InputError(_detail(url, error)) from None
        except (OSError, ValueError) as error:
            raise InputError(
                f"No trtbuild server answers at {url} ({error}). Start it, or set --url."
            ) from None
        time.sleep(1)


def _detail(url: str, error: HTTPError) -> str:
    if error.code == 401:
        return f"{url} needs a key with the build scope. Set TRTBUILD_API_KEY."
    with suppress(ValueError, KeyError, TypeError):
        return str(json.load(error)["detail"])
    return f"{url} answered {error.code} {error.reason}."
