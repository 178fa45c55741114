"""A graph under construction that notes each bad weight and carries on, so all are reported at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtbuild.architectures.module import Module
from trtbuild.errors import InputError, listed
from trtbuild.graph import Graph, Value
from trtbuild.ops import OPS

_FP16_MAX = float(np.finfo(np.float16).max)
_BATCH_NORM_KEYS = ("weight", "bias", "running_mean", "running_var")
_YOLO_EPSILON = 1e-3
_MOST_LISTED = 100


class Assembly(Graph):
    def __init__(self, *, half: bool) -> None:
        super().__init__(OPS)
        self.problems: list[str] = []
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
        if conv.kind not in ("", "Conv2d") or conv.attrs.get("padding_mode", "zeros") != "zeros":
            self.problems.append(f"{conv.path} is a {conv.kind}, not a zero-padded Conv2d")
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
            if norm.kind not in ("", "BatchNorm2d", "SyncBatchNorm"):
                self.problems.append(f"{norm.path} is a {norm.kind}, which is not supported")
            scale, _, _, variance = statistics = [
                self.tensor(norm, key, channels) for key in _BATCH_NORM_KEYS
            ]
            epsilon = float(norm.attrs.get("eps", _YOLO_EPSILON))
            y = self.op("batch_norm", y, *statistics, epsilon=epsilon)
            gain = np.abs(scale.array) / np.sqrt(variance.array + epsilon)
        if self._half and (peak := (np.abs(weights[0].array).max(axis=(1, 2, 3)) * gain).max()) > _FP16_MAX:
            self.problems.append(f"{conv.key('weight')} reaches {peak:.3g}, beyond FP16: use precision=fp32")
        return y

    def deconvolve(self, x: Value, layer: Module) -> Value:
        """A `ConvTranspose2d` that scales up by its kernel's size."""
        self.scope = layer.path
        _, filters, *kernel = _stored_shape(layer, 4) or (0, x.shape[1], 2, 2)
        plain = {"stride": kernel, "padding": 0, "output_padding": 0, "dilation": 1, "groups": 1}
        if layer.kind not in ("", "ConvTranspose2d") or any(
            pair(layer.attrs.get(name, value)) != pair(value) for name, value in plain.items()
        ):
            self.problems.append(f"{layer.path} is not a ConvTranspose2d whose stride is its kernel's size")
        weight = self.tensor(layer, "weight", (x.shape[1], filters, *kernel))
        return self._biased(self.op("deconv", x, weight, strides=pair(kernel)), layer)

    def linear(self, x: Value, layer: Module) -> Value:
        self.scope = layer.path
        if layer.kind not in ("", "Linear"):
            self.problems.append(f"{layer.path} is a {layer.kind}, not a Linear")
        classes = _filter_count(_stored_shape(layer, 2), layer, None) or 1
        weight = self.tensor(layer, "weight", (classes, x.shape[1]))
        return self._biased(self.op("matmul", x, self.constant(weight.array.T, name=weight.name)), layer)

    def _biased(self, y: Value, layer: Module) -> Value:
        if layer.is_complete and "bias" not in layer.tensors:
            return y
        bias = self.tensor(layer, "bias", y.shape[1:2])
        return self.add(y, self.constant(bias.array.reshape(-1, *[1] * (y.rank - 2)), name=bias.name))

    def residual(self, x: Value, branch: Value) -> Value:
        if x.shape == branch.shape:
            return self.add(x, branch)
        if not (self._width_is_guessed(x) or self._width_is_guessed(branch)):
            self.problems.append(
                f"{self.scope} gives {branch.shape[1]} channels to a shortcut of {x.shape[1]}"
            )
        return x

    def unsupported(self, x: Value, block: Module) -> Value:
        self.problems.append(f"{block.path} is a {block.kind or 'missing layer'}, which is not supported")
        self.skip(block)
        y = self._stand_in(x, x.shape[1])
        self._guessed_widths.add(y)
        return y

    def skip(self, block: Module) -> None:
        """Count `block`'s weights as dealt with."""
        self._used_keys.update(block.state_dict())

    def note_unused(self, root: Module) -> None:
        for key in root.state_dict():
            if key not in self._used_keys and not key.endswith(".num_batches_tracked"):
                self.problems.append(f"{key} belongs to no supported block")

    def raise_problems(self, heading: str = "These weights cannot be built") -> None:
        if self.problems:
            shown, hidden = self.problems[:_MOST_LISTED], len(self.problems) - _MOST_LISTED
            more = [f"and {hidden} more"] if hidden > 0 else []
            raise InputError(listed(heading, shown + more))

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
    votes = [
        *(weight_shape or ())[:1],
        *(len(v) for v in vectors if v is not None and v.ndim == 1 and len(v)),
    ]
    return max(votes, key=votes.count, default=None)
