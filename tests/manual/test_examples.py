"""The tutorial prints what it shows, and a plan runs from the manual's own code."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir

import pytest

from tests.manual.commands import run_command
from tests.support.manual import DOCS, examples
from tests.support.server import Server

NUMBER = r"\d+\.\d+"
VERSION = r"\d+(\.\d+){3}"


def steps(heading):
    """Each command under a heading of the tutorial, with the output shown for it."""
    for block in examples("tutorial.md", heading, "console"):
        for step in re.split(r"(?m)^\$ ", block.replace("\\\n", ""))[1:]:
            yield step.partition("\n")[::2]


def assert_shows(printed, shown):
    """`...` stands for any lines. Another CPU may move a number's last digits, and TensorRT's version may differ."""
    printed, shown = (re.sub(VERSION, "VERSION", text) for text in (printed, shown))
    parts = [re.split(NUMBER, part) for part in shown.split("...\n")]
    pattern = r"(?:.*\n)*".join(f"({NUMBER})".join(map(re.escape, part)) for part in parts)
    found = re.fullmatch(pattern, printed)
    assert found, printed
    for actual, expected in zip(found.groups(), re.findall(NUMBER, shown), strict=True):
        digits = min(len(expected.split(".")[1]), 3)
        assert float(actual) == pytest.approx(float(expected), abs=1.5 * 10**-digits)


def follow(heading):
    for command, shown in steps(heading):
        program, *arguments = shlex.split(command)
        if program == "python":
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(sys, "argv", arguments[1:])
                patch.delitem(sys.modules, arguments[1], raising=False)  # runpy warns if it is imported
                runpy.run_module(arguments[1], run_name="__main__")
        else:
            done = run_command(command)
            assert_shows(done.stderr + done.stdout, shown)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorial")
    (folder / "examples").symlink_to(DOCS.parent / "examples")
    with chdir(folder):
        follow("Build an engine")
    return folder


@pytest.mark.models
def test_the_tutorial_detects_and_scores(folder):
    with chdir(folder):
        follow("Detect")
        follow("Measure accuracy")
    assert (folder / "drawn/0.jpg").exists()


@pytest.mark.models
@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="needs curl and jq")
def test_the_tutorial_serves(folder, tmp_path):
    with Server(tmp_path, folder / "shapes.trt") as server:
        for command, shown in steps("Serve it"):
            local = command.replace("localhost:8000", server.url).replace("curl", "curl --noproxy '*'")
            assert_shows(subprocess.check_output(local, shell=True, cwd=folder, text=True), shown)
