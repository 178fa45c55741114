"""The image and compose.yaml on a container engine: `make test-image`. The images stay, for the next run."""

import os
import re
import shutil
import signal
import tempfile
from pathlib import Path

import onnx
import pytest

import trtbuild
from tests.deploy import user
from tests.deploy.tools import ROOT
from tests.frontends.onnx.models import model
from tests.image.docker import attempt, compose_program, debian_with_python, inspect, is_podman, run, shell
from tests.support.server import wait_for
from tests.support.services import reserved_port

CUDA = os.environ.get("TRTBUILD_CUDA") or "13"
KEY = "0123456789abcdef" * 3
AUTHORIZATION = {"authorization": f"Bearer {KEY}"}
PROJECT = "trtbuild-test"
IMAGE = f"{PROJECT}-cpu"


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    """A copy of the project, which a test may change."""
    folder = tmp_path_factory.mktemp("context")
    for name in ("trtbuild", "api", "plugins", "deploy", "runtime"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("Dockerfile", ".dockerignore", "compose.yaml", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def build_flags(tmp_path_factory):
    flags = ["--build-arg", f"CUDA={CUDA}"]
    with pytest.MonkeyPatch.context() as patch:
        if is_podman():
            patch.setenv("DOCKER_BUILDKIT", "0")  # Podman has a builder of its own
            flags += ["--build-arg", f"BASE_IMAGE={debian_with_python(tmp_path_factory.mktemp('base'))}"]
        yield flags


class Compose:
    def __init__(self, context, port, grpc_port):
        self._context, self.port, self.grpc_port = context, port, grpc_port

    def __call__(self, *arguments, project=PROJECT):
        settings = {"TRTBUILD_PORT": str(self.port), "TRTBUILD_GRPC_PORT": str(self.grpc_port)}
        command = [*compose_program(), "--project-name", project, "--profile", "cpu", *arguments]
        return run(*command, cwd=self._context, env=os.environ | settings)

    def up(self):
        """The container's id."""
        self("up", "--detach", "--no-build", "cpu")
        return self("ps", "--all", "--quiet", "cpu")


@pytest.fixture(scope="module")
def built(context, build_flags):
    with reserved_port() as port, reserved_port() as grpc_port:
        compose = Compose(context, port, grpc_port)
        compose("build", *build_flags, "cpu")
        yield compose


@pytest.fixture
def compose(built, monkeypatch):
    monkeypatch.delenv("TRTBUILD_API_KEYS", raising=False)
    yield built
    print(built("logs"))
    built("down", "--volumes")


def test_it_builds_and_serves_and_a_new_container_has_the_engine(compose, monkeypatch):
    first_container = compose.up()
    with user.connected(compose.port) as http:
        build = user.build(http)
        first = user.detect(http)
    assert [first["engine_id"]] == [user.infer_over_grpc(compose.grpc_port)] == build["engine_ids"]
    compose("stop")
    assert (
        inspect(first_container)["State"]["ExitCode"] == 128 + signal.SIGTERM
    )  # and not the kill that follows
    compose("down")

    monkeypatch.setenv("TRTBUILD_API_KEYS", KEY)
    assert compose.up() != first_container
    with user.connected(compose.port) as http:
        assert http.get("/v1/engines").status_code == 401
        http.headers.update(AUTHORIZATION)
        assert http.get(f"/v1/builds/{build['id']}").json() == build
        second = user.detect(http)
    assert (second["engine_id"], second["results"]) == (first["engine_id"], first["results"])
    assert user.infer_over_grpc(compose.grpc_port, AUTHORIZATION) == first["engine_id"]


def test_it_is_on_loopback_is_not_root_and_its_health_check_follows_the_server(compose):
    container = compose.up()
    inside, (kind, *check) = (
        ["docker", "exec", container],
        inspect(container)["Config"]["Healthcheck"]["Test"],
    )
    assert kind == "CMD"
    published = set(re.findall(r"-> (\S+)", run("docker", "port", container)))
    assert published == {f"127.0.0.1:{compose.port}", f"127.0.0.1:{compose.grpc_port}"}
    with user.connected(compose.port):
        assert run(*inside, "id", "-u") == run(*inside, "stat", "-c", "%u", "/data/trtbuild.db") == "10001"
        assert run(*inside, "find", "/opt/trtbuild", "-writable", "-not", "-type", "l") == ""
        run(*inside, *check)
        failed = attempt(*inside, "env", "TRTBUILD_PORT=8002", *check)
        assert (failed.returncode, "ConnectionRefusedError" in failed.stderr) == (1, True)


def test_a_server_that_dies_is_started_again(compose):
    container = compose.up()
    with user.connected(compose.port):
        started = inspect(container)["State"]["StartedAt"]
        attempt("docker", "exec", container, "sh", "-c", "kill -9 $(cat /proc/1/task/1/children)")
    wait_for(lambda: inspect(container)["State"]["StartedAt"] != started, every=0.5)
    with user.connected(compose.port) as http:
        assert http.get("/v1/engines").json()["items"] == []


def test_its_extras_import(built):
    modules = "av, cv2, lap, trtbuild.builder.frontends.pytorch.processors, timm, torchvision"
    assert shell(IMAGE, f"python -c 'import {modules}; print(1)'") == "1"


def test_it_holds_one_cuda(built):
    packages = shell(IMAGE, "pip list --format freeze")
    assert set(re.findall(r"[-_]cu(\d\d)", packages)) == {CUDA}
    assert f"cuda-bindings=={CUDA}." in packages


def test_the_runtime_image_serves_a_mounted_bundle_without_torch(context, build_flags, tmp_path):
    arguments = ["--build-arg", "INSTALL=runtime", "--build-arg", "FLAVOR=rtx", *build_flags]
    run("docker", "build", "--tag", image := f"{PROJECT}-runtime", *arguments, context)
    assert "torch" not in shell(image, "pip list --format freeze")
    onnx.save(model("(float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }"), tmp_path / "negate.onnx")
    with tempfile.TemporaryDirectory() as folder, reserved_port() as port:
        Path(folder).chmod(0o755)  # a rootless engine may belong to another user
        bundle = trtbuild.build(tmp_path / "negate.onnx").save(Path(folder, "negate.trt"))
        options = ["--publish", f"127.0.0.1:{port}:8000", "--env", f"TRTBUILD_API_KEYS={KEY}"]
        options += ["--volume", f"{bundle}:/negate.trt:ro"]
        container = run("docker", "run", "--detach", *options, image, "serve", "/negate.trt")
        try:
            with user.connected(port) as http:
                inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, -2]}]
                answer = http.post("/v2/models/negate/infer", json={"inputs": inputs}, headers=AUTHORIZATION)
            assert answer.json()["outputs"][0]["data"] == [-1, 2]
        finally:
            print(attempt("docker", "logs", container).stderr)
            run("docker", "rm", "--force", "--volumes", container)


def test_a_change_to_the_source_keeps_the_layer_of_dependencies(built, context, build_flags):
    for name in ("trtbuild/version.py", "pyproject.toml"):
        with (context / name).open("a") as file:
            file.write("# changed\n")
    built("build", *build_flags, "cpu", project=f"{PROJECT}-changed")
    changed = f"{PROJECT}-changed-cpu"
    try:
        before, after = (inspect(image)["RootFS"]["Layers"] for image in (IMAGE, changed))
        assert before[:-2] == after[:-2]  # the source, and its install
        packages = "/opt/trtbuild/lib/*/site-packages"
        installed_at = f"stat -c %Y {packages}/torch/version.py"
        assert shell(IMAGE, installed_at) == shell(changed, installed_at)
        assert shell(changed, f"tail -n 1 {packages}/trtbuild/version.py") == "# changed"
    finally:
        run("docker", "rmi", changed)
