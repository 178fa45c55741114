"""An operator's attributes as plugin fields, which is how a plan stores them.

Under NumPy 2, the bindings of TensorRT 10.8 to 10.15 read every element of a field as its first.
With those, each number of a list gets a field of its own: `strides.0`, `strides.1`.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from trtbuild_plugins.ops import Operator
from trtbuild_plugins.ops.base import require


@functools.cache
def _reads_lists(trt: Any) -> bool:
    probe = np.array([2, 3], np.int64)
    return np.array_equal(trt.PluginField("probe", probe, trt.PluginFieldType.INT64).data, probe)


def to_fields(trt: Any, operator: Operator) -> tuple[Any, list[Any]]:
    """A field collection, and the names and arrays that it borrows."""
    arrays: dict[str, Any] = {}
    for name, value in vars(operator).items():
        array = np.array(value, np.int64, ndmin=1)
        if array.size > 1 and not _reads_lists(trt):
            arrays |= {f"{name}.{index}": array[index : index + 1] for index in range(array.size)}
        elif array.size:  # the bindings cannot read back a field with no data
            arrays[name] = array
    fields = [trt.PluginField(name, array, trt.PluginFieldType.INT64) for name, array in arrays.items()]
    return trt.PluginFieldCollection(fields), [arrays, fields]


def from_fields(trt: Any, kind: type[Operator], collection: Any) -> Operator:
    given = {field.name: tuple(int(n) for n in field.data) for field in collection}
    for name, numbers in given.items():
        require(
            len(numbers) < 2 or _reads_lists(trt),
            f"TensorRT {trt.__version__} misreads the list {name} of {kind.__name__} under NumPy {np.__version__}. "
            "Build the plan again here, with trtbuild or the add_... functions, or use TensorRT 10.16 or later.",
        )
    values: dict[str, Any] = {}
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        numbers = given.pop(field.name, ())
        while (part := f"{field.name}.{len(numbers)}") in given:
            numbers += given.pop(part)
        if numbers or field.default is dataclasses.MISSING:
            values[field.name] = numbers[0] if numbers and field.type is int else numbers
    require(not given, f"{kind.__name__} has no field {', '.join(given)}")
    return kind(**values)
