"""`pip install ./runtime`, really installed in a new environment: `make test-runtime`. The tests run in order."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tritonclient.grpc

import trtbuild
from tests.deploy.tools import ROOT
from tests.simulated.machine import SITE
from tests.support import shapes
from tests.support.detections import assert_same, json_rows, rows
from tests.support.server import Server

MOST_BYTES = 800e6


class Environment:
    def __init__(self, folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        self.folder, self.command = folder, [str(folder / "bin/trtbuild")]
        (self.packages,) = folder.glob("lib/*/site-packages")

    def run(self, program, *arguments):
        """Away from the checkout, whose packages must not stand in for the installed ones."""
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.folder / "bin" / program, *map(str, arguments)]
        return subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)

    def install(self, *arguments):
        done = self.run("pip", "install", "--quiet", *arguments)
        assert done.returncode == 0, done.stderr

    def size(self):
        return sum(path.lstat().st_size for path in self.folder.rglob("*") if path.is_file())

    def ours(self):
        return {path for path in self.packages.glob("trtbuild*/**/*") if path.suffix == ".py"}


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    made = Environment(tmp_path_factory.mktemp("runtime"))
    empty = made.size()
    made.install(ROOT / "runtime")
    made.added_bytes = made.size() - empty
    return made


@pytest.fixture(scope="module")
def photo(coco):
    return coco[0]


def cpu_rows(bundle, image):
    """What the full install finds."""
    with trtbuild.load(bundle, "cpu") as model:
        return rows(model.predict(image)[0])


def serve(runtime, bundle, image, monkeypatch, python_path=""):
    """The server's answer, and the modules that it imported."""
    monkeypatch.setattr(Server, "command", runtime.command)
    server = Server(bundle.parent, bundle, grpc_port=0)
    server.environment |= {"PYTHONPATH": python_path, "PYTHONPROFILEIMPORTTIME": "1"}
    with server:
        answer = server.predict(bundle.stem, image.read_bytes()).raise_for_status().json()
        assert all(server.http.get(path).is_success for path in ("/", "/docs", "/metrics", "/v2"))
        with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
            assert client.get_model_config(bundle.stem).config.name == bundle.stem
    return answer, set(re.findall(r"^import time:.*\| +(\S+)$", server.log.read_text(), re.MULTILINE))


def test_it_is_small_and_has_no_torch_and_no_builder(runtime):
    print(f"pip install ./runtime adds {runtime.added_bytes / 1e6:.0f} MB")
    assert runtime.added_bytes < MOST_BYTES
    assert runtime.run("pip", "check").returncode == 0
    for absent in ("torch", "trtbuild/builder", "trtbuild/evaluation"):
        assert not (runtime.packages / absent).exists()


def test_what_needs_more_names_the_install_that_has_it(runtime, bundle, tmp_path):
    saved = bundle.save(tmp_path / "shapes.trt")
    (image := tmp_path / "a.png").write_bytes(shapes.encode(shapes.scene(0)[0]))
    commands = [["build", shapes.WEIGHTS], ["eval", saved, tmp_path], ["inspect", saved], ["worker"]]
    for arguments in (*commands, ["serve", "--port", 0], ["predict", saved, image, "--device", "cpu"]):
        done = runtime.run("trtbuild", *arguments)
        assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
        assert "`pip install .`" in done.stderr
    assert (
        "InputError: trtbuild.build needs" in runtime.run("python", "-c", "from trtbuild import build").stderr
    )
    assert "predict" in runtime.run("trtbuild", "--help").stdout


def test_it_serves_yolov8n_on_the_gpu(runtime, simulated, data, photo, tmp_path, monkeypatch):
    options = {"size": 320, "precision": "fp32", "nms": "kernel", "calibration": [photo]}
    bundle = trtbuild.build(data / "weights/yolov8n.pt", **options).save(tmp_path / "yolo.trt")
    expected = cpu_rows(bundle, photo)
    simulated.change(evaluator=sys.executable, nvjpeg=False)
    answer, imported = serve(runtime, bundle, photo, monkeypatch, str(SITE))
    assert answer["device"] == "cuda:0"
    assert_same(json_rows(answer["results"][0]), expected, iou=0.95, score=0.02)
    assert "trtbuild.runtime.device.gpu" in imported
    assert not [name for name in imported if re.match(r"torch\b|trtbuild\.builder", name)]


def test_with_onnxruntime_it_serves_an_onnx_bundle_on_the_cpu(runtime, data, photo, tmp_path, monkeypatch):
    options = {"head": "yolox", "conf": 0.02, "nms": "kernel", "verify": False}
    bundle = trtbuild.build(data / "onnx/yolox-nano-custom.onnx", **options).save(tmp_path / "yolox.trt")
    assert "needs onnxruntime" in runtime.run("trtbuild", "predict", bundle, photo).stderr
    runtime.install("onnxruntime")
    answer, _ = serve(runtime, bundle, photo, monkeypatch)
    assert answer["device"] == "cpu"
    assert_same(json_rows(answer["results"][0]), cpu_rows(bundle, photo), conf=0.02)
    printed = runtime.run("trtbuild", "predict", bundle, photo, "--json")
    assert json.loads(printed.stdout)["results"][0]["detections"] == answer["results"][0]["detections"]


def test_its_onnx_ir_also_keeps_a_division_from_trapping(runtime, tmp_path):
    import onnx

    from tests.frontends.onnx.models import model

    onnx.save(model("(int32[1] x, int32[1] d) => (int32[1] y) { y = Div(x, d) }"), tmp_path / "div.onnx")
    bundle = trtbuild.build(tmp_path / "div.onnx", verify=False).save(tmp_path / "div.trt")
    script = (
        "import sys, numpy as np, trtbuild\n"
        "print(trtbuild.load(sys.argv[1]).infer({'x': np.int32([-2**31]), 'd': np.int32([-1])})['y'][0])"
    )
    assert runtime.run("python", "-c", script, bundle).stdout == f"{-(2**31)}\n"


def test_the_full_install_and_this_one_replace_each_other(runtime):
    def versions():
        return [Path(path).stem.removeprefix("trtbuild-") for path in runtime.packages.glob("trtbuild-*")]

    small = runtime.ours()
    runtime.install("--no-deps", ROOT)
    assert versions() == [trtbuild.__version__]
    folders = {path.relative_to(runtime.packages).parts[:2] for path in runtime.ours() - small}
    assert folders == {("trtbuild", "builder"), ("trtbuild", "evaluation")}
    runtime.install("--no-deps", ROOT / "runtime")
    assert (versions(), runtime.ours()) == ([f"{trtbuild.__version__}+runtime"], small)
    assert not (runtime.packages / "trtbuild/builder").exists()
