"""Run what a bundle stores, without a GPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trtbuild.core.bundle.files import Bundle
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.tasks.thresholds import Thresholds
from trtbuild.runtime.onnx import require_extra
from trtbuild.runtime.selection.cpu import select
from trtbuild.runtime.selection.rows import Selected, as_outputs, kernel_head
from trtbuild.runtime.tensors import Executor, Outputs, TensorLike


class SelectingExecutor:
    """For a bundle with a head plan. The model runs as far as its head, and numpy selects."""

    device = "cpu"

    def __init__(self, manifest: Manifest, head: Executor) -> None:
        self._manifest, self._settings, self._head = manifest, kernel_head(manifest), head

    def infer(self, inputs: Mapping[str, TensorLike]) -> Outputs:
        manifest, outputs = self._manifest, self._head.infer(inputs)
        if manifest.infer_selects:
            built = [Thresholds.of(manifest)] * len(outputs["class_logits"])
            outputs |= as_outputs([image.rows for image in select(self._settings, outputs, built)], manifest)
        return {y.name: outputs[y.name].astype(y.dtype, copy=False) for y in manifest.outputs}

    def select(self, inputs: Mapping[str, TensorLike], thresholds: Sequence[Thresholds]) -> list[Selected]:
        """One answer for each of `thresholds`, which are those of the batch's first images."""
        return select(self._settings, self._head.infer(inputs), thresholds)

    def close(self) -> None:
        self._head.close()


class AdaptedExecutor:
    """For an ONNX detector, whose head's tensors follow from its own outputs."""

    device = "cpu"

    def __init__(self, manifest: Manifest, model: Executor, head: Callable[[Any], Outputs]) -> None:
        self._settings, self._model, self._head = kernel_head(manifest), model, head
        self._plan = head if manifest.plan_is_head else model.infer

    def infer(self, inputs: Mapping[str, TensorLike]) -> Outputs:
        return self._plan(inputs)

    def select(self, inputs: Mapping[str, TensorLike], thresholds: Sequence[Thresholds]) -> list[Selected]:
        return select(self._settings, self._head(inputs), thresholds)

    def close(self) -> None:
        self._model.close()


def cpu_executor(bundle: Bundle) -> Executor:
    """It has `select` if there is a head plan. Each kind imports only its own library: ONNX Runtime, or torch."""
    manifest = bundle.manifest
    if manifest.is_onnx:
        require_extra()
        return _onnx_executor(bundle)
    from trtbuild.builder.ops import load_graph
    from trtbuild.builder.passes.detection import up_to_head
    from trtbuild.builder.passes.pipeline import for_cpu
    from trtbuild.builder.reference.executor import ReferenceExecutor

    graph = for_cpu(load_graph(bundle.source), manifest.options, manifest.quantization)
    if manifest.head_outputs is None:
        return ReferenceExecutor(graph, fuse=True)
    return SelectingExecutor(manifest, ReferenceExecutor(up_to_head(graph), fuse=True))


def _onnx_executor(bundle: Bundle) -> Executor:
    from trtbuild.runtime.onnx.heads import HeadOnCpu
    from trtbuild.runtime.onnx.session import OnnxExecutor

    manifest, model = bundle.manifest, OnnxExecutor.for_bundle(bundle)
    if not (manifest.adapter and manifest.head and manifest.letterbox and manifest.head_outputs):
        return model
    head = HeadOnCpu(manifest)
    return AdaptedExecutor(manifest, model, head.after(model.infer))
