"""Real detectors, from each kind of source, as DeepStream's config and parser would use them."""

import numpy as np
import pytest

import trtbuild
from tests.exports import support
from tests.support import shapes
from tests.support.detections import rows
from tests.support.invented import PICTURES, SIZE, invent
from trtbuild.builder.exports.deepstream import DeepStream
from trtbuild.core.images.preprocessing import preprocessed

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize(
    ("config", "as_onnx", "options"),
    [
        ("yolov8n", True, {"iou": 0.4, "agnostic": True}),
        ("yolov10n", False, {"head": "one2one", "max_det": 20}),
    ],
)
def test_the_boxes_of_predict(ultralytics, simulated, tmp_path, full, config, as_onnx, options):
    if not (as_onnx or full):
        pytest.skip("only with --full")
    simulated.change(tensorrt=True)
    source = invent(f"{config}.yaml", tmp_path)
    if as_onnx:
        source = ultralytics.YOLO(source).export(format="onnx", imgsz=SIZE, dynamic=True)
    bundle = trtbuild.build(source, size=SIZE, precision="fp32", conf=0.15, verify=False, **options)
    support.invoke("export-deepstream", bundle.save(tmp_path / "best.trt"), folder := tmp_path / "out")
    # Padded already, as the images were that the invented weights are stable on.
    (planes,) = preprocessed(PICTURES[:1], bundle.manifest.letterbox.at(SIZE))[0]
    config, frame = support.nvinfer_config(folder), (planes.transpose(1, 2, 0) * 255).round().astype(np.uint8)
    found = support.parsed_rows(
        config, support.nvinfer_outputs(folder, [support.nvinfer_input(config, frame)[0]])
    )
    found[:, :4] = found[:, :4].clip(0, SIZE[::-1] * 2)
    with trtbuild.load(bundle, "cpu") as model:
        expected = rows(model.predict(frame)[0])
    assert len(expected)
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_an_8_bit_model_keeps_its_scales_and_is_verified_on_the_users_images(
    simulated, tmp_path, monkeypatch
):
    simulated.change(tensorrt=True)
    scenes = [shapes.scene(seed)[0] for seed in range(2)]
    options = shapes.OPTIONS | {"precision": "int8", "min_agreement": 0, "nms": "kernel", "verify": False}
    bundle = trtbuild.build(shapes.WEIGHTS, calibration=scenes, **options)
    (photo := tmp_path / "a.png").write_bytes(shapes.encode(scenes[0]))
    built, files = [], DeepStream.files
    monkeypatch.setattr(DeepStream, "files", lambda *given: built.append(given[1]) or files(*given))
    support.invoke(
        "export-deepstream", bundle.save(tmp_path / "best.trt"), tmp_path / "out", "--calibration", photo
    )
    assert built[0].quantization == bundle.manifest.quantization
    assert built[0].verification.status == "passed" and built[0].verification.samples.startswith("1 ")
