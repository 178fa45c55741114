"""The check at load. Engines here run on the simulated device."""

import logging

import numpy as np
import onnx
import pytest

import trtbuild
from tests.frontends.onnx.models import CNN, model
from tests.support import shapes
from tests.support.server import Server, assert_problem
from trtbuild.builder.verification import synthetic as lures
from trtbuild.core.bundle.files import SELF_CHECK
from trtbuild.runtime.selfcheck.compare import failures
from trtbuild.runtime.selfcheck.probes import compare_probes, load_probes

RUNS = "execute_async_v3"


@pytest.fixture(scope="module")
def tensors(tmp_path_factory):
    onnx.save(model(CNN), path := tmp_path_factory.mktemp("onnx") / "net.onnx")
    return trtbuild.build(path, size=8, max_batch=6, opt_batch=3)


def probes_of(bundle):
    return load_probes(bundle.files()[SELF_CHECK])


def test_a_right_engine_is_checked_once_on_each_kind_of_gpu(simulated, tensors):
    simulated.change(gpus=["L4", "L4", "A10"])
    ran = []
    for device in ("cuda:0", "cuda:0", "cuda:1", "cuda:2"):
        before = simulated.counts()[RUNS]
        trtbuild.load(tensors, device).close()
        ran.append(simulated.counts()[RUNS] > before)
    assert ran == [True, False, False, True]


@pytest.mark.parametrize("batch", [1, 2, 3, 4, 6])
def test_an_engine_that_is_wrong_at_one_batch_is_refused(simulated, tensors, batch):
    simulated.change(wrong_by=0.5, wrong_at_batch=batch)
    with pytest.raises(trtbuild.DeviceError, match=f"at batch {batch}, maps: RMS error") as refusal:
        trtbuild.load(tensors, "cuda")
    assert str(refusal.value).count("at batch") == str(refusal.value).count(f"at batch {batch},")


def test_a_detector_wrong_only_at_max_batch_stays_refused_until_overridden(
    simulated, bundle, monkeypatch, caplog
):
    simulated.change(wrong_by=0.5, wrong_at_batch=4)
    for _ in range(2):
        with pytest.raises(
            trtbuild.DeviceError, match=r"(?s)Simulated L4.*at batch 4, detections.*SELF_CHECK=warn"
        ):
            trtbuild.load(bundle, "cuda")
        simulated.change(wrong_by=0)  # so the second refusal is from memory
    for mode in ("warn", "off"):
        monkeypatch.setenv("TRTBUILD_SELF_CHECK", mode)
        trtbuild.load(bundle, "cuda").close()
    assert caplog.text.count("served anyway") == 1
    monkeypatch.setenv("TRTBUILD_SELF_CHECK", "no")
    with pytest.raises(trtbuild.InputError, match="Use on, warn or off"):
        trtbuild.load(bundle, "cuda")


def test_the_service_refuses_a_wrong_engine(simulated, tmp_path):
    with Server(tmp_path, device="cuda") as server:
        upload = "net.onnx", model(CNN).SerializeToString()
        (engine,) = server.build(upload, size=8, max_batch=2)["engine_ids"]
        assert server.http.get(f"/v1/engines/{engine}").json()["manifest"]["verification"]["engine_run"]
        simulated.change(wrong_by=0.5, wrong_at_batch=2)
        assert_problem(server.http.get(f"/v2/models/{engine}/ready"), 503, "self-check", "at batch 2")


def test_a_bundle_with_no_answers_loads_with_a_log_line(simulated, tensors, caplog):
    unverified = trtbuild.build(tensors, verify=False)
    with caplog.at_level(logging.INFO, "trtbuild.selfcheck"):
        trtbuild.load(unverified, "cuda").close()
    assert "keeps no answers" in caplog.text and SELF_CHECK not in unverified.files()


