"""Thresholds for each request, and the two plans that allow them."""

import logging
import shutil
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

import trtbuild
from tests.support import shapes
from tests.support.detections import rows
from trtbuild.builder import stages as builder
from trtbuild.builder.exports.triton.config import config_text
from trtbuild.builder.frontends import graphs
from trtbuild.builder.passes.detection import default_candidates
from trtbuild.builder.verification import run as verification
from trtbuild.core.bundle.files import HEAD_PLAN, PLAN, SELF_CHECK
from trtbuild.core.images.placement import Placement
from trtbuild.core.images.preprocessing import preprocessed
from trtbuild.core.tasks.thresholds import Thresholds
from trtbuild.runtime.selection.rows import result_of_rows
from trtbuild.runtime.tensorrt import calls as whole_call

SCENE = shapes.scene(0)[0]


def build(**options):
    return trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS | options)


@pytest.fixture(scope="module")
def released(bundle):
    return trtbuild.Bundle(bundle.manifest, bundle.plan, bundle.source)


@pytest.fixture(scope="module")
def head_only():
    return build(nms="kernel", max_batch=2, min_size=96)


def test_the_built_values_are_the_defaults(bundle):
    assert Thresholds.of(bundle.manifest) == Thresholds(0.25, 0.7, 300)
    given = Thresholds.of(bundle.manifest, conf=np.float32(0), classes=[bundle.manifest.names[2], 0, "0"])
    assert {given} == {Thresholds(0, 0.7, 300, (0, 2))}


@pytest.mark.parametrize(
    "given",
    [{"conf": -1}, {"conf": np.nan}, {"conf": "0.1"}, {"iou": 2}, {"iou": True}, {"agnostic": "no"}]
    + [{"max_det": bad} for bad in (0, 1.5, 3841, np.inf)],
    ids=str,
)
def test_a_bad_value_is_named(bundle, given):
    with pytest.raises(trtbuild.InputError, match=f"^{next(iter(given))} (must|is at most)"):
        Thresholds.of(bundle.manifest, **given)


def test_without_a_head_plan_a_request_can_only_filter(released, model):
    for given in ({"conf": 0.2}, {"iou": 0.5}, {"max_det": 301}, {"agnostic": True}, {"multi_label": True}):
        with pytest.raises(trtbuild.InputError, match=f"{next(iter(given))}=.* is built in.*--nms auto"):
            Thresholds.of(released.manifest, **given)
    middle = float(np.median(model.predict(SCENE)[0].scores)) - 1e-4
    with trtbuild.load(released, "cpu") as old:
        for given in ({}, {"conf": middle}, {"max_det": 1, "iou": 0.7}, {"classes": [0, 1]}):
            found, expected = (rows(each.predict(SCENE, **given)[0]) for each in (old, model))
            assert len(found)
            np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_default_bundle_has_both_plans(bundle):
    manifest = bundle.manifest
    assert manifest.options.nms == "native" and {PLAN, HEAD_PLAN} < manifest.files.keys()
    assert [y.name for y in manifest.outputs] == ["num_dets", "bboxes", "scores", "labels"]
    described = [(y.name, y.dtype) for y in manifest.head_outputs]
    assert described == [("box_logits", "float16"), ("class_logits", "float16"), ("anchors", "float32")]
    assert bundle.head_plan == bundle.files()[HEAD_PLAN] != bundle.plan


def test_a_plan_that_ran_out_of_candidates_says_so():
    small = build(nms="native", max_candidates=12, verify=False)
    assert (small.head_plan, small.manifest.head_outputs, small.manifest.objects_covered) == (None, None, 1)
    with trtbuild.load(small, "cpu") as loaded:
        found, blank = loaded.predict([SCENE, 0 * SCENE + 114])
    assert "Some objects may be missing" in found.notes[0]
    assert blank.notes == ()


def test_the_plans_candidates_grow_with_the_input():
    counts = [default_candidates(0.25, 300, side**2) for side in (320, 640, 960, 1280)]
    assert counts == [1024, 1024, 2304, 3840]
    assert default_candidates(0.25, 300, 1280**2, batch=256) == 1024


def test_a_result_says_when_the_kernel_had_too_many_candidates(bundle):
    at, none = Placement.unscaled((160, 160)), np.empty((0, 6), np.float32)
    notes = [result_of_rows(none, count, {}, at, bundle.manifest).notes for count in (30_000, 30_001)]
    assert notes[0] == ()
    assert "Over 30,000 candidates" in notes[1][0]


def test_nms_kernel_builds_the_head_plan_alone(head_only, model, tmp_path):
    manifest = trtbuild.Bundle.open(head_only.save(tmp_path / "b")).manifest
    assert (manifest.task, manifest.verification.status) == ("detect", "passed")
    assert (manifest.outputs, head_only.plan) == (manifest.head_outputs, head_only.head_plan)
    assert [name for name in head_only.files() if name.endswith(".engine")] == [PLAN]
    assert "max_batch_size: 0" in config_text(manifest)
    with trtbuild.load(head_only, "cpu") as loaded:
        np.testing.assert_array_equal(rows(loaded.predict(SCENE)[0]), rows(model.predict(SCENE)[0]))
        raw = loaded.infer({"images": preprocessed([SCENE], manifest.letterbox)[0]})
    assert [(name, y.dtype.name) for name, y in raw.items()] == [(y.name, y.dtype) for y in manifest.outputs]


