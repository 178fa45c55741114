"""Models that take one channel, or four."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import trtbuild
from tests.frontends.onnx.models import model
from tests.frontends.onnx.test_heads import HEADS
from tests.runtime.test_preprocessing import FORMS, by_the_kernel
from tests.support.oracle import assert_results_match
from trtbuild import InputError
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.image import HostImage
from trtbuild.core.images.preprocessing import preprocessed

NOISE = np.random.default_rng(0).integers(0, 256, (90, 50, 4), np.uint8)


@pytest.mark.gpu
@pytest.mark.parametrize(("planes", "form"), [(1, "float32"), (4, "uint8_bgr")])
@pytest.mark.parametrize("fit", ["pad", "stretch"])
def test_the_kernel_gives_the_cpus_planes(planes, form, fit):
    preprocess = Preprocess(size=(24, 32), stride=1, fit=fit, planes=planes, **FORMS[form])
    arrays = [NOISE[..., :3].copy(), NOISE[..., : max(planes, 3)].copy()]
    images = [*map(HostImage, arrays), HostImage(arrays[1], is_bgr=True)]
    expected = preprocessed([image.pixels() for image in images], preprocess)[0]
    np.testing.assert_allclose(by_the_kernel(images, preprocess), expected, atol=1e-6)


def averaging(planes, folder):
    """A classifier whose logits are the means of its channels."""
    text = (
        f"(float[1,{planes},8,8] x) => (float[1,{planes}] y) {{ y = ReduceMean<axes=[2,3], keepdims=0>(x) }}"
    )
    (path := folder / "net.onnx").write_bytes(model(text).SerializeToString())
    return trtbuild.build(path, head="classifier", mean=0, std=1)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_onnx_model_of_one_channel_takes_grey_and_colour(tmp_path, device):
    bundle = averaging(1, tmp_path)
    assert bundle.manifest.inputs[0].shape == (1, 1, 8, 8)
    with trtbuild.load(bundle, device) as loaded:
        results = loaded.predict([np.full((9, 7), 51, np.uint8), np.full((9, 7, 3), (255, 0, 0), np.uint8)])
    expected = 1 / (1 + np.exp(-np.array([[51], [76]]) / 255))
    np.testing.assert_allclose([result.probabilities for result in results], expected, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_onnx_model_of_four_channels_takes_only_images_that_have_them(tmp_path, device):
    array = np.full((9, 7, 4), (250, 10, 90, 160), np.uint8)
    Image.fromarray(array).save(tmp_path / "a.png")
    with trtbuild.load(averaging(4, tmp_path), device) as loaded:
        results = loaded.predict([array, tmp_path / "a.png", Image.fromarray(array)])
        results += loaded.predict(array[..., [2, 1, 0, 3]], channels="bgr")
        with pytest.raises(InputError, match="takes four channels"):
            loaded.predict(array[..., :3])
    shares = np.exp(array[0, 0] / 255)
    np.testing.assert_allclose([x.probabilities for x in results], [shares / shares.sum()] * 4, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_of_four_channels_can_have_a_secondary_one_and_cannot_be_one(tmp_path, device):
    text = """(float[1,4,32,64] x) => (float[1,7,42] y) {
        mean = ReduceMean<keepdims=0>(x)  none = Mul(mean, zero)  y = Add(none, table)
    }"""
    made = model(text, zero=np.float32(0), table=np.float32(HEADS["yolo"]["scores"][None]))
    (tmp_path / "four.onnx").write_bytes(made.SerializeToString())
    bundle = trtbuild.build(tmp_path / "four.onnx", head="yolo", verify=False)
    array = np.full((32, 64, 4), (250, 10, 90, 160), np.uint8)
    with trtbuild.load(bundle, device) as first, trtbuild.load(averaging(3, tmp_path), device) as second:
        (result,), shares = first.predict(array, secondary=second), np.exp(array[0, 0, :3] / 255)
        with pytest.raises(InputError, match="secondary model takes four channels"):
            first.predict(array, secondary=first)
    found = [x.probabilities for x in result.secondary]
    np.testing.assert_allclose(found, [shares / shares.sum()] * 2, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.models
def test_a_checkpoint_of_four_channels_gives_ultralytics_detections(ultralytics, data, coco, tmp_path):
    network = ultralytics.YOLO(data / "weights/yolov8n.pt").model
    first = network.model[0].conv
    first.weight.data = torch.cat([first.weight.flip(1), first.weight[:, :1] / 3], dim=1)
    first.in_channels = network.yaml["channels"] = 4
    torch.save({"model": network, "train_args": {"imgsz": 256}}, path := tmp_path / "four.pt")
    colours = cv2.imread(str(coco[0]))
    stored = np.dstack([colours, 255 - colours[..., 1]])
    cv2.imwrite(png := str(tmp_path / "a.png"), stored)
    cv2.imwritemulti(tiff := str(tmp_path / "pages.tiff"), list(cv2.split(stored)))
    expected = [ultralytics.YOLO(path)(x, conf=0.1, verbose=False)[0].numpy() for x in (png, tiff, stored)]
    bundle = trtbuild.build(path, precision="fp32", nms="kernel")
    assert bundle.manifest.verification.status == "passed" and bundle.manifest.self_check
    for device in ("cpu", "cuda"):
        with trtbuild.load(bundle, device) as loaded:
            assert_results_match(loaded.predict([png, tiff, stored], conf=0.1, channels="bgr"), expected, 0.1)
            assert len(loaded.predict(png, tile=320)[0])
