"""Run a bundle's ONNX model on the CPU."""

from collections.abc import Callable

import onnx_ir as ir

from trtbuild.core.bundle.files import Bundle
from trtbuild.runtime.onnx.files import load_model
from trtbuild.runtime.onnx.heads import HeadOnCpu
from trtbuild.runtime.onnx.session import OnnxExecutor
from trtbuild.runtime.onnx.shapes import set_input_shapes
from trtbuild.runtime.runner import CpuRunner


def onnx_runner(bundle: Bundle, rewrite: Callable[[ir.Model], ir.Model] = lambda model: model) -> CpuRunner:
    manifest = bundle.manifest
    shapes = {x.name: x.shape for x in manifest.inputs}
    model = OnnxExecutor(rewrite(set_input_shapes(load_model(bundle.source), shapes))).infer
    if not manifest.adapter:
        return CpuRunner(manifest, model)
    head = HeadOnCpu(manifest)
    return CpuRunner(manifest, head.after(model), None if manifest.plan_is_head else model)
