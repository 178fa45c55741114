"""A model that takes and gives raw tensors."""

from .task import Task


class Tensors(Task):
    name = "tensors"

    def gives_results(self, manifest: object) -> bool:
        return False
