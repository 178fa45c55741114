"""What loading, serving and a command leave unimported."""

import subprocess
import sys

import trtbuild
from tests.support import shapes

SERVE = """
import sys
import trtbuild

with trtbuild.load(sys.argv[1], "cuda") as model:
    print(model.predict(sys.argv[2])[0].device)
print([name for name in sys.modules if name.startswith("trtbuild.builder")])

import trtbuild_api.http.app
from trtbuild.runtime.device.gpu import select_gpus
from trtbuild.runtime.request import Request
from trtbuild.serving import Devices

(session,) = Devices(select_gpus("cuda"), gpu_jpeg=True).load(trtbuild.Bundle.open(sys.argv[1]))
print(session.predict(iter([sys.argv[2]]), Request.of(session.manifest))[0].device)
session.close()
print("torch" in sys.modules)
"""


def test_a_gpu_is_served_without_torch_and_loads_without_a_frontend(simulated, tmp_path, monkeypatch):
    bundle = trtbuild.build(shapes.WEIGHTS, size=64)
    monkeypatch.setenv("TRTBUILD_SELF_CHECK", "warn")  # it runs, and fails
    simulated.change(idle=True)  # a simulated engine that did its work would need torch itself
    (image := tmp_path / "a.jpg").write_bytes(shapes.encode(shapes.scene(0)[0], "JPEG"))
    command = [sys.executable, "-c", SERVE, bundle.save(tmp_path / "bundle"), image]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "cuda:0\n[]\ncuda:0\nFalse\n", done.stderr
