"""`python -m benchmarks [NAME ...]`. Exits with 1 if a target is missed."""

import importlib
import os
import re
import sys
from pathlib import Path

from benchmarks.gpu_report.machine import is_simulated
from trtbuild.runtime.device.gpu import gpus

ONLY_BY_NAME = ("cluster",)  # it needs PostgreSQL, Valkey and MinIO


def benchmarks() -> list[str]:
    """The modules that define `measure`. They are read, since importing one may need a peer."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return [
        file.stem for file in files if re.search(r"^def measure\(", file.read_text("utf-8"), re.MULTILINE)
    ]


def needs_gpu(name: str) -> bool:
    return name.startswith("gpu_") or name == "kernels"


def main() -> None:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    known = benchmarks()
    names = sys.argv[1:] or [x for x in known if x not in ONLY_BY_NAME and (gpus() or not needs_gpu(x))]
    if unknown := set(names) - set(known):
        sys.exit(f"Unknown benchmark {', '.join(unknown)}. There are: {', '.join(known)}.")
    missed = False
    for name in names:
        on_gpu = needs_gpu(name) and bool(gpus())
        print(f"{name} on {gpus()[0].name if on_gpu else f'{os.cpu_count()} CPU cores'}")
        for ratio in importlib.import_module(f"benchmarks.{name}").measure():
            if on_gpu and is_simulated():
                print(f"  {ratio.what}: SIMULATED, so it ran but has no figure", flush=True)
            else:
                print(f"  {ratio}", flush=True)
                missed |= not ratio.met
    sys.exit(missed)


if __name__ == "__main__":
    main()
