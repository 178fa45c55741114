"""Tasks: what a model's outputs mean, and the `Result` that they become."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import TYPE_CHECKING

from .maps import MapTask
from .results import Result
from .table import TASKS as TASKS
from .task import NO_ROWS, Outputs, Task

if TYPE_CHECKING:
    from ..bundle.manifest import Manifest
    from ..images.placement import Placement


def task_of(outputs: Container[str]) -> Task:
    """Of a model that takes images, by its outputs' names: the last in the table that has all that it needs."""
    return next(task for task in reversed(TASKS.values()) if all(name in outputs for name in task.outputs))


def task_for(manifest: Manifest) -> Task:
    """A later release's task still gives its tensors."""
    return TASKS.get(manifest.task, TASKS["tensors"])


def task_of_result(result: Result) -> Task:
    return result._tasks[-1]


def gives_results(manifest: Manifest) -> bool:
    return task_for(manifest).gives_results(manifest)


def gives_maps(manifest: Manifest) -> bool:
    return isinstance(task_for(manifest), MapTask)


def result_of(
    outputs: Outputs,
    index: int,
    at: Placement,
    manifest: Manifest,
    device: str = "cpu",
    notes: Iterable[str] | None = None,
    image_notes: Iterable[str] = (),
) -> Result:
    """One item of an engine's batch as a result. `notes` say what selection left out, if that ran outside the plan."""
    task = task_for(manifest)
    notes = task.losses(outputs, index, manifest) if notes is None else notes
    result = Result(
        class_names=manifest.names,
        width=at.width,
        height=at.height,
        device=device,
        notes=(*image_notes, *notes),
        **NO_ROWS | task.read(outputs, index, at),
    )
    return task.pruned(result, manifest)
