"""`nms=auto` when EfficientNMS fails, on the simulated device."""

import logging
import signal

import numpy as np
import pytest

import trtbuild
from tests.simulated import efficient_nms
from tests.support import shapes
from trtbuild import BuildError, DeviceError, VerificationError
from trtbuild.builder import stages as builder
from trtbuild.builder.frontends.graphs import GraphSource
from trtbuild.builder.verification import run

SCENES = [shapes.scene(seed)[0] for seed in range(2)]


@pytest.fixture
def compiled(simulated, monkeypatch):
    """Each plan that the builder has started on."""
    simulated.change(tensorrt=True)
    started, real = [], builder._compile

    def recorded(source, *others, is_head, reports):
        started.append("head" if is_head else source.options.nms)
        return real(source, *others, is_head=is_head, reports=reports)

    monkeypatch.setattr(builder, "_compile", recorded)
    return started


def build(**options):
    return trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS | {"calibration": SCENES} | options)


def refuse_the_layer(monkeypatch):
    monkeypatch.setattr(efficient_nms.Creator, "create_plugin", lambda *_: None)


def find_nothing(monkeypatch):
    real = efficient_nms.select
    monkeypatch.setattr(efficient_nms, "select", lambda *given: [0 * y for y in real(*given)])


def failing_engine(method):
    def plant(monkeypatch):
        real, with_plugin = run.Engine, []

        def fail(*_):
            raise DeviceError("no such plugin.")

        def opened(plan, kit, gpu, inputs, outputs):
            if outputs[0].name == "num_dets" and not with_plugin:
                with_plugin.append(plan)
            if plan in with_plugin and method == "load":
                fail()
            engine = real(plan, kit, gpu, inputs, outputs)
            if plan in with_plugin:
                engine.infer = fail
            return engine

        monkeypatch.setattr(run, "Engine", opened)

    return plant


FAULTS = {
    "build": (refuse_the_layer, BuildError, "did not build: TensorRT refused the plugin_v2 layer"),
    "load": (failing_engine("load"), DeviceError, "did not run: no such plugin."),
    "run": (failing_engine("infer"), DeviceError, "did not run: no such plugin."),
    "verify": (find_nothing, VerificationError, "did not verify: detections: share unmatched is 1, over"),
}


def test_a_plugin_that_works_is_kept(compiled):
    manifest = build().manifest
    assert (manifest.options.nms, manifest.plugins, manifest.notes) == (
        "efficient",
        (efficient_nms.NAME,),
        (),
    )
    assert compiled == ["efficient", "head"]


@pytest.mark.parametrize("fault", FAULTS)
def test_auto_falls_back_and_says_why(compiled, monkeypatch, caplog, fault):
    plant, _, reason = FAULTS[fault]
    plant(monkeypatch)
    manifest = build().manifest
    assert compiled == ["efficient", "head", "native"]
    assert (manifest.options.nms, manifest.plugins, manifest.verification.status) == ("native", (), "passed")
    assert manifest.head_plan and manifest.self_check and "nms" not in manifest.requested
    (note,) = manifest.notes
    assert reason in note and "precision=fp32" not in note
    assert ("trtbuild.build", logging.WARNING, note) in caplog.record_tuples


@pytest.mark.parametrize("fault", FAULTS)
def test_an_explicit_efficient_fails(compiled, monkeypatch, fault):
    plant, error, _ = FAULTS[fault]
    plant(monkeypatch)
    with pytest.raises(error):
        build(nms="efficient")
    assert compiled == ["efficient"]


def test_a_fault_that_no_sample_shows_is_found_by_the_self_check(compiled, monkeypatch):
    find_nothing(monkeypatch)
    manifest = build(calibration=[np.full((64, 64, 3), 114, np.uint8)]).manifest
    assert (manifest.options.nms, manifest.verification.detections) == ("native", 0)
    assert "share missed" in manifest.notes[0] and manifest.self_check


def test_int8_is_calibrated_once(compiled, monkeypatch):
    calls, real = [], GraphSource.calibrated
    monkeypatch.setattr(GraphSource, "calibrated", lambda *given: calls.append(1) or real(*given))
    refuse_the_layer(monkeypatch)
    manifest = build(precision="int8", min_agreement=0, verify=False).manifest
    assert (len(calls), manifest.options.nms) == (1, "native") and manifest.quantization.scales


def test_a_builder_that_fails_on_the_head_plan_too_is_not_tried_again(compiled, monkeypatch, caplog):
    def refuse(*_):
        raise BuildError("out of memory")

    monkeypatch.setattr(builder, "compile_network", refuse)
    with pytest.raises(BuildError, match="out of memory"):
        build()
    assert compiled == ["efficient", "head"] and "nms=native" not in caplog.text


def test_a_wrong_head_plan_is_not_blamed_on_the_plugin(compiled, simulated):
    simulated.change(wrong_by=0.5)
    with pytest.raises(VerificationError):
        build()
    assert compiled == ["efficient", "head"]


def test_a_gpu_that_has_failed_is_not_built_on_again(compiled, simulated, monkeypatch):
    real = efficient_nms.select
    monkeypatch.setattr(efficient_nms, "select", lambda *given: simulated.change(fatal=True) or real(*given))
    with pytest.raises(DeviceError, match="ILLEGAL_ADDRESS"):
        build()
    assert compiled == ["efficient", "head"]


def test_ctrl_c_ends_the_build(compiled, monkeypatch):
    monkeypatch.setattr(builder, "compile_network", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        build()
    assert compiled == ["efficient"]
