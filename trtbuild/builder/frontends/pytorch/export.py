"""torch's exporter: from a module and its inputs' shapes, or from an ExportedProgram, to an ONNX model."""

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript import opset18

from trtbuild.builder.frontends.pytorch.loading import blamed_on_input
from trtbuild.core.bundle.notation import Side
from trtbuild.core.errors import InputError, LimitError

_OPSET = 18  # the exporter's own, so nothing is converted. LayerNorm is one node in it.
_MOST_BYTES = (1 << 31) - (1 << 24)
Shapes = Mapping[str, Sequence[Side]]


def export_module(module: torch.nn.Module, shapes: Shapes, outputs: Sequence[str] | None = None) -> ir.Model:
    """`module` is on the CPU, in FP32 and in evaluation mode. Its inputs are float32."""
    parameters = inspect.signature(module.forward).parameters
    by_keyword = all(name in parameters for name in shapes)
    if not by_keyword and len(shapes) > 1:
        raise InputError(
            f"shapes: name the arguments of the module's forward, which are {', '.join(parameters)}."
        )
    examples, open_axes = {}, {}
    for name, shape in shapes.items():
        if -1 in shape:
            raise InputError(f"shapes: a module has no sizes of its own, so give every axis of {name!r}.")
        # The exporter takes an axis of 1 for a fixed one.
        sides = [side if isinstance(side, int) else max(side[1], 2) for side in shape]
        examples[name] = torch.empty(sides, device="cpu")
        ranged = [axis for axis, side in enumerate(shape) if not isinstance(side, int)]
        open_axes[name] = dict.fromkeys(ranged, torch.export.Dim.DYNAMIC)
    shown = ", ".join(f"{name} {list(x.shape)}" for name, x in examples.items())
    with blamed_on_input(f"torch cannot export the model for {shown}"), _quiet(), torch.no_grad():
        arguments, keywords = ((), examples) if by_keyword else (tuple(examples.values()), {})
        dynamic = open_axes if by_keyword else tuple(open_axes.values())
        program = torch.export.export(
            module,
            arguments,
            keywords,
            dynamic_shapes=dynamic if any(open_axes.values()) else None,
            strict=False,
        )
    return export_program(program, list(shapes), outputs)


def export_program(
    program: Any, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
) -> ir.Model:
    if sum(x.nbytes for x in program.state_dict.values()) > _MOST_BYTES:
        raise LimitError("The model's weights are over 2 GiB, which one ONNX file cannot hold.")
    with blamed_on_input("torch cannot export the model to ONNX"), _quiet():
        exported = torch.onnx.export(
            program,
            input_names=inputs,
            output_names=outputs or _output_names(program),
            opset_version=_OPSET,
            dynamo=True,
            custom_translation_table={torch.ops.aten._is_all_true.default: _all_true},
            verbose=False,
        )
    assert exported is not None
    for node in exported.model.graph.all_nodes():  # so that an error names a layer as its author would
        scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes", "").split("'")[1:-2:2]
        node.name = "/".join([*filter(None, scopes[-1:]), str(node.name)])
    return ClearMetadataAndDocStringPass()(exported.model).model  # the stack traces hold this machine's paths


def _all_true(x: Any) -> Any:
    """transformers asserts with this op. The exporter drops assertions, but only after translating what they read."""
    ops: Any = opset18
    return ops.Cast(ops.ReduceMin(ops.Cast(x, to=ir.DataType.INT32), keepdims=0), to=ir.DataType.BOOL)


def _output_names(program: Any) -> list[str]:
    """A dict's keys, or else output, output1 and so on."""
    structure, count = program.call_spec.out_spec, len(program.graph_signature.user_outputs)
    keys = structure.context
    if isinstance(keys, list) and len(keys) == count and all(isinstance(key, str) for key in keys):
        return keys
    return [f"output{index or ''}" for index in range(count)]


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own workings, which a user can do nothing about."""
    levels = {log: log.level for log in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    for log in levels:
        log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)
