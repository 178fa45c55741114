"""A real server on loopback."""

import os
import re
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.support import shapes
from tests.support.services import tethered

COMMAND = [sys.executable, "-m", "trtbuild_api"]


def wait_for(condition, seconds=180, every=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(every)
    return value


@contextmanager
def paused(pid):
    """Holds a process still, so that a passing state lasts for as long as the test needs it."""
    process = psutil.Process(pid)
    process.suspend()
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def cli(*arguments, cwd=None):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, timeout=300
    )


class Hold:
    """Stops the builds of the processes that are started with `environment()`."""

    def __init__(self, folder):
        self._folder = Path(folder) / "hold"

    def environment(self):
        paths = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("hold"))])
        return {"PYTHONPATH": os.pathsep.join(paths), "HOLD_BUILDS": str(self._folder)}

    @contextmanager
    def holding(self):
        """Builds stop halfway until the block ends. Gives a function that waits for `count` of their process ids."""

        def held(count=1):
            wait_for(lambda: len(list(self._folder.iterdir())) >= count)
            return [int(path.name) for path in self._folder.iterdir()]

        self._folder.mkdir()
        try:
            yield held
        finally:
            self._folder.rename(self._folder.with_name(f"released-{uuid.uuid4().hex}"))


class Server:
    command = COMMAND

    def __init__(self, folder, *bundles, **settings):
        self.bundles = list(map(str, bundles))
        self.data_dir, self.log = Path(folder) / "data", Path(folder) / "server.log"
        self.hold = Hold(folder)
        self.environment = (
            os.environ
            | self.hold.environment()
            | {f"TRTBUILD_{name.upper()}": str(value) for name, value in settings.items()}
        )

    def __enter__(self):
        with ExitStack() as stack:
            command = [*self.command, "serve", *self.bundles, "--port", "0", "--data-dir", str(self.data_dir)]
            log = stack.enter_context(self.log.open("w"))
            self.process = stack.enter_context(tethered(command, log, env=self.environment))
            self.url = wait_for(self._announced_url)
            # A kept connection could be reused just as the server closes it for being idle.
            fresh = httpx.Limits(max_keepalive_connections=0)
            self.http = httpx.Client(base_url=self.url, timeout=180, limits=fresh, trust_env=False)
            self.http.get("/healthz").raise_for_status()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        with self._stack:
            self.http.close()
            self.process.terminate()
            self.process.wait(180)

    @property
    def grpc_address(self):
        """For a server with `grpc_port=0`."""
        return re.search(r"grpc://(127\.0\.0\.1:\d+)", self.log.read_text())[1]

    def _announced_url(self):
        assert self.process.poll() is None, self.log.read_text()
        found = re.search(r"http://127\.0\.0\.1:\d+", self.log.read_text())
        return found and found[0]

    def submit(self, model=None, *, wait=True, files=(), **fields):
        """With no `model`, the demo's detector, unverified for speed."""
        if model is None:
            model, fields = shapes.WEIGHTS, shapes.OPTIONS | {"verify": False} | fields
        upload = (model.name, model.read_bytes()) if isinstance(model, Path) else model
        return self.http.post(
            "/v1/builds", params={"wait": wait}, files=[("model", upload), *files], data=fields
        )

    def build(self, model=None, **fields):
        build = self.submit(model, **fields).json()
        assert build["status"] == "succeeded", build
        return build

    def status(self, build_id):
        return self.http.get(f"/v1/builds/{build_id}").json()["status"]

    def ended(self, build_id):
        wait_for(lambda: self.status(build_id) not in ("queued", "running"), every=0.1)
        return self.http.get(f"/v1/builds/{build_id}").json()

    def predict(self, ref, *images, **query):
        return self.http.post(
            f"/v1/engines/{ref}/predict", params=query, files=[("image", ("a.png", i)) for i in images]
        )

    @contextmanager
    def building(self):
        """Builds stop halfway until the block ends. Gives a function that waits for one, and returns its process."""
        with self.hold.holding() as held:
            yield lambda: psutil.Process(held()[0])


def assert_problem(response, status, *phrases):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    for phrase in phrases:
        assert phrase in response.json()["detail"]
