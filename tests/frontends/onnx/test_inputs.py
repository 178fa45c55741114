"""What an ONNX model is verified on: the usual ranges, or the user's images and tensors."""

import zipfile

import numpy as np
import onnx
import pytest
from PIL import Image

import trtbuild
from tests.frontends.onnx.models import CNN, draw, model
from tests.support import shapes
from trtbuild import InputError

# 27 taps of 20 stay under FP16's 65504 on inputs up to 2, and pass it on raw pixels.
OVERFLOWING = model(
    "(float[1,3,8,8] x) => (float[] y) { y = Conv(x, w) }", w=np.full((4, 3, 3, 3), 20, np.float32)
)
PAIR = "(float[n,4] a, int32[n,1] b) => (float[] y) { p = MatMul(a, m)  f = Cast<to=1>(b)  y = Add(p, f) }"


def report_of(build, made, **options):
    return build(made, verify=True, **options).manifest.verification


def test_fp16_that_overflows_only_on_raw_pixels_is_not_passed(build):
    for samples in (None, [np.full((9, 9, 3), 250, np.uint8)]):
        report = report_of(build, OVERFLOWING, calibration=samples)
        assert report.status == "inconclusive"
        assert "not on inputs from 0 to 255 (y: " in report.notes[-1] and "not finite" in report.notes[-1]
    assert report_of(build, OVERFLOWING, calibration=draw(1, 3, 8, 8)).status == "passed"
    mended = build(OVERFLOWING, verify=True, calibration=255 * draw(1, 3, 8, 8)).manifest
    assert mended.verification.status == "passed" and "stay in FP32: y" in " ".join(mended.notes)


def test_yunet_builds_by_default_and_passes_on_its_own_inputs(data, coco):
    bundle = trtbuild.build(data / "onnx/yunet.onnx")
    report = bundle.manifest.verification
    assert (report.status, report.network_run) == ("passed", True)
    assert trtbuild.build(bundle, precision="fp32").manifest.verification.status == "passed"
    size = bundle.manifest.inputs[0].shape[:1:-1]
    photo = np.float32(Image.open(coco[0]).convert("RGB").resize(size)).transpose(2, 0, 1)
    assert trtbuild.build(bundle, calibration=photo).manifest.verification.status == "passed"


def test_images_fill_every_batch_size(build):
    report = report_of(build, CNN, size=8, max_batch=3, opt_batch=2, calibration=[shapes.scene(0)[0]])
    assert (report.status, report.samples, report.batches) == ("passed", "1 calibration image(s)", (1, 2, 3))


def test_tensors_come_by_name_in_files_folders_and_zips(build, tmp_path):
    tensors = {"a": np.float64(draw(5, 4)), "b": np.arange(5).reshape(5, 1)}
    (folder := tmp_path / "set").mkdir()
    np.savez(folder / "one.npz", **tensors)
    for given in (tensors, folder):
        report = report_of(build, PAIR, max_batch=2, calibration=given)
        assert (report.status, report.samples, report.batches) == (
            "passed",
            "3 set(s) of calibration tensors",
            (1, 2),
        )
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive, archive.open("x.npy", "w") as entry:
        np.save(entry, draw(3, 8, 8))
    assert report_of(build, CNN, size=8, calibration=tmp_path / "set.zip").samples.startswith("1 set(s)")


def test_samples_that_do_not_fit_are_refused(build, tmp_path):
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    image = shapes.scene(0)[0]
    for given, message in [
        (image, "not one image"),
        (draw(1, 4), "bare array"),
        ({"a": draw(1, 4)}, "b is missing"),
        ({"a": draw(1, 4), "b": draw(1, 1)}, "b is float32"),
        ([image, draw(1, 4)], "both images and tensors"),
        (tmp_path / "pickled.npy", "pickled.npy is not a whole array"),
    ]:
        with pytest.raises(InputError, match=message):
            build(PAIR, verify=True, calibration=given)
    with pytest.raises(InputError, match="verify is off"):
        build(CNN, size=8, calibration=image)


def test_nodes_out_of_order_build_and_a_cycle_is_refused(build):
    made, x = model(CNN), draw(1, 3, 8, 8)
    backwards = onnx.GraphProto(node=made.graph.node[::-1])
    made.graph.ClearField("node")
    made.graph.node.extend(backwards.node)
    bundle = build(made, size=8, verify=True)
    assert bundle.manifest.verification.status == "passed"
    with trtbuild.load(bundle, "cpu") as loaded, trtbuild.load(build(CNN, size=8), "cpu") as ordered:
        np.testing.assert_array_equal(loaded.infer({"x": x})["scores"], ordered.infer({"x": x})["scores"])
    with pytest.raises(InputError, match="not valid"):
        build("(float[2] x) => (float[2] y) { a = Add(x, y)  y = Relu(a) }")
