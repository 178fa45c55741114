"""What the Dockerfile and the CUDA 12 install ask pip for."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.deploy.tools import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
RUNTIME = tomllib.loads((ROOT / "runtime/pyproject.toml").read_text())
EXTRAS = PROJECT["optional-dependencies"]


def in_the_image(**arguments):
    """Runs the Dockerfile's own command, on this checkout."""
    text = (ROOT / "Dockerfile").read_text()
    command = re.search(r"RUN (case .*?) >/requirements.txt", text, re.DOTALL)[1]
    arguments = {"EXTRAS": re.search(r'ARG EXTRAS="(.*)"', text)[1], "INSTALL": "full"} | arguments
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"}
    shell = ["sh", "-c", command.replace("/src/", "")]
    return subprocess.run(shell, cwd=ROOT, env=arguments | path, capture_output=True, text=True)


@pytest.mark.parametrize(("flavor", "more"), [("rtx", []), ("tensorrt", EXTRAS["tensorrt"])])
def test_cuda_13_is_what_pip_would_install(flavor, more):
    extras = [line for name in ("cluster", "onnx", "models", "video") for line in EXTRAS[name]]
    wanted = [*PROJECT["dependencies"], *extras, *more]
    assert in_the_image(FLAVOR=flavor, CUDA="13").stdout.splitlines() == wanted


def test_the_runtime_image_gets_the_runtime_and_the_extras_that_it_has():
    project = RUNTIME["project"]
    extras = [line for name in ("onnx", "video") for line in project["optional-dependencies"][name]]
    printed = in_the_image(INSTALL="runtime", FLAVOR="rtx", CUDA="13").stdout
    assert printed.splitlines() == [*project["dependencies"], *extras]


def test_the_runtime_asks_for_the_same_versions_as_the_full_install():
    project = RUNTIME["project"]
    different = set(project["dependencies"]) - {*PROJECT["dependencies"], *EXTRAS["onnx"]}
    assert [Requirement(line).name for line in different] == ["onnx-ir"]
    assert all(set(lines) <= set(EXTRAS[name]) for name, lines in project["optional-dependencies"].items())
    assert all(project[key] == PROJECT[key] for key in ("name", "requires-python", "scripts"))


def test_the_runtime_has_all_of_the_library_but_building_and_evaluation():
    included = RUNTIME["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    names = {path.name for path in (ROOT / "trtbuild").iterdir()} - {"builder", "evaluation", "__pycache__"}
    assert {x for x in included.values() if x.startswith("trtbuild/")} == {f"trtbuild/{x}" for x in names}


def test_the_sdist_has_the_wheels_packages_and_none_of_the_clients_links_to_them():
    targets = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]
    assert targets["sdist"]["only-include"] == [x.partition("/")[0] for x in targets["wheel"]["packages"]]


def test_cuda_12_replaces_each_package_that_is_built_for_cuda_13_and_leaves_nvjpeg_out():
    old, new = (
        [Requirement(line) for line in in_the_image(FLAVOR="tensorrt", CUDA=cuda).stdout.splitlines()]
        for cuda in ("12", "13")
    )
    assert not [r for r in old if "nvjpeg" in r.name]
    assert [r.marker for r in old] == [r.marker for r in new if r.name != "nvidia-nvjpeg"]
    assert all(r.name.endswith("-cu12") for r in old if r.name.startswith(("nvidia-", "tensorrt")))
    versions = {r.name: r.specifier for r in old}
    assert list(versions["cuda-bindings"].filter(["12.9.4", "13.0.0"])) == ["12.9.4"]
    assert list(versions["torch"].filter(["2.5.1", "2.10.0", "2.11.0"])) == ["2.10.0"]
    assert list(versions["tensorrt-cu12"].filter(["10.7.0", "10.8.0.43", "12.0"])) == ["10.8.0.43"]


@pytest.mark.parametrize(
    ("flavor", "cuda", "problem"), [("lean", "13", "tensorrt or rtx"), ("rtx", "12.8", "invalid choice")]
)
def test_a_wrong_build_argument_stops_the_build(flavor, cuda, problem):
    done = in_the_image(FLAVOR=flavor, CUDA=cuda)
    assert done.returncode != 0
    assert problem in done.stderr
