"""Docker and buildah behind one interface. Both leave their images, so a second run fetches nothing."""

import json
import shutil
import ssl
import subprocess
import uuid
from contextlib import contextmanager

import psutil
import pytest

from tests.support.services import tethered

TAG, BASE_TAG = "trtbuild-test", "trtbuild-test-base"


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout.strip()


def succeeds(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


def flags(flag, values):
    return [part for name, value in values.items() for part in (flag, f"{name}={value}")]


def choose_engine(scratch):
    if succeeds("docker", "info"):
        return Docker()
    if not (shutil.which("buildah") and shutil.which("mmdebstrap")):
        pytest.fail("Building the image needs a Docker engine, or else buildah and mmdebstrap.")
    return Buildah(scratch)


class Docker:
    def build(self, context, tag, **arguments):
        run("docker", "build", "--tag", tag, *flags("--build-arg", arguments), context)

    def remove(self, tag):
        run("docker", "rmi", tag)

    def config(self, tag):
        return json.loads(run("docker", "image", "inspect", tag))[0]["Config"]

    def layers(self, tag):
        return json.loads(run("docker", "image", "inspect", tag))[0]["RootFS"]["Layers"]

    def shell(self, tag, command):
        return run("docker", "run", "--rm", "--entrypoint", "sh", tag, "-c", command)

    @contextmanager
    def volume(self):
        name = run("docker", "volume", "create")
        try:
            yield name
        finally:
            run("docker", "volume", "rm", name)

    @contextmanager
    def container(self, volume, port, settings):
        """Yields the start of a command that runs in a new container, with `volume` as its /data."""
        options = ["--volume", f"{volume}:/data", "--publish", f"127.0.0.1:{port}:{port}"]
        options += flags("--env", settings | {"TRTBUILD_PORT": port})
        name = run("docker", "create", "--name", f"{TAG}-{uuid.uuid4().hex}", *options, TAG)
        try:
            yield ["docker", "exec", name]
        finally:
            run("docker", "rm", "--force", name)

    @contextmanager
    def started(self, inside, log):
        """Runs the image's own command, and ends it with SIGTERM."""
        with tethered(["docker", "start", "--attach", inside[-1]], log) as process:
            yield process
            run("docker", "stop", inside[-1])
            process.wait(180)


class Buildah:
    """Chroot isolation needs no daemon and no cgroups. It shares the host's network, so servers bind loopback."""

    def __init__(self, scratch):
        self._scratch = scratch
        if not succeeds("buildah", "inspect", "--type", "image", BASE_TAG):
            self._make_base()

    def _make_base(self):
        """Debian with Python, from the package mirror, so that no image registry is needed."""
        archive = self._scratch / "base.tar"
        options = ["--variant=apt", "--include=python3,python3-venv,ca-certificates"]
        if trusted := ssl.get_default_verify_paths().cafile:  # the host may reach PyPI through a proxy
            options.append(f"--customize-hook=upload {trusted} /etc/ssl/certs/ca-certificates.crt")
        run("mmdebstrap", *options, "bookworm", archive)
        with self._working("scratch") as name:
            run("buildah", "add", name, archive, "/")
            run("buildah", "config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", name)
            run("buildah", "commit", "--format", "docker", name, BASE_TAG)
        archive.unlink()

    def build(self, context, tag, **arguments):
        options = ["--isolation", "chroot", "--layers", "--force-rm", "--pull-never"]
        options += ["--format", "docker"]  # OCI's format has no health check
        options += flags("--build-arg", arguments | {"BASE_IMAGE": BASE_TAG})
        run("buildah", "build", *options, "--tag", tag, context)

    def remove(self, tag):
        run("buildah", "rmi", tag)

    def config(self, tag):
        return self._inspect(tag)["config"]

    def layers(self, tag):
        return self._inspect(tag)["rootfs"]["diff_ids"]

    def shell(self, tag, command):
        with self._working(tag) as name:
            return run("buildah", "run", "--isolation", "chroot", name, "sh", "-c", command)

    def _inspect(self, tag):
        return json.loads(run("buildah", "inspect", "--type", "image", tag))["Docker"]

    @contextmanager
    def _working(self, image):
        name = run("buildah", "from", "--pull-never", "--format", "docker", image)
        try:
            yield name
        finally:
            run("buildah", "rm", name)

    @contextmanager
    def volume(self):
        """Like Docker's, a new volume starts as a copy of the image's folder, owner included."""
        (folder := self._scratch / uuid.uuid4().hex).mkdir()
        with self._working(TAG) as name:
            options = ["--isolation", "chroot", "--user", "0", "--volume", f"{folder}:/mnt"]
            run("buildah", "run", *options, name, "cp", "--archive", "/data/.", "/mnt")
        yield folder

    @contextmanager
    def container(self, volume, port, settings):
        options = ["--isolation", "chroot", "--volume", f"{volume}:/data"]
        options += flags("--env", settings | {"TRTBUILD_HOST": "127.0.0.1", "TRTBUILD_PORT": port})
        with self._working(TAG) as name:
            # Or buildah would mount a volume of its own over ours.
            run("buildah", "config", "--volume", "/data-", name)
            yield ["buildah", "run", *options, name]

    @contextmanager
    def started(self, inside, log):
        config = self.config(TAG)
        with tethered([*inside, *config["Entrypoint"], *config["Cmd"]], log) as process:
            yield process
            family = psutil.Process(process.pid).children(recursive=True)
            next(member for member in family if member.name() == "trtbuild").terminate()
            process.wait(180)
