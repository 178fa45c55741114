"""Verification must catch a wrong build, so these tests break one on purpose."""

import dataclasses
import zipfile

import numpy as np
import onnx
import pytest

import trtbuild
from tests.frontends.onnx.models import model
from tests.support import shapes
from trtbuild.builder import stages as builder
from trtbuild.builder.frontends import graphs
from trtbuild.builder.graph import rewrite
from trtbuild.builder.ops import OPS
from trtbuild.builder.passes import detection
from trtbuild.builder.reference.network.record import layers_of
from trtbuild.builder.reference.network.registry import MEANINGS
from trtbuild.builder.samples import read_samples
from trtbuild.builder.verification import run
from trtbuild.core.images.preprocessing import preprocessed

BLANK = np.full((160, 160, 3), 114, np.uint8)


def build(**options):
    return trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS | options)


def test_the_report_says_what_was_compared(bundle):
    report = bundle.manifest.verification
    assert (report.status, report.engine_run, report.ran_on) == ("passed", False, "cpu")
    assert (report.network_run, report.batches) == (True, (1, 4))
    assert report.detections >= 3
    assert {check.what for check in report.checks} == {"box_logits", "class_logits", "anchors", "detections"}
    assert "engine itself was not run" in report.notes[0]


@pytest.mark.parametrize("kind", ["graph", "onnx fp32", "onnx fp16"])
def test_max_pools_lowered_as_averages_fail_with_no_gpu(kind, monkeypatch, tmp_path):
    def with_averages(net, *arguments):
        for layer_kind, layer in layers_of(net.trt, net.definition):
            if layer_kind == "POOLING":
                layer.type = net.trt.PoolingType.AVERAGE
        return compile_network(net, *arguments)

    compile_network = builder.compile_network
    monkeypatch.setattr(builder, "compile_network", with_averages)
    # From 0 to 255 the Tanh saturates and hides the fault. One range that agrees must not excuse the others.
    body = "c = Conv(x, w)  p = MaxPool<kernel_shape=[2,2]>(c)  y = Tanh(p)"
    weights = np.full((4, 3, 3, 3), 0.03, np.float32)
    onnx.save(model(f"(float[1,3,8,8] x) => (float[] y) {{ {body} }}", w=weights), tmp_path / "net.onnx")
    with pytest.raises(trtbuild.VerificationError, match="RMS error"):
        build() if kind == "graph" else trtbuild.build(tmp_path / "net.onnx", precision=kind[-4:])


def test_a_network_that_mixes_up_rows_fails(monkeypatch):
    def first_row_for_all(net, node):
        y = silu(net, node)
        if node.scope != "model.3.conv":
            return y
        first = net.add("gather", y, net.constant([0], "int32"), 0)
        return net.elementwise("SUM", first, net.elementwise("SUB", y, y))

    silu = OPS["silu"].lower
    monkeypatch.setitem(OPS, "silu", dataclasses.replace(OPS["silu"], lower=first_row_for_all))
    with pytest.raises(trtbuild.VerificationError, match="class_logits: RMS error"):
        build(max_batch=2, calibration=[shapes.scene(0)[0]], size=64)


def test_a_batch_too_large_for_the_cpu_is_said_not_to_have_run(monkeypatch):
    monkeypatch.setattr(run, "_MOST_WORK", 1)
    report = build(max_batch=512, opt_batch=64, size=64).manifest.verification
    assert report.batches == (1, 2)
    assert "A batch of 64 or 512 is too slow for the CPU, so the largest run was 2." in report.notes


def test_an_unknown_layer_is_named_and_the_graph_runs_instead(monkeypatch):
    monkeypatch.delitem(MEANINGS, "POOLING")
    report = build(size=96).manifest.verification
    assert (report.status, report.network_run) == ("passed", False)
    assert "does not know its layers POOLING" in report.notes[1]


def test_a_model_that_takes_images_takes_their_tensors(bundle):
    images = preprocessed([shapes.scene(seed)[0] for seed in (0, 1)], bundle.manifest.letterbox)[0]
    pictures = read_samples(images).images
    np.testing.assert_array_equal(preprocessed(pictures, bundle.manifest.letterbox)[0], images)
    with pytest.raises(trtbuild.InputError, match=r"floats in \[0, 1\]"):
        read_samples({"images": images * 255})


def test_no_detection_is_inconclusive():
    report = build(calibration=[BLANK]).manifest.verification
    assert (report.status, report.detections, report.samples) == ("inconclusive", 0, "1 calibration image(s)")
    assert all(check.measured > 0 for check in report.checks if check.what != "anchors")


def test_too_many_candidates_are_reported():
    assert "over max_candidates" in build(max_candidates=2).manifest.verification.notes[-1]


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_wrong_layer_fails_even_with_no_detections(precision, monkeypatch):
    def wrong_activation(g, node, inputs):
        return [g.op("relu", *inputs)] if node.op == "silu" and node.scope == "model.3.conv" else None

    lower = graphs.as_layers
    monkeypatch.setattr(graphs, "as_layers", lambda *arguments: rewrite(lower(*arguments), wrong_activation))
    with pytest.raises(trtbuild.VerificationError, match="class_logits: RMS error"):
        build(precision=precision, calibration=[BLANK])


@pytest.mark.parametrize("fault", ["no suppression", "no detections", "shifted boxes"])
def test_wrong_detections_fail(fault, monkeypatch):
    boxes = detection.decode_boxes
    name, broken = {
        "no suppression": ("suppression_rounds", lambda conf: 0),
        "no detections": ("logit", lambda conf: 1000.0),
        "shifted boxes": ("decode_boxes", lambda g, *inputs: g.add(boxes(g, *inputs), 2)),
    }[fault]
    monkeypatch.setattr(detection, name, broken)
    with pytest.raises(trtbuild.VerificationError, match="detections: "):
        build()


def test_activations_that_overflow_fp16_fail_with_advice():
    weights = {key: value.astype(np.float32) for key, value in shapes.state_dict().items()}
    weights["model.0.bn.weight"] *= 1e3
    weights["model.1.bn.weight"] *= 1e3
    with pytest.raises(trtbuild.VerificationError, match=r"(?s)Try precision=fp32.*not finite"):
        trtbuild.build(weights, size=160)


def test_calibration_folders_and_zips_skip_stray_files(tmp_path):
    files = {
        "a/b.PNG": shapes.encode(BLANK),
        "labels/b.txt": b"0",
        ".DS_Store": b"",
        "__MACOSX/a/._b.png": b"x",
    }
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
        archive.extractall(tmp_path / "set")
    assert [len(read_samples(tmp_path / name).images) for name in ("set", "set.zip")] == [1, 1]
