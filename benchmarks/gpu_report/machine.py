"""The hardware and software, as JSON. It runs in a process of its own, since a driver can crash or hang."""

import json
import os
import platform
import re
import shutil
import subprocess
from importlib import metadata
from typing import Any

from trtbuild.runtime.device.gpu import call, driver, gpus

_PACKAGES = re.compile(r"tensorrt|cuda|nvidia|torch|onnx|ultralytics|numpy")


def describe() -> dict[str, Any]:
    packages = {found.name: found.version for found in metadata.distributions()}
    machine: dict[str, Any] = {
        "gpus": [{"name": x.name, "target": x.target, "memory_mib": x.memory_bytes >> 20} for x in gpus()],
        "system": platform.platform(),
        "cpu_cores": os.cpu_count(),
        "python": platform.python_version(),
        "packages": {name: packages[name] for name in sorted(packages) if _PACKAGES.search(name)},
    }
    if gpus():
        machine["simulated"] = is_simulated()
        machine["driver_cuda_version"] = int(call("cuDriverGetVersion"))
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.used,utilization.gpu", "--format=csv"]
        machine["nvidia_smi"] = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    return machine


def is_simulated() -> bool:
    """Anything but the compiled function of NVIDIA's bindings is a stand-in."""
    return "cython" not in type(driver().cuLaunchKernel).__name__


if __name__ == "__main__":
    print(json.dumps(describe()))
