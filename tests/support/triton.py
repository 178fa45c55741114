"""A real Triton on loopback. The nvidia-pytriton wheel has the server and its Python backend, and no other.

It needs NumPy 1, so it gets a folder of its own, which TRTBUILD_TEST_TRITON names.
"""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.running import Running, listening

FOLDER = Path(os.environ.get("TRTBUILD_TEST_TRITON") or "triton").resolve()
MISSING = (
    "Triton is not installed. Run `pip install --no-deps --target FOLDER nvidia-pytriton==0.7.0 'numpy<2'`, "
    "and set TRTBUILD_TEST_TRITON=FOLDER."
)
_SERVER = FOLDER / "pytriton/tritonserver"


def is_installed() -> bool:
    return (_SERVER / "bin/tritonserver").is_file()


def add_python_model(folder: Path, execute: str) -> None:
    """`execute` is an expression: the output tensors for `request`. `pb` is the backend's module."""
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "1/model.py").write_text(
        f"import sys\nsys.path.insert(0, {str(FOLDER)!r})\n"
        "import numpy as np\nimport triton_python_backend_utils as pb\n"
        "class TritonPythonModel:\n"
        "    def execute(self, requests):\n"
        f"        return [pb.InferenceResponse({execute}) for request in requests]\n"
    )


@contextmanager
def triton_server(repository: Path, *flags: str, grpc_port: int | None = None) -> Iterator[Running]:
    backend = repository.with_name("backends") / "python"
    shutil.copytree(_SERVER / "backends/python", backend)
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    stub = shutil.copy(_SERVER / "python_backend_stubs" / version / "triton_python_backend_stub", backend)
    Path(stub).chmod(0o755)
    libraries = [sysconfig.get_config_var("LIBDIR"), str(FOLDER / "nvidia_pytriton.libs")]
    command = [
        *(str(_SERVER / "bin/tritonserver"), "--model-repository", str(repository)),
        *("--backend-directory", str(backend.parent), "--allow-metrics", "false"),
        *("--allow-grpc", str(bool(grpc_port)).lower(), "--grpc-address", "127.0.0.1"),
        *(("--grpc-port", str(grpc_port)) if grpc_port else ()),
        *(*flags, "--http-address", "127.0.0.1", "--http-port"),
    ]
    environment = {"LD_LIBRARY_PATH": ":".join(libraries), "PYTHONHOME": sys.base_prefix}
    with listening(command, environment, "/v2/health/live") as server:
        try:
            yield server
        finally:  # killed, it would leave its shared memory behind
            server.process.terminate()
            server.process.wait(60)