@pytest.mark.parametrize("output", ["class_logits", "anchors"])
def test_a_wrong_head_plan_fails_verification(output, monkeypatch):
    def spoilt(graph):
        head = up_to_head(graph)
        head.outputs[output] = head.add(head.outputs[output], 0.5)
        return head

    up_to_head = graphs.up_to_head
    monkeypatch.setattr(graphs, "up_to_head", spoilt)
    with pytest.raises(trtbuild.VerificationError, match=f"(?s)head plan disagrees.*{output}: "):
        build(size=64)


def test_on_a_gpu_the_head_plan_is_the_twin(simulated, monkeypatch):
    monkeypatch.setattr(verification, "compile_graph", None)
    report = build(size=96).manifest.verification
    assert (report.status, report.engine_run) == ("passed", True)
    assert "anchors" in {check.what for check in report.checks}


def test_the_check_at_load_covers_the_head_plan(simulated, bundle, head_only):
    trtbuild.load(head_only, "cuda").close()
    weights = shapes.state_dict()
    weights["model.0.bn.weight"] = -weights["model.0.bn.weight"]
    other = trtbuild.build(weights, **shapes.OPTIONS, max_batch=4, nms="kernel", verify=False)
    files = bundle.manifest.files | {HEAD_PLAN: other.manifest.files[PLAN]}
    manifest = bundle.manifest.model_copy(update={"files": files})
    mixed = replace(bundle, manifest=manifest, _others=bundle._others | {HEAD_PLAN: other.plan})
    with pytest.raises(trtbuild.DeviceError, match=r"(?s)The engine failed.*at batch 1, class_logits"):
        trtbuild.load(mixed, "cuda")


def test_the_check_at_load_covers_the_selection_kernels(simulated, head_only, monkeypatch, tmp_path):
    monkeypatch.setenv("TRTBUILD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        whole_call, "kernel_thresholds", lambda head, wanted: head.thresholds(wanted.conf, 1, 50)
    )
    with pytest.raises(trtbuild.DeviceError, match="The selection kernel failed"):
        trtbuild.load(head_only, "cuda")


def test_the_first_releases_three_files_are_a_bundle(bundle, released, tmp_path, caplog):
    assert trtbuild.Bundle.open(released.save(tmp_path / "made")) == released
    assert not caplog.records
    folder = bundle.save(tmp_path / "copied")
    for name in (HEAD_PLAN, SELF_CHECK):
        (folder / name).write_bytes(b"other")
        with pytest.raises(trtbuild.InputError, match=f"{name} is truncated"):
            trtbuild.Bundle.open(folder)
        (folder / name).unlink()
    for path in (folder, shutil.make_archive(folder, "zip", folder)):
        caplog.clear()
        opened = trtbuild.Bundle.open(path)
        assert (opened, opened.head_plan, len(caplog.records)) == (released, None, 2)
    assert trtbuild.Bundle.open(opened.save(tmp_path / "again")) == released


def test_each_tensorrt_warning_is_logged_once_a_build(monkeypatch, caplog):
    def complaining(net, *arguments):
        for message in ("Converting scales.", "Something else.") * 3:
            net.kit.logger.log(net.trt.ILogger.WARNING, message)
        return b"plan"

    monkeypatch.setattr(builder, "compile_network", complaining)
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            build(verify=False)
    assert sorted(caplog.messages) == ["Converting scales."] * 2 + ["Something else."] * 2


def test_predict_takes_multi_label(model):
    picture, loose = shapes.scene(0)[0], {"conf": 1e-6, "iou": 1, "max_det": 3840}
    one, several = (model.predict(picture, multi_label=x, **loose)[0] for x in (False, True))
    assert len(one) < len(several)
    np.testing.assert_array_equal(np.unique(one.boxes, axis=0), np.unique(several.boxes, axis=0))


def test_requests_to_a_head_plan_are_never_joined():
    built = trtbuild.build(shapes.WEIGHTS, **shapes.OPTIONS, nms="kernel", max_batch=2, verify=False)
    session, manifest = trtbuild.load(built, "cpu")._session, built.manifest
    tensors = {"images": np.zeros(manifest.letterbox.input_shape(1), manifest.inputs[0].dtype)}
    answers = Future(), Future()
    jobs = [session.tensor_job(tensors, answer) for answer in answers]
    assert jobs[0].rows == session.runner.most_rows  # which leaves no room beside it
    session.queue.submit(*jobs)
    for answer in answers:
        np.testing.assert_array_equal(answer.result(60)["anchors"], session.infer(tensors)["anchors"])
