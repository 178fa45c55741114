"""TensorRT's layer API, made safe to call: every refusal raises, and every weight stays alive."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtbuild.builder.graph import Value
from trtbuild.core.errors import BuildError, DeviceError
from trtbuild.runtime.device.gpu import check_driver
from trtbuild.runtime.tensorrt.flavors import Toolkit, reasons

Tensor = Any
_DTYPES = {
    "float32": "FLOAT",
    "float16": "HALF",
    "int32": "INT32",
    "int64": "INT64",
    "uint8": "UINT8",
    "bool": "BOOL",
    "int8": "INT8",
    "fp8": "FP8",
}


def outputs_of(layer: Any) -> list[Tensor]:
    return [layer.get_output(index) for index in range(layer.num_outputs)]


class Network:
    def __init__(self, kit: Toolkit, errors: list[str]) -> None:
        self.kit, self.trt = kit, kit.trt
        try:
            self.builder = self.trt.Builder(kit.logger)
        except TypeError:  # how the bindings report a null pointer
            check_driver()
            raise DeviceError(f"{kit.flavor} {kit.version} does not start: {reasons(errors)}") from None
        typed = getattr(self.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        self.definition = self.builder.create_network(0 if typed is None else 1 << int(typed))
        self.tensors: dict[Value, Tensor] = {}
        self.taps: dict[str, str] = {}
        """The name in the network of each inner tensor that verification compares."""
        self.plugins: set[str] = set()
        self.label = ""
        """The node being lowered, for layer names and errors."""
        self.errors = errors
        self._kept_alive: list[Any] = []

    def dtype(self, name: str) -> Any:
        return getattr(self.trt.DataType, _DTYPES[name])

    def keep(self, thing: Any) -> Any:
        """TensorRT borrows arrays and plugins until the build returns."""
        self._kept_alive.append(thing)
        return thing

    def weights(self, array: Any) -> Any:
        return (
            self.trt.Weights() if array is None else self.trt.Weights(self.keep(np.ascontiguousarray(array)))
        )

    def layer(self, kind: str, *arguments: Any, **settings: Any) -> Any:
        """Call `add_<kind>`, then set the layer's properties."""
        layer = getattr(self.definition, f"add_{kind}")(*arguments)
        if layer is None:
            raise BuildError(f"TensorRT refused the {kind} layer of {self.label}: {reasons(self.errors)}")
        layer.name = f"{self.label} [{self.definition.num_layers}]"
        for name, value in settings.items():
            setattr(layer, name, value)
        return layer

    def add(self, kind: str, *arguments: Any, **settings: Any) -> Tensor:
        return self.layer(kind, *arguments, **settings).get_output(0)

    def constant(self, data: Any, dtype: str | None = None) -> Tensor:
        array = np.asarray(data, dtype)
        weights = self.weights(array) if array.size else self.trt.Weights(self.dtype(array.dtype.name))
        return self.add("constant", array.shape, weights)

    def __getitem__(self, value: Value) -> Tensor:
        if value not in self.tensors:
            self.tensors[value] = self.constant(value.data)
        return self.tensors[value]

    def aligned(self, *values: Value) -> list[Tensor]:
        """Give each value leading axes of 1 up to a common rank: TensorRT broadcasts only equal ranks."""
        rank = max(x.rank for x in values)
        return [self._raised(x, rank - x.rank) for x in values]

    def _raised(self, x: Value, extra_axes: int) -> Tensor:
        if not extra_axes:
            return self[x]
        if x.data is not None:
            return self.constant(x.data.reshape((1,) * extra_axes + x.shape))
        return self.add("unsqueeze", self[x], self.constant(np.arange(extra_axes), "int64"))

    def elementwise(self, operation: str, a: Tensor, b: Tensor) -> Tensor:
        return self.add("elementwise", a, b, getattr(self.trt.ElementWiseOperation, operation))

    def activation(self, kind: str, x: Tensor, **settings: float) -> Tensor:
        return self.add("activation", x, getattr(self.trt.ActivationType, kind), **settings)

    def shape_tensor(self, fixed: Sequence[int], factors: Sequence[tuple[int, Value, int]]) -> Tensor:
        """`fixed`, with each factor's place multiplied by the size of a value's axis."""
        sizes = [self.constant([size], "int64") for size in fixed]
        for place, like, axis in factors:
            side = self.add("slice", self.add("shape", self[like]), [axis], [1], [1])
            sizes[place] = self.elementwise("PROD", sizes[place], side)
        return self.add("concatenation", sizes, axis=0)

    def window(self, x: Value, start: Sequence[int], y: Value, steps: Sequence[int]) -> Any:
        """A slice layer from `x` to `y`, whose dynamic axes differ from `x`'s by a fixed amount."""
        layer = self.layer("slice", self[x], start, y.profile.opt, steps)
        if not y.is_static:
            follows = np.equal(y.shape, -1)
            sizes = self.elementwise("PROD", self.add("shape", self[x]), self.constant(follows, "int64"))
            change = np.subtract(y.profile.opt, follows * x.profile.opt)
            layer.set_input(2, self.elementwise("SUM", sizes, self.constant(change, "int64")))
        return layer
