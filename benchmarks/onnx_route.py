"""The usual route to an engine: Ultralytics' ONNX export, then TensorRT's parser and builder."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

FASTEST: dict[str, Any] = {"simplify": False}
"""The quickest export: in FP32, and without onnxslim."""


def export_onnx(weights: Path, folder: str, **settings: Any) -> Path:
    from ultralytics import YOLO

    return Path(YOLO(shutil.copy(weights, folder)).export(format="onnx", device="cpu", **settings))


def build_plan(onnx: Path, trt: Any, logger: Any, *, for_this_gpu: bool = False) -> bytes:
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(onnx)):
        sys.exit(f"The parser refused {onnx}: {parser.get_error(0)}")
    config = builder.create_builder_config()
    if hasattr(trt.BuilderFlag, "REQUIRE_USER_ALLOCATION"):  # as ours, so that a CUDA graph can hold it
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if for_this_gpu and hasattr(trt, "ComputeCapability"):
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    return bytes(builder.build_serialized_network(network, config))


if __name__ == "__main__":
    import tensorrt_rtx

    with tempfile.TemporaryDirectory() as scratch:
        onnx = export_onnx(Path(sys.argv[1]), scratch, **FASTEST)
        Path(sys.argv[2]).write_bytes(build_plan(onnx, tensorrt_rtx, tensorrt_rtx.Logger()))