def test_calibration_images_stay_out_of_the_bundle(bundle):
    calibrated = trtbuild.build(
        shapes.WEIGHTS, **shapes.OPTIONS, max_batch=4, calibration=[shapes.scene(3)[0]]
    )
    assert calibrated.files()[SELF_CHECK] == bundle.files()[SELF_CHECK]
    assert len(bundle.files()[SELF_CHECK]) < 5 * 70_000  # three square inputs, a wide one and a tall one


def test_a_detector_that_sees_nothing_in_the_drawn_images_is_still_checked(simulated, monkeypatch):
    grey = np.full((64, 64, 3), 114, np.uint8)
    monkeypatch.setattr(lures, "synthetic_images", lambda: [grey, grey])
    bundle = trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS | {"size": 64})
    with trtbuild.load(bundle, "cuda") as loaded:
        assert len(loaded.predict(grey)[0].scores) == 0
    assert faults(bundle, probes_of(bundle)[0], []) == ["share missed"]


def test_an_fp32_plan_keeps_only_answers_that_are_firm_in_tf32(tmp_path):
    """In FP32 the two filters differ by a little, and in TF32 by nothing."""
    body = "a = Conv(x, w)  b = Conv(x, v)  y = Sub(a, b)"
    w = np.ones((4, 3, 1, 1), np.float32)
    kept = []
    for factor in (1.0004, 2):
        net = model(f"(float[1,3,8,8] x) => (float[] y) {{ {body} }}", w=w, v=w * np.float32(factor))
        onnx.save(net, tmp_path / "net.onnx")
        manifest = trtbuild.build(tmp_path / "net.onnx", precision="fp32").manifest
        kept.append((manifest.verification.status, manifest.self_check is not None))
    assert kept == [("passed", False), ("passed", True)]


def faults(bundle, probe, detections):
    """What the check holds against an engine that returns these (box, score, label)."""
    outputs = {y.name: np.zeros((1, *y.shape[1:]), y.dtype) for y in bundle.manifest.outputs}
    outputs["num_dets"][:] = len(detections)
    for row, values in enumerate(detections):
        outputs["bboxes"][0, row], outputs["scores"][0, row], outputs["labels"][0, row] = values
    checks = compare_probes([probe], lambda _: outputs, bundle.manifest, "fp16", [])
    return [check.metric for check in failures(checks)]


BEST, TWIN = ([0, 0, 40, 40], 0.9, 0), ([0, 0, 40, 50], 0.899, 0)
OTHER_LABEL = ([0, 0, 40, 40], 0.898, 1)
BEHIND_TWIN = ([0, 0, 40, 66], 0.5, 0)  # TWIN suppresses it, and BEST does not
BORDERLINE, FAINT = ([80, 80, 99, 99], 0.252, 2), ([50, 0, 70, 20], 0.01, 0)


@pytest.mark.parametrize(
    ("detections", "expected"),
    [
        ([BEST, BEHIND_TWIN, BORDERLINE], []),
        ([TWIN], []),
        ([OTHER_LABEL, TWIN], []),
        ([BORDERLINE], ["share missed"]),
        ([BEST, TWIN], ["share not suppressed"]),
        ([BEST, ([50, 0, 70, 20], 0.6, 0)], ["share that the reference lacks"]),
        ([(BEST[0], 0.9, 2)], ["share that the reference lacks"]),
        ([(BEST[0], 0.86, 0)], ["median score error"]),
        ([([2, 0, 42, 40], 0.9, 0)], ["1 - median IoU"]),
        ([(BEST[0], np.nan, 0)], ["share that the reference lacks", "share missed"]),
    ],
)
def test_near_ties_and_borderline_detections_may_go_either_way(bundle, detections, expected):
    columns = zip(BEST, TWIN, OTHER_LABEL, BEHIND_TWIN, BORDERLINE, FAINT, strict=True)
    candidates = dict(zip(("bboxes", "scores", "labels"), map(np.float32, columns), strict=True))
    assert faults(bundle, probes_of(bundle)[0]._replace(candidates=candidates), detections) == expected
