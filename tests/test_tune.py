"""`tune`, on a simulated device that is told which plans are faster, and which are wrong."""

import errno
import json
import logging
import signal

import numpy as np
import pytest
from typer.testing import CliRunner

import trtbuild
from tests.frontends.onnx import models
from tests.frontends.onnx.test_fp16 import overflowing
from tests.support import shapes
from tests.support.graphs import document, node
from tests.support.server import Server, assert_problem
from trtbuild import Bundle, InputError
from trtbuild.builder import tuning
from trtbuild.builder.verification import run
from trtbuild_api.cli import app

SCENES = [shapes.scene(seed, 96, 96)[0] for seed in range(2)]
OPTIONS = shapes.OPTIONS | {"size": 96, "rect": False}
RELU = document({"x": [1, 4]}, node("relu", "x"))


@pytest.fixture
def gpu(simulated, monkeypatch):
    """Its clock has no noise. RTX's real plans may be the same bytes at any setting, so it has the other flavour."""
    monkeypatch.setattr(tuning, "_ROUNDS", 1)
    simulated.change(tensorrt=True, pace={})
    return simulated


def outcomes(bundle):
    return {trial.name: trial.outcome for trial in bundle.manifest.tuning.trials}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_faster_variant_is_kept_and_a_faster_wrong_one_is_not(gpu, tmp_path):
    present = trtbuild.build(shapes.WEIGHTS, verify=False, **OPTIONS)
    gpu.change(pace={"TANH": 0.8, "level 5": 0.5, "streams 0": 1.1}, wrong_with="level 5", wrong_by=1)
    tuned = Bundle.open(trtbuild.tune(present, calibration=SCENES).save(tmp_path / "tuned"))
    assert outcomes(tuned) == {
        "present plan": "",
        "plain rebuild": "no faster",
        "merged siblings": "no faster",
        "boxes at candidates": "does not apply",
        "fusable SiLU": "faster",
        "no auxiliary streams": "no faster",
        "3 auxiliary streams": "no faster",
        "optimisation level 5": "faster, but not verified",
    }
    report = tuned.manifest.tuning
    assert (report.kept, report.ratio) == (("fusable SiLU",), pytest.approx(0.8))
    assert report.trials[-1].ratio == pytest.approx(0.4) and "box_logits" in report.trials[-1].reason
    assert tuned.plan == present.plan and tuned.head_plan != present.head_plan
    assert tuned.manifest.verification.status == "passed" and tuned.manifest.self_check
    with trtbuild.load(tuned, "cuda") as ours, trtbuild.load(present, "cuda") as usual:
        (found,), (expected,) = ours.predict(SCENES[0]), usual.predict(SCENES[0])
    assert len(expected) and found.boxes == pytest.approx(expected.boxes, abs=0.5)

    rebuilt = trtbuild.build(tuned, verify=False)
    assert rebuilt.head_plan == present.head_plan and rebuilt.manifest.tuning is None
    assert [note for note in rebuilt.manifest.notes if "not tuned" in note]


def test_a_second_tuning_starts_afresh_and_never_loses(gpu):
    gpu.change(pace={"streams 0": 0.9, "level 5": 0.9})
    first = trtbuild.build(RELU, tune=True)
    assert first.manifest.tuning.kept == ("no auxiliary streams", "optimisation level 5")
    gpu.change(pace={"streams 0": 0.5, "level 5": 1.5, "streams 3": 0.8})
    second = trtbuild.tune(first)
    assert second.manifest.tuning.kept == ("no auxiliary streams",)
    late = trtbuild.tune(second, minutes=1e-9)
    assert late.plan == second.plan and late.manifest.tuning.kept == second.manifest.tuning.kept
    assert list(outcomes(late).values())[2:] == ["out of time"] * 6


@pytest.mark.models
def test_a_gain_at_one_shape_does_not_pay_for_a_loss_at_another():
    assert tuning._is_faster(np.array([0.5, 1]), np.ones(2))
    assert not tuning._is_faster(np.array([0.5, 1.1]), np.ones(2))
    manifest = trtbuild.build(
        shapes.WEIGHTS, size=160, opt_batch=2, max_batch=4, nms="kernel", target="sm89", verify=False
    ).manifest
    assert tuning._shapes(manifest) == [*(((rows, 3, 160, 160),) for rows in (2, 1, 4)), ((2, 3, 96, 160),)]


@pytest.mark.models
def test_a_plan_with_its_own_nms_takes_every_rewrite(gpu, monkeypatch):
    monkeypatch.setattr(tuning, "_is_faster", lambda *_: True)
    monkeypatch.setattr(tuning, "SETTINGS", {})
    built = trtbuild.build(
        shapes.WEIGHTS, calibration=SCENES, tune=True, **OPTIONS | {"nms": "native", "max_candidates": 50}
    )
    assert built.manifest.tuning.kept == ("merged siblings", "boxes at candidates", "fusable SiLU")
    assert built.manifest.verification.status == "passed"


