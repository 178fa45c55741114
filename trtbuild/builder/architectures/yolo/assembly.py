"""A graph under construction that notes each bad weight and carries on, so all are reported at once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from trtbuild.builder.architectures.module import Module
from trtbuild.builder.graph import Graph, GraphError, Value
from trtbuild.builder.ops import OPS
from trtbuild.core.errors import InputError, listed

_FP16_MAX = float(np.finfo(np.float16).max)
_BATCH_NORM_KEYS = ("weight", "bias", "running_mean", "running_var")
_YOLO_EPSILON = 1e-3
_MOST_LISTED = 100
_LINEAR = ("", "Linear", "NonDynamicallyQuantizableLinear")
_INERT = ("Identity", "Dropout", "Dropout2d", "DropPath")
_Made = TypeVar("_Made")

Block = Callable[["Assembly", Value, Module], Value]


class Assembly(Graph):
    def __init__(self, *, half: bool, blocks: Mapping[str, Block]) -> None:
        super().__init__(OPS)
        self.blocks = blocks
        self.problems: list[str] = []
        self.unknown: dict[str, list[str]] = {}
        """Where each kind of block that cannot be built was found."""
        self.prompts: Value | None = None
        self.guide: Value | None = None
        """The embeddings of the class names, as stored and as the layers so far have changed them."""
        self._half = half
        self._used_keys: set[str] = set()
        self._guessed_widths: set[Value] = set()

    def tensor(self, module: Module, name: str, shape: Sequence[int]) -> Value:
        """The weight `name`, which must have `shape`. A bad one is noted and replaced by ones."""
        key, array = module.key(name), module.tensors.get(name)
        self._used_keys.add(key)
        if array is None:
            self.problems.append(f"{key} is missing")
        elif array.shape != tuple(shape):
            self.problems.append(f"{key} has shape {list(array.shape)}, expected {list(shape)}")
        elif array.dtype.kind != "f":
            self.problems.append(f"{key} is {array.dtype}, not floating point")
        else:
            with np.errstate(over="ignore"):
                array = array.astype(np.float32)
            if not np.isfinite(array).all():
                self.problems.append(f"{key} contains NaN or infinity")
            elif name == "running_var" and (array < 0).any():
                self.problems.append(f"{key} contains a negative variance")
            else:
                return self.constant(array, name=key)
        return self.constant(np.ones(shape, np.float32), name=key)

    def convolve(self, x: Value, conv: Module, norm: Module | None = None) -> Value:
        """A `Conv2d` and its `BatchNorm2d`, if it still has one."""
        self.scope = conv.path
        if conv.kind not in ("", "Conv2d"):
            self.skip(norm or conv)
            return self.unsupported(x, conv)
        if conv.attrs.get("padding_mode", "zeros") != "zeros":
            self.note_unknown(conv, "that does not pad with zeros")
        groups = conv.attrs.get("groups", 1)
        stored_shape = _stored_shape(conv, 4)
        filters = _filter_count(stored_shape, conv, norm)
        if stored_shape and self._width_is_guessed(x):  # the fault upstream is already noted
            x = self._stand_in(x, stored_shape[1] * groups)
        kernel = stored_shape[2:] if stored_shape else (1, 1)
        weights = [self.tensor(conv, "weight", (filters or x.shape[1], x.shape[1] // groups, *kernel))]
        channels = weights[0].shape[:1]
        if "bias" in conv.tensors or (norm is None and not conv.is_complete):
            weights.append(self.tensor(conv, "bias", channels))
        dilations = pair(conv.attrs.get("dilation", 1))
        same = [(size - 1) * dilation // 2 for size, dilation in zip(kernel, dilations, strict=True)]
        padding = conv.attrs.get("padding", "same") if stored_shape else "same"
        pads = pair({"same": same, "valid": 0}[padding] if isinstance(padding, str) else padding)
        strides = pair(conv.attrs.get("stride", 1))
        y = self.op("conv", x, *weights, strides=strides, pads=pads * 2, dilations=dilations, groups=groups)
        if filters is None:
            self._guessed_widths.add(y)
        gain: Any = 1.0
        if norm is not None:
            y = self.normalise(y, norm)
            if (node := self.producer(y)) and node.op == "batch_norm":
                gain = np.abs(node.inputs[1].array) / np.sqrt(node.inputs[4].array + node.attrs["epsilon"])
        if self._half and (peak := (np.abs(weights[0].array).max(axis=(1, 2, 3)) * gain).max()) > _FP16_MAX:
            self.problems.append(f"{conv.key('weight')} reaches {peak:.3g}, beyond FP16: use precision=fp32")
        return y

    def normalise(self, x: Value, norm: Module) -> Value:
        """A `BatchNorm2d`."""
        if norm.kind == "Identity":
            return x
        if norm.kind not in ("", "BatchNorm2d", "SyncBatchNorm"):
            return self.unsupported(x, norm)
        statistics = [self.tensor(norm, key, x.shape[1:2]) for key in _BATCH_NORM_KEYS]
        return self.op("batch_norm", x, *statistics, epsilon=float(norm.attrs.get("eps", _YOLO_EPSILON)))

    def layer_norm(self, x: Value, norm: Module) -> Value:
        weights = [self.tensor(norm, key, x.shape[-1:]) for key in ("weight", "bias")]
        return self.op("layer_norm", x, *weights, epsilon=float(norm.attrs["eps"]))

    def deconvolve(self, x: Value, layer: Module) -> Value:
        """A `ConvTranspose2d`. In a state dict, it scales up by its kernel's size."""
        if layer.kind not in ("", "ConvTranspose2d", "DWConvTranspose2d"):
            return self.unsupported(x, layer)
        self.scope = layer.path
        channels, filters, *kernel = _stored_shape(layer, 4) or (x.shape[1], x.shape[1], 2, 2)
        if self._width_is_guessed(x):
            x = self._stand_in(x, channels)
        defaults = {"stride": kernel, "padding": 0, "output_padding": 0, "dilation": 1, "groups": 1}
        attrs = defaults | layer.attrs
        before, extra = pair(attrs["padding"]), pair(attrs["output_padding"])
        pads = (*before, before[0] - extra[0], before[1] - extra[1])
        if min(pads) < 0 or pair(attrs["dilation"]) != (1, 1):
            return self.unsupported(x, layer, "with dilation, or more output_padding than padding")
        weight = self.tensor(layer, "weight", (x.shape[1], filters, *kernel))
        y = self.op("deconv", x, weight, strides=pair(attrs["stride"]), pads=pads, groups=attrs["groups"])
        return self._biased(y, layer, (y.shape[1], 1, 1))

    def linear(self, x: Value, layer: Module) -> Value:
        """Along the last axis."""
        self.scope = layer.path
        if layer.kind not in _LINEAR:
            return self.unsupported(x, layer)
        width = _filter_count(_stored_shape(layer, 2), layer, None) or 1
        weight = self.tensor(layer, "weight", (width, x.shape[-1]))
        y = self.op("matmul", x, self.constant(weight.array.T, name=weight.name))
        return self._biased(y, layer, (width,))

    def _biased(self, y: Value, layer: Module, shape: tuple[int, ...]) -> Value:
        if layer.is_complete and "bias" not in layer.tensors:
            return y
        bias = self.tensor(layer, "bias", shape[:1])
        return self.add(y, self.constant(bias.array.reshape(shape), name=bias.name))

    def residual(self, x: Value, branch: Value) -> Value:
        if x.shape == branch.shape:
            return self.add(x, branch)
        if not (self._width_is_guessed(x) or self._width_is_guessed(branch)):
            self.problems.append(
                f"{self.scope} gives {branch.shape[1]} channels to a shortcut of {x.shape[1]}"
            )
        return x

    def checked(self, block: Module, build: Callable[[], _Made]) -> _Made | None:
        """Build a block of a known name. `None` if its children are not the ones that the name stands for."""
        self.scope, held, noted = block.path, set(block.children), len(self.problems)
        made, others = None, []
        try:
            made = build()
            others = [name for name, x in block.children.items() if not x.was_read and x.kind not in _INERT]
        except (GraphError, TypeError, ValueError, LookupError):
            if not block.is_complete or held == set(block.children):
                raise
        lacking = [name for name in block.children if name not in held]
        if not block.is_complete or not (others or lacking):
            return made
        del self.problems[noted:]  # they all follow from this
        differences = {"with": others, "without": lacking}
        changes = [f"{word} {', '.join(names)[:80]}" for word, names in differences.items() if names]
        self.note_unknown(block, " and ".join(changes))
        return None

    def unsupported(self, x: Value, block: Module, how: str = "") -> Value:
        self.note_unknown(block, how)
        return self.guessed(x)

    def note_unknown(self, block: Module, how: str = "") -> None:
        if block.kind:
            places = self.unknown.setdefault(f"{block.kind[:80]} {how}".strip(), [])
            places += [block.path] * (block.path not in places)
        else:
            self.problems.append(f"{block.path} is a missing layer, which is not supported")
        self.skip(block)

    def guessed(self, x: Value) -> Value:
        """In place of a result that could not be made."""
        y = self._stand_in(x, x.shape[1])
        self._guessed_widths.add(y)
        return y

    def skip(self, block: Module, *children: str) -> None:
        """Count as dealt with the weights of `block`, or of those of the `children` that it has."""
        for part in [block[name] for name in children if name in block] if children else [block]:
            self._used_keys.update(part.state_dict())

    def note_unused(self, root: Module) -> None:
        for key in root.state_dict():
            if key not in self._used_keys and not key.endswith(".num_batches_tracked"):
                self.problems.append(f"{key} belongs to no supported block")

    def raise_problems(self, heading: str = "These weights cannot be built", advice: str = "") -> None:
        """With one line for each kind of unknown block."""
        lines = [
            f"{first} is a {kind}, which is not supported" + f" ({len(others) + 1} in all)" * bool(others)
            for kind, (first, *others) in self.unknown.items()
        ] + self.problems
        if lines:
            raise InputError(f"{listed(heading, lines, _MOST_LISTED)}\n{advice}".strip())

    def _stand_in(self, x: Value, channels: int) -> Value:
        """A value of another width. It is never compiled: there is a problem to report."""
        return self.pad_end(self.slice(x, 1, 0, 1), 1, channels - 1)

    def _width_is_guessed(self, x: Value) -> bool:
        pending, seen = [x], set()
        while self._guessed_widths and pending:
            if (value := pending.pop()) in self._guessed_widths:
                return True
            if value not in seen and (node := self.producer(value)) and node.op != "conv":
                seen.add(value)
                pending.extend(node.inputs)
        return False


def pair(value: Any) -> tuple[int, int]:
    first, second = value if isinstance(value, list | tuple) else (value, value)
    if first != int(first) or second != int(second):
        raise ValueError(f"{value} is not a whole number")
    return int(first), int(second)


def _stored_shape(layer: Module, rank: int) -> tuple[int, ...] | None:
    weight = layer.tensors.get("weight")
    return weight.shape if weight is not None and weight.ndim == rank and weight.size else None


def _filter_count(weight_shape: Sequence[int] | None, conv: Module, norm: Module | None) -> int | None:
    """The width that most of a convolution's tensors agree on, so that the odd one out gets the blame."""
    vectors = [*(norm.tensors.values() if norm else ()), conv.tensors.get("bias")]
    votes = [weight_shape[0]] if weight_shape else []
    votes += [len(v) for v in vectors if v is not None and v.ndim == 1 and len(v)]
    return max(votes, key=votes.count, default=None)
