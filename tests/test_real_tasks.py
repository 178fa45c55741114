"""The real checkpoints of other families and tasks, on COCO images, against Ultralytics."""

import pytest
import torch

import trtbuild
from tests.support.networks import read_back_model
from tests.support.oracle import assert_results_match, oracle_results

# The fruit and ball detectors find little in COCO, so they are compared at a low confidence.
CASES = {
    "yolov8n-seg.pt": {},
    "yolo11n-5class.pt": {"conf": 0.05},
    "yolo26n-1class.pt": {"conf": 0.01},
    "yolo11n-cls-7class.pt": {},
}


@pytest.mark.parametrize("name", CASES)
def test_reference_and_network_match_ultralytics(name, ultralytics, data, coco, full):
    path, pictures, conf = (
        data / "weights" / name,
        coco if full else coco[21:24],
        CASES[name].get("conf", 0.25),
    )
    expected = oracle_results(path, pictures, **CASES[name])
    bundle = trtbuild.build(path, precision="fp32", verify=False, **CASES[name])
    with trtbuild.load(bundle, "cpu") as reference, read_back_model(bundle) as network:
        for model in (reference, network):
            print(name, model.device, assert_results_match(model.predict(pictures), expected, conf))


@pytest.mark.parametrize("name", CASES)
def test_the_default_build_passes_verification(name, data, coco):
    bundle = trtbuild.build(data / "weights" / name, calibration=coco[23], **CASES[name])
    assert bundle.manifest.verification.status == "passed"


def test_a_state_dict_with_a_linear_sppf_needs_its_family(ultralytics, data, coco):
    path = data / "weights/yolo11n-5class.pt"
    weights = torch.load(path, weights_only=False)["model"].state_dict()
    assert "family=yolo11-linear-sppf" in trtbuild.build(weights, verify=False).manifest.assumptions[1]
    bundle = trtbuild.build(weights, family="yolo11-linear-sppf", conf=0.05, verify=False)
    with trtbuild.load(bundle, "cpu") as model:
        assert_results_match(model.predict(coco[22:24]), oracle_results(path, coco[22:24], conf=0.05), 0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_engine_passes_verification(name, data, coco, thorough):
    options = {"calibration": coco[16:24]} if thorough else {"calibration": coco[23], "size": 224}
    report = trtbuild.build(data / "weights" / name, **options, **CASES[name]).manifest.verification
    assert (report.status, report.engine_run) == ("passed", True)