@pytest.mark.models
def test_eight_bits_are_kept_only_if_allowed_and_a_rebuild_keeps_them(gpu, full):
    if not full:
        pytest.skip("needs --full")
    present = trtbuild.build(shapes.WEIGHTS, verify=False, **OPTIONS)
    gpu.change(pace={"QUANTIZE": 0.6, "streams 0": 0.9})
    with pytest.raises(InputError, match="needs calibration"):
        trtbuild.tune(present, allow=["int8"])
    tuned = trtbuild.tune(present, calibration=SCENES, allow=["int8"], min_agreement=0.5)
    assert tuned.manifest.tuning.kept == ("int8", "no auxiliary streams")
    assert tuned.manifest.quantization.agreement >= 0.5
    assert trtbuild.build(tuned, verify=False).manifest.quantization == tuned.manifest.quantization


def test_the_command_replaces_a_bundle_whole_or_not_at_all(gpu, tmp_path, monkeypatch):
    folder = trtbuild.build(RELU).save(tmp_path / "bundle")
    before = contents(folder)
    for logger in map(logging.getLogger, ("trtbuild", "trtbuild.build")):  # a command changes these
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "level", logger.level)
    gpu.change(pace={"level 5": 0.5})

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(tuning, "verify", lambda *_: signal.raise_signal(signal.SIGINT))
        cancelled = CliRunner().invoke(app, ["tune", str(folder)])
        assert cancelled.exit_code == 130 and "Cancelled" in cancelled.stderr
    with monkeypatch.context() as patch:
        patch.setattr("trtbuild.core.files._write_durably", full)
        assert "No space left" in str(CliRunner().invoke(app, ["tune", str(folder)]).exception)
    assert contents(folder) == before and list(tmp_path.iterdir()) == [folder]
    done = CliRunner().invoke(app, ["tune", str(folder)], catch_exceptions=False)
    assert done.stdout.splitlines()[-1].split() == ["optimisation", "level", "5", "50.000", "0.50", "faster"]
    assert Bundle.open(folder).manifest.tuning.kept == ("optimisation level 5",)


def test_an_onnx_bundle_gets_the_builders_settings(gpu, tmp_path):
    (path := tmp_path / "a.onnx").write_bytes(models.model(models.CNN).SerializeToString())
    gpu.change(pace={"streams 3": 0.7})
    tuned = trtbuild.tune(trtbuild.build(path, shapes="x:1x3x8x8"))
    assert tuned.manifest.tuning.kept == ("3 auxiliary streams",)
    assert outcomes(tuned)["fusable SiLU"] == "does not apply"


def test_variants_keep_the_layers_that_verification_put_in_fp32(gpu, tmp_path):
    (path := tmp_path / "a.onnx").write_bytes(overflowing().SerializeToString())
    gpu.change(pace={"streams 3": 0.7, "level 5": 0.7})
    report = trtbuild.build(path, tune=True).manifest.tuning
    assert report.kept == ("3 auxiliary streams", "optimisation level 5")
    assert report.ratio == pytest.approx(0.49)


def test_a_variant_that_only_just_verifies_does_not_cost_the_self_check(gpu, monkeypatch):
    def only_just(bundle, *rest):
        with monkeypatch.context() as patch:
            patch.setattr(run, "_firm_probes", lambda *_: [])
            return run.verify(bundle, *rest)

    monkeypatch.setattr(tuning, "verify", only_just)
    gpu.change(pace={"level 5": 0.5})
    tuned = trtbuild.build(RELU, tune=True)
    assert tuned.manifest.self_check and outcomes(tuned)["optimisation level 5"] == "faster, but not verified"


@pytest.mark.models
def test_over_http(gpu, tmp_path):
    gpu.change(pace={"level 5": 0.5})
    upload = "a.json", json.dumps(RELU).encode()
    with Server(tmp_path) as server:
        assert_problem(server.submit(upload, tune=True, flavor="rtx", target="sm120"), 422, "none here runs")
        assert_problem(server.submit(upload, tune=True, verify=False), 422, "verify is off")
        engine = server.http.get(f"/v1/engines/{server.build(upload, tune=True)['engine_ids'][0]}").json()
    assert engine["manifest"]["tuning"]["kept"] == ["optimisation level 5"]


def test_without_a_gpu_it_says_so():
    for call in (lambda: trtbuild.build(RELU, tune=True), lambda: trtbuild.tune(trtbuild.build(RELU))):
        with pytest.raises(InputError, match="Tuning times plans on a GPU, and there is none"):
            call()


@pytest.mark.parametrize(
    "keywords, phrase",
    [({"minutes": 0}, "above 0"), ({"allow": ["fp16"]}, "int8 and fp8"), ({"min_agreement": 0.9}, "8-bit")],
)
def test_bad_requests_are_refused(keywords, phrase):
    with pytest.raises(InputError, match=phrase):
        trtbuild.tune("never opened", **keywords)
