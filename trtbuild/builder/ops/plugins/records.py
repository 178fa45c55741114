"""The ops that have a plugin, under their frameworks' names."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from trtbuild.builder.compiler.network import Network, Tensor, outputs_of
from trtbuild.builder.graph import Graph, Node, Op, Trait, Value
from trtbuild.builder.graph.op import never
from trtbuild.builder.graph.types import FLOATS, GraphError, Type, float_dtype, require, same_dtype
from trtbuild.builder.graph.window import Pads, Window
from trtbuild.builder.ops import rows
from trtbuild.builder.ops.plugins.decompositions import decomposed
from trtbuild.builder.ops.tensorflow import ONES, spatial
from trtbuild_plugins import ops
from trtbuild_plugins.plugin import add_operator


def plugin_operator(op: str, attrs: Mapping[str, Any]) -> ops.Operator:
    match op:
        case "TensorAsStrided":
            return ops.TensorAsStrided(
                tuple(attrs["sizes"]), tuple(attrs["strides"]), attrs.get("storage_offset", 0)
            )
        case "Raster":
            return ops.Raster.from_rows(attrs["shape"], attrs["regions"])
        case "Dilation2D":
            strides, rates = (spatial(name, attrs.get(name, ONES)) for name in ("strides", "rates"))
            return ops.Dilation2D(strides, rates, int(attrs["padding"] == "SAME"))
        case "Stack":
            return ops.Stack(attrs.get("axis", 0))
    return ops.OPERATORS[op]()


def _by_plugin(op: str, inputs: Sequence[Type], dtype: str, **attrs: Any) -> list[Type]:
    try:
        operator, shapes = plugin_operator(op, attrs), [x.shape for x in inputs]
        operator.validate(shapes)
    except ops.OperatorError as error:
        raise GraphError(str(error)) from None
    outputs = enumerate(operator.output_shapes(shapes))
    return [Type(shape, "float32" if index in operator.fp32_outputs else dtype) for index, shape in outputs]


def tensor_as_strided(
    x: Type, *, sizes: Sequence[int], strides: Sequence[int], storage_offset: int = 0
) -> list[Type]:
    return _by_plugin(
        "TensorAsStrided", [x], x.dtype, sizes=sizes, strides=strides, storage_offset=storage_offset
    )


def raster(first: Type, *others: Type, shape: Sequence[int], regions: Sequence[Sequence[int]]) -> list[Type]:
    return _by_plugin("Raster", [first, *others], same_dtype(first, *others), shape=shape, regions=regions)


def pooling_module_no_proj(x: Type, count: Type, mean: Type) -> list[Type]:
    require(count.dtype == mean.dtype == "float32", "the count and the mean must be float32")
    return _by_plugin("PoolingModuleNoProj", [x, count, mean], float_dtype(x))


def dilation2d(
    x: Type,
    filter: Type,
    *,
    padding: Literal["SAME", "VALID"],
    strides: Sequence[int] = ONES,
    rates: Sequence[int] = ONES,
) -> list[Type]:
    return _by_plugin(
        "Dilation2D", [x, filter], float_dtype(x, filter), padding=padding, strides=strides, rates=rates
    )


def _dilation_window(node: Node) -> Window:
    attrs, kernel = node.all_attrs, node.inputs[1].shape[:2]
    pads: Pads = "same" if attrs["padding"] == "SAME" else (0, 0, 0, 0)
    return Window(kernel, attrs["strides"][1:3], pads, attrs["rates"][1:3], "NHWC")


def simple_upsample(x: Type, bias: Type, *, upsample: int, num_channels: int) -> list[Type]:
    require(
        bias.shape == (upsample, num_channels),
        f"the bias has shape {list(bias.shape)}, not [{upsample}, {num_channels}]",
    )
    return _by_plugin("SimpleUpsample", [x, bias], float_dtype(x, bias))


def stack(first: Type, *others: Type, axis: int = 0) -> list[Type]:
    return _by_plugin("Stack", [first, *others], same_dtype(first, *others), axis=axis)


def _lower(net: Network, node: Node, **attrs: Any) -> list[Tensor]:
    layer = add_operator(net.definition, plugin_operator(node.op, attrs), [net[x] for x in node.inputs])
    layer.name = net.label
    return outputs_of(layer)


def _expand(g: Graph, node: Node, inputs: list[Value]) -> list[Value]:
    return decomposed(g, plugin_operator(node.op, node.attrs), inputs)


def has_kernel(node: Node) -> bool:
    is_empty = any(0 in x.profile.min for x in (*node.inputs, *node.outputs))
    return node.inputs[0].dtype in FLOATS and not is_empty


def _record(
    name: str,
    rule: Callable[..., list[Type]],
    keeps_rows: Callable[[Node, Sequence[bool]], bool] = never,
    traits: Trait = Trait.NONE,
    **parts: Any,
) -> Op:
    own = ops.OPERATORS[name]
    parts |= {"plugin": name, "fp32_inputs": own.fp32_inputs, "fp32_outputs": own.fp32_outputs}
    return Op(
        name, rule, _lower, keeps_rows, traits | Trait.STATIC if own.static else traits, _expand, **parts
    )


RECORDS = (
    _record("TensorAsStrided", tensor_as_strided, traits=Trait.MOVES),
    _record("Raster", raster, traits=Trait.MOVES),
    _record("PoolingModuleNoProj", pooling_module_no_proj, counts=(1,)),
    _record("Dilation2D", dilation2d, rows.shared_filter, window=_dilation_window),
    _record("SimpleUpsample", simple_upsample),
    _record("Stack", stack, lambda node, _: node.axis % node.outputs[0].rank != 0, Trait.MOVES),
)
