"""The table of tasks.

Every build and load reads it, and so does the client, which has a copy of this folder and no trtbuild. So at
its top a task's module imports only numpy, pydantic and, by relative imports, what client/pyproject.toml lists.
"""

from .classify import Classify
from .depth import Depth
from .detect import Detect
from .embedding import Embedding
from .obb import Obb
from .pose import Pose
from .segment import Segment
from .semantic import Semantic
from .task import Task, Tensors

TASKS: dict[str, Task] = {
    task.name: task
    for task in (Tensors(), Detect(), Segment(), Pose(), Obb(), Classify(), Embedding(), Semantic(), Depth())
}
TASK_FIELDS = tuple(dict.fromkeys(field for task in TASKS.values() for field in task.fields))
