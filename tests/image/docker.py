"""Docker's client and Compose, on the engine that DOCKER_HOST names: Docker's own, or Podman's service."""

import json
import shutil
import ssl
import subprocess

import pytest

BASE_IMAGE = "trtbuild-test-base"


def attempt(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout.strip()


def inspect(name):
    return json.loads(run("docker", "inspect", name))[0]


def shell(image, command):
    return run("docker", "run", "--rm", "--entrypoint", "sh", image, "-c", command)


def compose_program():
    return ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]


def is_podman():
    if not shutil.which("docker") or (version := attempt("docker", "version")).returncode:
        pytest.fail("No container engine answers. See docs/deployment.md#what-has-run.")
    return "Podman" in version.stdout


def debian_with_python(scratch):
    """A base image from Debian's packages, which needs no image registry."""
    if attempt("docker", "image", "inspect", BASE_IMAGE).returncode:
        options = ["--variant=apt", "--include=python3,python3-venv,ca-certificates"]
        if trusted := ssl.get_default_verify_paths().cafile:  # the host may reach PyPI through a proxy
            options.append(f"--customize-hook=upload {trusted} /etc/ssl/certs/ca-certificates.crt")
        run("mmdebstrap", *options, "bookworm", archive := scratch / "base.tar")
        run("docker", "import", "--change", "ENV PATH=/usr/sbin:/usr/bin:/sbin:/bin", archive, BASE_IMAGE)
        archive.unlink()
    return BASE_IMAGE
