"""Any HTTP server on loopback, under load, until it is killed at the end of a block."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from tests.support.services import reserved_port, tethered

SHAPES = Path(__file__).parents[2] / "examples/shapes/shapes.safetensors"
WIDTH = 16
MODEL = json.dumps(
    {
        "format": 1,
        "inputs": [{"name": "x", "shape": [-1, WIDTH]}],
        "nodes": [{"op": "relu", "inputs": ["x"], "outputs": ["y"]}],
        "outputs": ["y"],
    }
).encode()
"""One layer, so that it costs nothing to build or to run."""


@dataclass(frozen=True)
class Running:
    process: subprocess.Popen[bytes]
    port: int
    http: httpx.Client

    def submit(self, model: bytes, *, wait: bool = True, **options: Any) -> dict[str, Any]:
        answer = self.http.post("/v1/builds", params={"wait": wait}, files={"model": model}, data=options)
        return dict(answer.raise_for_status().json())

    def cpu_seconds(self) -> float:
        """Of the process and those that it has running."""
        first = psutil.Process(self.process.pid)
        return sum(sum(process.cpu_times()[:2]) for process in (first, *first.children(recursive=True)))

    def answers(self, probe: str = "/healthz") -> bool:
        with suppress(httpx.TransportError):
            return self.http.get(probe).is_success
        return False


def started(
    module: str, *arguments: str, environment: Mapping[str, str] | None = None
) -> AbstractContextManager[Running]:
    """`python -m module arguments... PORT`, once it answers."""
    return listening([sys.executable, "-m", module, *arguments], environment or {}, "/healthz")


@contextmanager
def listening(command: Sequence[str], environment: Mapping[str, str], probe: str) -> Iterator[Running]:
    """`command... PORT`, once the path `probe` answers."""
    variables = {**os.environ, **environment}
    # Well short of uvicorn's 5 s, so that no connection is reused just as the server closes it.
    limits = httpx.Limits(keepalive_expiry=1)
    with (
        reserved_port() as port,
        Path(os.devnull).open("w") as log,
        tethered([*command, str(port)], log, env=variables) as process,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=600, limits=limits, trust_env=False
        ) as http,
    ):
        server, deadline = Running(process, port, http), time.monotonic() + 180
        while not server.answers(probe):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{' '.join(command)} {port} did not start")
            time.sleep(0.05)
        yield server


def trtbuild_server(data_dir: str, **settings: str) -> AbstractContextManager[Running]:
    environment = {f"TRTBUILD_{name.upper()}": value for name, value in settings.items()}
    arguments = ("serve", "--host", "127.0.0.1", "--data-dir", data_dir, "--port")
    return started("trtbuild_api", *arguments, environment=environment)
