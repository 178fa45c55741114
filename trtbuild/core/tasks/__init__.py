"""The table of tasks. It imports no torch, OpenCV, Pillow or COCO tools, because every build and load reads it."""

from collections.abc import Container, Iterable

from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.images.placement import Placement
from trtbuild.core.tasks.classify import Classify
from trtbuild.core.tasks.detect import Detect
from trtbuild.core.tasks.obb import Obb
from trtbuild.core.tasks.pose import Pose
from trtbuild.core.tasks.results import Result
from trtbuild.core.tasks.segment import Segment
from trtbuild.core.tasks.task import Outputs, Task
from trtbuild.core.tasks.tensors import Tensors

TASKS: dict[str, Task] = {
    task.name: task for task in (Tensors(), Detect(), Segment(), Pose(), Obb(), Classify())
}
FIRST_FRAME = "The file has several frames or pages, and only the first was used."


def task_of(outputs: Container[str]) -> Task:
    """Of a model that takes images, by its outputs' names: the last in the table that has all that it needs."""
    return next(task for task in reversed(TASKS.values()) if all(name in outputs for name in task.outputs))


def task_for(manifest: Manifest) -> Task:
    """A later release's task still gives its tensors."""
    return TASKS.get(manifest.task, TASKS[Tensors.name])


def gives_results(manifest: Manifest) -> bool:
    return task_for(manifest).gives_results(manifest)


def result_of(
    outputs: Outputs,
    index: int,
    at: Placement,
    manifest: Manifest,
    device: str = "cpu",
    notes: Iterable[str] | None = None,
) -> Result:
    """`notes` say what selection left out. By default, they are those of the NMS in the plan."""
    task = task_for(manifest)
    about = {"class_names": manifest.names, "width": at.width, "height": at.height, "device": device}
    notes = task.losses(outputs, index, manifest) if notes is None else notes
    return task.result(outputs, index, at, notes=(*[FIRST_FRAME] * at.first_frame, *notes), **about)
