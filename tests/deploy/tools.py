"""The programs that check the deployment files."""

import functools
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.services import PASSWORD

ROOT = Path(__file__).parents[2]
PASSWORDS = {"POSTGRES_PASSWORD": PASSWORD, "VALKEY_PASSWORD": "b2b2b2b2", "S3_PASSWORD": "c3c3c3c3"}


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def compose_config(file, variables):
    """Reads no `.env`, and needs no container engine."""
    flags = ["--env-file", "/dev/null", "--file", ROOT / file, "--profile", "*"]
    command = [program("docker-compose"), *flags, "config", "--format", "json"]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


@functools.cache
def services_of(file):
    done = compose_config(file, PASSWORDS)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]
