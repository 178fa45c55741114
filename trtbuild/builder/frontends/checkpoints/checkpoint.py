"""Find the model in a checkpoint or state dict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from trtbuild.builder.architectures.module import MAX_DEPTH, Module, Step
from trtbuild.builder.architectures.yolo.prompts import PROMPT_NAMES
from trtbuild.builder.frontends.checkpoints.containers import open_weights
from trtbuild.builder.frontends.checkpoints.inert_pickle import Record, as_dict
from trtbuild.builder.frontends.checkpoints.tensors import TensorReader, is_tensor
from trtbuild.core.errors import InputError, LimitError

# In order of preference: the moving average is what Ultralytics validates and predicts with.
_MODEL_KEYS = ("ema", "model", "state_dict", "model_state_dict")
_WRAPPER_NAMES = ("module", "_orig_mod")
_NOT_THE_MODEL = ("clip_model", "criterion")  # a text encoder and a loss, which some checkpoints keep
_MAX_MODULES = 100_000
_MAX_STEPS = 1000
_ENUMS = (".InterpolationMode", ".Resampling", ".getattr")


@dataclass(frozen=True)
class Checkpoint:
    root: Module
    """With class names and attributes if the file held a model; only tensors if it held a state dict."""
    names: Any = None
    size: Any = None
    transforms: Sequence[Step] = ()
    has_scales: bool = False
    """Of quantisation-aware training, beside the model."""


def read_checkpoint(source: Path | Mapping[str, Any]) -> Checkpoint:
    if isinstance(source, Mapping):
        return _find_model(_from_memory(source), TensorReader(0), "The dict")
    with open_weights(source) as (root, reader):
        return _find_model(root, reader, source.name)


def _from_memory(value: Any, depth: int = 0) -> Any:
    if isinstance(value, Mapping) and depth < MAX_DEPTH:
        return {key: _from_memory(item, depth + 1) for key, item in value.items()}
    if hasattr(value, "detach"):  # a torch tensor; numpy has no bfloat16
        tensor = value.detach().cpu()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if hasattr(value, "state_dict"):
        return _from_memory(value.state_dict(), depth + 1)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _is_module(value: Any) -> TypeGuard[Record]:
    return isinstance(value, Record) and "_modules" in as_dict(value.state)


def _find_model(top: Any, reader: TensorReader, name: str) -> Checkpoint:
    entries = as_dict(top)
    names, has_scales = entries.get("names"), bool(entries.get("modelopt") or entries.get("modelopt_state"))
    sizes = (as_dict(entries.get(key)).get("imgsz") for key in ("train_args", "opt", "overrides"))
    size = next(filter(None, sizes), None)
    for candidate in [*(entries.get(key) for key in _MODEL_KEYS), top]:
        if _is_module(candidate):
            model = _unwrapped(candidate)
            root, steps = _TreeReader(reader).module(model, "", 0), _transforms(model, reader)
            size = size or as_dict(model.state.get("args")).get("imgsz")
            return Checkpoint(root, root.attrs.get("names") or _plain(names), _plain(size), steps, has_scales)
        tensors = {str(key): value for key, value in as_dict(candidate).items() if is_tensor(value)}
        if tensors:
            arrays = {key: reader.read(value, key) for key, value in tensors.items()}
            return Checkpoint(Module.from_state_dict(arrays), _plain(names), _plain(size), (), has_scales)
    held = f"the keys {', '.join(map(str, list(entries)[:8]))}" if entries else _kind(top)
    raise InputError(
        f"{name} holds no weights, only {held[:300]}. Expected a model or a state dict, "
        f"bare or under one of {', '.join(_MODEL_KEYS)}."
    )


def _kind(value: Any) -> str:
    if isinstance(value, Record):
        return f"a reference to {value.name}, which was not imported or called"
    return "an empty dict" if isinstance(value, dict) else f"a {type(value).__name__}"


def _unwrapped(model: Record) -> Record:
    """Look inside DataParallel, torch.compile, and a `YOLO` object, whose `model` has a `model` of its own."""
    for name in (*_WRAPPER_NAMES, "model") * 2:
        children = _children(model)
        if list(children) == [name] and (name != "model" or "model" in _children(children[name])):
            model = children[name]
    return model


def _children(model: Record) -> dict[Any, Record]:
    return {name: x for name, x in as_dict(as_dict(model.state)["_modules"]).items() if _is_module(x)}


def _plain(value: Any) -> Any:
    """`value` if it is a scalar or a flat collection of scalars, else `None`."""
    scalars = str | int | float
    if isinstance(value, list | tuple):
        return value if all(isinstance(item, scalars) for item in value) else None
    if entries := as_dict(value):
        return entries if all(isinstance(item, scalars) for item in entries.values()) else None
    return value if isinstance(value, scalars) else None


class _TreeReader:
    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self._count = 0

    def module(self, record: Record, path: str, depth: int) -> Module:
        # A pickle can nest one object in itself, or share it exponentially often.
        self._count += 1
        if depth > MAX_DEPTH or self._count > _MAX_MODULES:
            raise LimitError(f"The model has over {_MAX_MODULES:,} modules or {MAX_DEPTH} levels of nesting.")
        state = as_dict(record.state)
        module = Module(
            path, record.name.rpartition(".")[2], is_complete=True, package=record.name.partition(".")[0]
        )
        for name, value in state.items():
            if not path and name in PROMPT_NAMES and is_tensor(value):
                module.tensors[name] = self._reader.read(value, name)
            elif isinstance(name, str) and not name.startswith("_"):
                module.attrs[name] = self._attribute(name, value, module)
        for group in ("_parameters", "_buffers"):
            for name, value in as_dict(state.get(group)).items():
                if is_tensor(value):
                    module.tensors[str(name)] = self._reader.read(value, module.key(str(name)))
        for name, child in _children(record).items():
            if path or name not in _NOT_THE_MODEL:
                module.children[str(name)] = self.module(child, module.key(str(name)), depth + 1)
        return module

    def _attribute(self, name: str, value: Any, module: Module) -> Any:
        if name == "stride" and is_tensor(value):  # a head's strides; other tensor attributes are caches
            return self._reader.read(value, module.key(name)).ravel().tolist()
        return _plain(value)


def _transforms(model: Record, reader: TensorReader) -> list[Step]:
    """The model's own, as a flat list. Version 2 transforms are modules, and so are children."""
    state = as_dict(model.state)
    pipeline = state.get("transforms") or as_dict(state.get("_modules")).get("transforms")
    steps: list[Step] = []
    pending = [pipeline] if pipeline else []
    for _ in range(_MAX_STEPS):  # a pickle can nest a pipeline in itself
        if not pending:
            return steps
        step = pending.pop()
        if (inner := _inner_steps(step)) is not None:
            pending += reversed(inner[:_MAX_STEPS])
        elif isinstance(step, Record):
            steps.append(Step(step.name, {key: _setting(x, reader) for key, x in as_dict(step).items()}))
        else:
            steps.append(Step(type(step).__name__, {}))
    raise LimitError(f"The model's transforms have over {_MAX_STEPS:,} steps.")


def _inner_steps(step: Any) -> list[Any] | None:
    if isinstance(step, Record) and step.name == "torch.nn.modules.container.Sequential":
        return list(as_dict(as_dict(step).get("_modules")).values())
    if isinstance(step, Record) and step.name.startswith("torchvision.") and step.name.endswith(".Compose"):
        step = as_dict(step).get("transforms")
    return list(step) if isinstance(step, list | tuple) else None


def _setting(value: Any, reader: TensorReader) -> Any:
    """As numbers and text. An enum is pickled as its class called with the value, or as `getattr` with the name."""
    if isinstance(value, Record) and value.name.endswith(_ENUMS) and value.args:
        value = value.args[-1]
    return reader.read(value, "transforms").ravel()[:16].tolist() if is_tensor(value) else _plain(value)
