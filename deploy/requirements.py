"""Print trtbuild's dependencies as a requirements file, for CUDA 13 or CUDA 12.

An extra can only add packages, and CUDA 12's must replace CUDA 13's, because both hold the same modules.
This runs before anything is installed, so it uses only the standard library.
"""

import argparse
import re
import tomllib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
INSTALLS = {"full": ROOT, "runtime": ROOT / "runtime"}
# `{}` is the range of versions that pyproject.toml asks for.
CUDA_12 = {
    "cuda-bindings": "cuda-bindings>=12.9,<13",
    "nvidia-cuda-nvrtc": "nvidia-cuda-nvrtc-cu12>=12.8",
    "nvidia-nvjpeg": "",  # left out: before 13.0, a crafted JPEG can exploit it
    "tensorrt": "tensorrt-cu12{}",
    "tensorrt-lean-cu13": "tensorrt-lean-cu12{}",
    "tensorrt-rtx": "tensorrt-rtx-cu12{}",
    "torch": "torch{},<2.11",  # PyPI's later releases are built for CUDA 13
}


def for_cuda_12(requirement: str) -> str:
    package, semicolon, marker = requirement.partition(";")
    name = re.split(r"[^\w.-]", package)[0]
    if name not in CUDA_12:
        return requirement
    return CUDA_12[name] and CUDA_12[name].format(package.removeprefix(name)) + semicolon + marker


def read_project(install: str) -> dict[str, Any]:
    return tomllib.loads((INSTALLS[install] / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--install", choices=list(INSTALLS), default="full")
    parser.add_argument("--cuda", choices=["12", "13"], default="13", help="12 is for drivers before r580")
    parser.add_argument(
        "--extras",
        nargs="+",
        choices=list(read_project("full")["optional-dependencies"]),
        default=[],
        help="runtime skips those that are only for building",
    )
    asked = parser.parse_args()
    project = read_project(asked.install)
    extras = [line for name in asked.extras for line in project["optional-dependencies"].get(name, [])]
    for requirement in project["dependencies"] + extras:
        if wanted := for_cuda_12(requirement) if asked.cuda == "12" else requirement:
            print(wanted)


if __name__ == "__main__":
    main()
