"""`kill -9` the server at random moments of building."""

import random
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.support.running import MODEL, Running, trtbuild_server
from tests.support.services import kill_family


@dataclass(frozen=True)
class Report:
    accepted: int
    endings: dict[str, int]
    kills_while_running: int
    engines: int
    engines_that_load: int
    stray_files: list[str]


def status(server: Running, build_id: str) -> str:
    return str(server.http.get(f"/v1/builds/{build_id}").raise_for_status().json()["status"])


def settle(server: Running, build_ids: list[str]) -> Counter[str]:
    """How the builds end."""
    deadline = time.monotonic() + 300
    while {"queued", "running"} & set(
        endings := Counter(status(server, own) for own in build_ids)
    ) and time.monotonic() < deadline:
        time.sleep(0.05)
    return endings


def kills(count: int = 50, seed: int = 0) -> Report:
    """A small graph builds in under a second, so the kills fall on every step, the last ones too."""
    moments, accepted, interrupted = random.Random(seed), [], 0
    with tempfile.TemporaryDirectory() as folder:
        with trtbuild_server(folder, device="cpu") as server:
            start = time.monotonic()
            accepted.append(server.submit(MODEL, verify=False, target="portable")["id"])
            usual_seconds = time.monotonic() - start
        for turn in range(count):
            with trtbuild_server(folder, device="cpu") as server:
                settle(server, accepted[:-1])  # the server rightly gives up on a build at its third kill
                accepted.append(
                    server.submit(MODEL, wait=False, max_batch=2 + turn, verify=False, target="portable")[
                        "id"
                    ]
                )
                time.sleep(moments.uniform(0, 0.6 * usual_seconds))
                interrupted += any(
                    build["status"] == "running" for build in server.http.get("/v1/builds").json()["items"]
                )
                kill_family(server.process)
        with trtbuild_server(folder, device="cpu") as server:
            endings = settle(server, accepted)
            engines = [engine["id"] for engine in server.http.get("/v1/engines?limit=1000").json()["items"]]
            loading = sum(server.http.get(f"/v2/models/{engine}/ready").is_success for engine in engines)
            stray = [
                str(p.relative_to(folder))
                for p in Path(folder).rglob("*")
                if p.name == "work" or p.suffix == ".partial"
            ]
            stray += [p.name for p in Path(folder, "engines").iterdir() if p.name not in engines]
    return Report(len(accepted), dict(endings), interrupted, len(engines), loading, stray)
