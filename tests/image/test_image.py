"""The container image, really built and run: `make test-image`."""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.deploy.tools import ROOT
from tests.image.engines import TAG, choose_engine, run
from tests.support import shapes
from tests.support.detections import assert_finds, json_rows
from tests.support.server import wait_for
from tests.support.services import reserved_port

CUDA = os.environ.get("TRTBUILD_CUDA") or "13"
KEY = "0123456789abcdef" * 3
PICTURE, BOXES, LABELS = shapes.scene(0)


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    """A copy of the project, which a test may change."""
    folder = tmp_path_factory.mktemp("context")
    for name in ("trtbuild", "api", "plugins", "deploy", "runtime"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("Dockerfile", ".dockerignore", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def engine(context, tmp_path_factory):
    chosen = choose_engine(tmp_path_factory.mktemp("engine"))
    chosen.build(context, TAG, FLAVOR="rtx", CUDA=CUDA)
    return chosen


@pytest.fixture
def volume(engine):
    with engine.volume() as made:
        yield made


@contextmanager
def serving(engine, volume, log):
    """A new container's client, and the start of a command that runs in it."""

    def is_ready():
        assert process.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return http.get("/readyz").is_success

    with (
        reserved_port() as port,
        engine.container(volume, port, {"TRTBUILD_API_KEYS": KEY}) as inside,
        log.open("a") as output,
        engine.started(inside, output) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as http,
    ):
        http.headers["Authorization"] = f"Bearer {KEY}"
        wait_for(is_ready, every=0.2)
        yield http, inside


def detect(http):
    answer = http.post("/v1/engines/shapes/predict", content=shapes.encode(PICTURE)).raise_for_status().json()
    assert_finds(json_rows(answer["results"][0]), BOXES, LABELS)
    return answer


def test_it_builds_and_serves_and_a_new_container_has_the_engine(engine, volume, tmp_path):
    with serving(engine, volume, tmp_path / "log") as (http, _):
        upload = {"model": (shapes.WEIGHTS.name, shapes.WEIGHTS.read_bytes())}
        fields = shapes.OPTIONS | {"name": "shapes"}
        build = http.post("/v1/builds", params={"wait": True}, files=upload, data=fields).json()
        assert build["status"] == "succeeded", build
        first = detect(http)
    with serving(engine, volume, tmp_path / "log") as (http, _):
        assert http.get(f"/v1/builds/{build['id']}").json() == build
        second = detect(http)
    assert [first["engine_id"]] == [second["engine_id"]] == build["engine_ids"]
    assert first["results"] == second["results"]


def test_the_user_is_not_root_and_the_health_check_follows_the_server(engine, volume, tmp_path):
    kind, *check = engine.config(TAG)["Healthcheck"]["Test"]
    assert kind == "CMD"
    with serving(engine, volume, tmp_path / "log") as (_, inside), reserved_port() as silent:
        assert run(*inside, "id", "-u") == run(*inside, "stat", "-c", "%u", "/data/trtbuild.db") == "10001"
        assert run(*inside, "find", "/opt/trtbuild", "-writable", "-not", "-type", "l") == ""
        run(*inside, *check)
        failed = subprocess.run([*inside, "env", f"TRTBUILD_PORT={silent}", *check], capture_output=True)
        assert (failed.returncode, b"ConnectionRefusedError" in failed.stderr) == (1, True)


def test_its_extras_import(engine):
    modules = "av, cv2, lap, trtbuild.builder.frontends.pytorch.processors, timm, torchvision"
    assert engine.shell(TAG, f"python -c 'import {modules}; print(1)'") == "1"


def test_it_holds_one_cuda(engine):
    packages = engine.shell(TAG, "pip list --format freeze")
    assert set(re.findall(r"[-_]cu(\d\d)", packages)) == {CUDA}
    assert f"cuda-bindings=={CUDA}." in packages


def test_a_change_to_the_source_keeps_the_layer_of_dependencies(engine, context):
    for name in ("trtbuild/version.py", "pyproject.toml"):
        with (context / name).open("a") as file:
            file.write("# changed\n")
    engine.build(context, changed := f"{TAG}-changed", FLAVOR="rtx", CUDA=CUDA)
    try:
        assert engine.layers(TAG)[:-2] == engine.layers(changed)[:-2]  # the source, and its install
        packages = "/opt/trtbuild/lib/*/site-packages"
        installed_at = f"stat -c %Y {packages}/torch/version.py"
        assert engine.shell(TAG, installed_at) == engine.shell(changed, installed_at)
        assert engine.shell(changed, f"tail -n 1 {packages}/trtbuild/version.py") == "# changed"
    finally:
        engine.remove(changed)
