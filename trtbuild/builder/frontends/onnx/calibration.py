"""An ONNX model, as the search for the accuracy budget sees it.

ONNX Runtime simulates it. It has no gradients, so those are from the network that TensorRT's parser makes of it.
"""

import gc
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from torch import Tensor

from trtbuild.builder.compiler import resolve_toolchain
from trtbuild.builder.frontends.onnx.nodes import attribute
from trtbuild.builder.frontends.onnx.parser import parsed_network
from trtbuild.builder.frontends.onnx.qdq import Quantizer
from trtbuild.builder.frontends.onnx.source import OnnxSource
from trtbuild.builder.graph import Shape
from trtbuild.builder.quantize.budget import calibrate
from trtbuild.builder.quantize.model import MOST_FOUND, Scales
from trtbuild.builder.reference.network.readback import EvaluationError, ReadBack, evaluable_part
from trtbuild.builder.reference.network.record import UnknownLayerError, read_network
from trtbuild.builder.samples import TensorLoader
from trtbuild.core.bundle.manifest import Quantization
from trtbuild.core.errors import InputError
from trtbuild.core.tasks import TASKS
from trtbuild.core.tasks.classify import PROBABILITIES
from trtbuild.core.tasks.task import Task
from trtbuild.core.tasks.thresholds import Thresholds
from trtbuild.runtime.onnx.heads import BOXES, SCORES
from trtbuild.runtime.onnx.session import OnnxExecutor
from trtbuild.runtime.onnx.writer import Writer
from trtbuild.runtime.selection.cpu import select
from trtbuild.runtime.selfcheck.compare import Outputs, Run
from trtbuild_plugins.selection import Head

_LEAST_PROBABILITY = 1e-7
_LARGE = 1 << 24


def calibrate_onnx(
    source: OnnxSource, samples: Sequence[TensorLoader], kept: Collection[str]
) -> Quantization:
    """`kept` are the results of the layers that must stay in FP32."""
    task = TASKS["detect" if source.head else source.task]  # agreement is on the boxes alone
    return calibrate(_Model(source, task, kept, samples[0]()), task, source.options, samples)


class _Model:
    def __init__(self, source: OnnxSource, task: Task, kept: Collection[str], sample: Outputs) -> None:
        quantizer = source.quantizer
        assert quantizer
        self._source, self._quantizer, self._task = source, quantizer, task
        model = quantizer.model.clone()
        nodes, write, marks = {node.name: node for node in model.graph}, Writer(model, "read"), {}
        for name in quantizer.suited():
            if (node := nodes[name]).outputs[0].name not in kept:
                write.before = node
                node.replace_input_with(0, x := write("Identity", node.inputs[0]))
                marks[str(x.name)] = name
        with parsed_network(source.with_head(model), resolve_toolchain(source.options)) as net:
            self._network = ReadBack(evaluable_part(read_network(net.trt, net.definition)))
        reached = {y.name for layer in self._network.layers for y in layer.outputs}
        self._marks = {mark: name for mark, name in marks.items() if mark in reached}
        costs = _multiply_adds(quantizer, sample) if self._marks else {}
        self.layers = {name: costs[name] for name in self._marks.values()}
        self.unsuited = tuple(name for name in costs if name not in self.layers)
        self.multiply_adds = sum(costs.values())

    def scale_groups(self, layers: Sequence[str]) -> list[list[str]]:
        return self._quantizer.scale_groups(layers)

    def trace(self, inputs: Outputs) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        read = {}

        def see(name: str, x: Tensor) -> Tensor:
            if name in self._marks:  # a view's gradient is from this reader alone
                x = read[self._marks[name]] = x.view_as(x).requires_grad_()
            return x

        try:
            return self._sensitive(self._network.differentiate(inputs, see)), read
        except (UnknownLayerError, EvaluationError) as error:
            raise InputError(
                f"Calibration runs the model's layers on the CPU, and cannot run this one: {error}. "
                "Use precision=fp16, or give a model with QuantizeLinear and DequantizeLinear nodes."
            ) from None

    def channel_axis(self, layer: str) -> int:
        return 1 if self._quantizer.layers[layer].op_type == "Conv" else -1

    def simulated(self, scales: Scales | None, conf: float) -> Run:
        if len(self._source.content) > _LARGE:
            gc.collect()  # a graph has cycles, so each trial's copy of the weights would outlive it
        model = self._source.model if scales is None else self._quantizer.quantized(scales)
        run, options = OnnxExecutor(self._source.with_head(model)).infer, self._source.options
        wanted = Thresholds(conf, options.iou, MOST_FOUND, agnostic=options.agnostic)

        def detections(inputs: Outputs) -> Outputs:
            outputs = run(inputs)
            head = Head("float32", outputs[SCORES].shape[-1], bins=0, logits=False, direct=True)
            rows = select(head, {name: outputs[name] for name in (BOXES, SCORES)}, [wanted])[0].rows[None]
            columns = {
                "bboxes": rows[..., :4],
                "scores": rows[..., 4],
                "labels": rows[..., 5].astype(np.int32),
            }
            return {"num_dets": np.array([[rows.shape[1]]]), **columns}

        return detections if self._source.head else run

    def _sensitive(self, outputs: Mapping[str, Tensor]) -> list[Tensor]:
        """A file gives probabilities, where a task asks for logits too."""
        if self._task.has_boxes and SCORES in outputs and BOXES in outputs:
            scores = outputs[SCORES].clamp(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
            return self._task.sensitive({"bboxes": outputs[BOXES], "scores": scores, SCORES: scores.logit()})
        if self._task.ranks_classes and PROBABILITIES in outputs:
            scores = outputs[PROBABILITIES].clamp(min=_LEAST_PROBABILITY)
            return self._task.sensitive({PROBABILITIES: scores, SCORES: scores.log()})
        floats = [y for y in outputs.values() if y.requires_grad and y.numel()]
        return [y / (y.detach().norm() + 1e-12) for y in floats]


def _multiply_adds(quantizer: Quantizer, sample: Outputs) -> dict[str, int]:
    """ONNX's own inference leaves too many shapes open, so the model runs."""
    model = quantizer.model.clone()
    write, layers = Writer(model, "shape"), [node for node in model.graph if node.name in quantizer.layers]
    model.graph.outputs[:] = [write("Shape", x) for node in layers for x in (*node.inputs[:2], *node.outputs)]
    shapes = (tuple(y.tolist()) for y in OnnxExecutor(model).infer(sample).values())
    return {str(node.name): _cost(node, next(shapes), next(shapes), next(shapes)) for node in layers}


def _cost(node: ir.Node, x: Shape, weight: Shape, y: Shape) -> int:
    if node.op_type.startswith("Conv"):
        return math.prod(y if node.op_type == "Conv" else x) * math.prod(weight[1:])
    return math.prod(y) * x[0 if attribute(node, "transA") else -1]
