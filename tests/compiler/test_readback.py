"""Calibrate the read-back evaluator on a network that NVIDIA's parser made, against ONNX Runtime."""

import shutil

import numpy as np
import onnxruntime

from trtbuild.compiler import toolkit
from trtbuild.reference.readback import ReadBack, read_network


def test_read_back_agrees_with_onnx_runtime(ultralytics, data, tmp_path):
    onnxruntime.disable_telemetry_events()
    weights = shutil.copy(data / "weights/yolov8n.pt", tmp_path)
    exported = ultralytics.YOLO(weights).export(format="onnx", imgsz=(96, 128))
    kit = toolkit("rtx")
    builder = kit.trt.Builder(kit.logger)
    network = builder.create_network(1 << int(kit.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = kit.trt.OnnxParser(network, kit.logger)
    assert parser.parse_from_file(str(exported))
    inputs = {"images": np.random.default_rng(0).random((1, 3, 96, 128), np.float32)}
    (expected,) = onnxruntime.InferenceSession(exported, providers=["CPUExecutionProvider"]).run(None, inputs)
    np.testing.assert_allclose(
        ReadBack(read_network(kit.trt, network)).infer(inputs)["output0"], expected, rtol=1e-4, atol=1e-3
    )
