"""A model that takes and gives raw tensors."""

from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.tasks.task import Task


class Tensors(Task):
    name = "tensors"

    def gives_results(self, manifest: Manifest) -> bool:
        return False
