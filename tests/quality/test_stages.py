"""With one stage of the simulated device wrong, no wrong answer is served."""

import re

import numpy as np
import onnx
import pytest

import trtbuild
from tests.frontends.onnx.models import model as onnx_model
from tests.runtime.test_calls import OnDevice
from tests.simulated.faults import FAULTS as EVERY_FAULT
from tests.support import shapes
from tests.support.detections import assert_same, rows
from trtbuild.runtime.device.gpu import driver

pytestmark = pytest.mark.usefixtures("simulated")
SIZE = 96
PICTURES = [shapes.scene(seed, 110, 150)[0] for seed in range(3)]
JPEGS = [shapes.encode(x, "JPEG", quality=95) for x in (PICTURES[0], PICTURES[1][..., 0])]
REFUSED = {"upload": "upload", "preprocessing": "preprocessing kernel", "selection": "selection kernel"}
WITHOUT = {"decoder": "decoded on the CPU", "capture": "served without them"}
# A segmenter and a hardware JPEG decoder have tests of their own.
FAULTS = [fault for fault in EVERY_FAULT if not fault.startswith(("masks", "maps", "hardware"))]
ONE_OF_EACH = list({fault.partition(":")[0]: fault for fault in reversed(FAULTS)}.values())
ANTIALIASING = "preprocessing: antialiasing drops its last weight"
CLASSIFIER = """(float[N,3,32,32] x) => (float[N,4] y) {
    a = Conv<strides = [8, 8]>(x, w)  b = Relu(a)  c = GlobalAveragePool(b)  y = Flatten(c)
}"""


def detector(**options):
    return trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS | {"size": SIZE} | options)


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("onnx"), np.random.default_rng(0)
    onnx.save(
        onnx_model(CLASSIFIER, w=random.normal(0, 0.2, (4, 3, 8, 8)).astype(np.float32)), folder / "net.onnx"
    )
    photos = [shapes.scene(seed, 110, 150)[0] for seed in range(16)]
    return {
        "two plans": detector(max_batch=2),
        "one plan": detector(nms="native"),
        "no answers": detector(nms="kernel", input="uint8_bgr", verify=False),
        "int8": detector(precision="int8", calibration=photos, min_agreement=0),
        "onnx": trtbuild.build(folder / "net.onnx", head="classifier", max_batch=2),
    }


def assert_right(model, bundle):
    found = model.predict([*JPEGS, PICTURES[2], OnDevice(PICTURES[1])], conf=0.3)
    expected = trtbuild.load(bundle, "cpu").predict([*JPEGS, PICTURES[2], PICTURES[1]], conf=0.3)
    assert sum(map(len, expected))
    for ours, theirs in zip(found, expected, strict=True):
        if bundle.manifest.task == "classify":
            np.testing.assert_allclose(ours.probabilities, theirs.probabilities, atol=0.01)
        elif len(ours) or len(theirs):
            assert_same(rows(ours), rows(theirs), iou=0.9, score=0.1, conf=0.3)


@pytest.mark.parametrize(
    ("kind", "fault"),
    [("two plans", fault) for fault in FAULTS if fault != ANTIALIASING]
    + [(kind, fault) for kind in ("one plan", "no answers", "int8") for fault in ONE_OF_EACH]
    + [("onnx", ANTIALIASING if fault.startswith("preprocessing") else fault) for fault in ONE_OF_EACH],
)
def test_a_wrong_stage_is_named_or_done_without(kind, fault, bundles, simulated, caplog):
    bundle, stage = bundles[kind], fault.partition(":")[0]
    unused = ["selection"] * (kind in ("one plan", "onnx"))
    simulated.change(wrong=fault)
    if stage in REFUSED and stage not in unused:
        with pytest.raises(
            trtbuild.DeviceError, match=f"The {REFUSED[stage]} failed its self-check on the Sim"
        ):
            trtbuild.load(bundle, "cuda")
        return
    with trtbuild.load(bundle, "cuda") as model:
        before = simulated.counts()
        assert_right(model, bundle)
        work = simulated.counts() - before
    assert re.findall("|".join(WITHOUT.values()), caplog.text) == [WITHOUT.get(stage)] * (stage not in unused)
    assert bool(work["cuGraphLaunch"]) == (stage != "capture")
    assert bool(work["JPEG decodes"]) == (stage != "decoder")


@pytest.mark.parametrize("kind", ["two plans", "one plan", "int8", "onnx"])
def test_an_engine_that_has_passed_before_is_refused_once_it_is_wrong(kind, bundles, simulated, caplog):
    trtbuild.load(bundles[kind], "cuda").close()
    assert "WARNING" not in caplog.text
    simulated.change(wrong_by=0.5)
    with pytest.raises(trtbuild.DeviceError, match="The engine failed its self-check"):
        trtbuild.load(bundles[kind], "cuda")


def test_a_graph_that_cannot_be_instantiated_is_done_without(bundles, monkeypatch, caplog):
    monkeypatch.setattr(
        driver(), "cuGraphInstantiate", lambda *_: (driver().CUresult.CUDA_ERROR_NOT_SUPPORTED, None)
    )
    with trtbuild.load(bundles["two plans"], "cuda") as model:
        assert_right(model, bundles["two plans"])
    assert "runs without one" in caplog.text


def test_warn_does_not_bring_back_a_wrong_decoder(bundles, simulated, monkeypatch):
    simulated.change(wrong="decoder: red and blue are swapped")
    monkeypatch.setattr("trtbuild.runtime.tensorrt.calls.CapturedCall._ending", lambda *_: lambda: None)
    monkeypatch.setenv("TRTBUILD_SELF_CHECK", "warn")
    with trtbuild.load(bundles["onnx"], "cuda") as model:
        before = simulated.counts()["nvjpegDecode"]
        model.predict(JPEGS[0])
    assert simulated.counts()["nvjpegDecode"] == before > 0


def test_a_download_that_brings_nothing_is_named(bundles, monkeypatch):
    monkeypatch.setattr("trtbuild.runtime.tensorrt.calls.CapturedCall._ending", lambda *_: lambda: None)
    with pytest.raises(trtbuild.DeviceError, match="The download failed its self-check"):
        trtbuild.load(bundles["one plan"], "cuda")


def test_a_refused_model_leaves_nothing_on_the_gpu_and_warn_serves_it(
    bundles, simulated, monkeypatch, caplog
):
    simulated.change(wrong="selection: boxes are shifted by 4 pixels")
    with pytest.raises(trtbuild.DeviceError, match="SELF_CHECK=warn"):
        trtbuild.load(bundles["two plans"], "cuda")
    assert simulated.counts()["engines held"] == 0
    monkeypatch.setenv("TRTBUILD_SELF_CHECK", "warn")
    with trtbuild.load(bundles["two plans"], "cuda") as model:
        assert len(model.predict(PICTURES[0])[0]) and "served anyway" in caplog.text
