"""A model's pickled `transforms`, as a flat list of steps."""

from collections.abc import Callable
from typing import Any

from trtbuild.builder.architectures.module import Step
from trtbuild.builder.frontends.checkpoints.inert_pickle import Record, as_dict
from trtbuild.core.errors import LimitError

_MAX_STEPS = 1000


def read_steps(model: Record, plain: Callable[[Any], Any]) -> list[Step]:
    """`plain` turns a setting into numbers and text. Version 2 transforms are modules, and so are children."""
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
            steps.append(Step(step.name, {key: plain(_member(x)) for key, x in as_dict(step).items()}))
        else:
            steps.append(Step(type(step).__name__, {}))
    raise LimitError(f"The model's transforms have over {_MAX_STEPS:,} steps.")


def _inner_steps(step: Any) -> list[Any] | None:
    if isinstance(step, Record) and step.name == "torch.nn.modules.container.Sequential":
        return list(as_dict(as_dict(step).get("_modules")).values())
    if isinstance(step, Record) and step.name.startswith("torchvision.") and step.name.endswith(".Compose"):
        step = as_dict(step).get("transforms")
    return list(step) if isinstance(step, list | tuple) else None


def _member(value: Any) -> Any:
    """An enum is pickled as its class called with the value, or as `getattr` of its class and the name."""
    is_enum = isinstance(value, Record) and value.name.endswith(
        (".InterpolationMode", ".Resampling", ".getattr")
    )
    return value.args[-1] if is_enum and value.args else value
