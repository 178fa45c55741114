"""`Module`: a torch module tree as plain data, named like its checkpoint keys."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from trtbuild.core.errors import InputError

Array = NDArray[Any]
MAX_DEPTH = 32
WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")


def unwrappings(tensors: Mapping[str, Array]) -> Iterator[Mapping[str, Array]]:
    """`tensors`, then those under one wrapper's prefix without it, then those under two, and so on."""
    while tensors:
        yield tensors
        tensors = {key.partition(".")[2]: x for key, x in tensors.items() if key.startswith(WRAPPER_PREFIXES)}


@dataclass(frozen=True)
class Step:
    """One of the transforms that a model was trained with."""

    name: str
    """The class, with its module."""
    settings: dict[str, Any]


@dataclass(eq=False)
class Module:
    path: str
    kind: str = ""
    """The class name. A state dict has none."""
    attrs: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Array] = field(default_factory=dict)
    children: dict[str, "Module"] = field(default_factory=dict)
    is_complete: bool = False
    """Read from a whole model, where an absent bias is a choice. In a state dict it is a lost key."""
    package: str = ""
    """The top package of its class."""
    was_read: bool = False
    """Its parent's block has asked for it. A child that none asks for would be left out of the graph."""

    def key(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def __getitem__(self, name: str | int) -> "Module":
        """A child. An absent one is made empty, so that its missing weights get listed by key."""
        if str(name) not in self.children:
            self.children[str(name)] = Module(self.key(str(name)))
        self.children[str(name)].was_read = True
        return self.children[str(name)]

    def __contains__(self, name: str) -> bool:
        return name in self.children

    def __iter__(self) -> Iterator["Module"]:
        return iter([self[name] for name in self.children])

    def walk(self) -> Iterator["Module"]:
        yield self
        for child in list(self.children.values()):
            yield from child.walk()

    def sort(self) -> None:
        """Put numbered children in numeric order: safetensors sorts its keys as text."""
        for module in self.walk():
            module.children = dict(sorted(module.children.items(), key=lambda item: (len(item[0]), item[0])))

    def state_dict(self) -> dict[str, Array]:
        return {module.key(name): array for module in self.walk() for name, array in module.tensors.items()}

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Array]) -> "Module":
        root = cls("")
        for key, array in tensors.items():
            *parents, name = key.split(".")
            if len(parents) > MAX_DEPTH:
                raise InputError(f"The key {key[:80]}... is nested over {MAX_DEPTH} levels deep.")
            module = root
            for parent in parents:
                module = module[parent]
            module.tensors[name] = array
        root.sort()
        return root
