"""Build an ONNX model, then compare the network that TensorRT's parser made with ONNX Runtime, on the CPU.

python -m benchmarks.onnx_readback yolov8n.onnx size=640
"""

import sys
import time
from typing import Any

import numpy as np

import trtbuild
from trtbuild.builder.reference.network.readback import ReadBack
from trtbuild.builder.reference.network.record import read_network
from trtbuild.builder.stages import prepare


def main(path: str, *settings: str) -> None:
    options: Any = dict(setting.split("=", 1) for setting in settings)
    for precision in ("fp32", "fp16"):
        started = time.process_time()
        bundle = trtbuild.build(path, precision=precision, verify=False, **options)
        print(
            f"{precision}: built in {time.process_time() - started:.1f} s of CPU, {len(bundle.plan) / 1e6:.1f} MB"
        )
        source, toolchain, *_ = prepare(bundle, None, None, {})
        random = np.random.default_rng(0)
        inputs = {x.name: random.random(x.opt_shape).astype(x.dtype) for x in source.inputs}
        with source.define(toolchain) as net:
            actual = ReadBack(read_network(net.trt, net.definition)).infer(inputs)
        for name, expected in trtbuild.load(bundle, "cpu").infer(inputs).items():
            error = np.linalg.norm(actual[name] - expected) / np.linalg.norm(expected)
            print(f"  {name}: relative error {error:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
