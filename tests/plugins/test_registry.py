"""The plugin classes in TensorRT's real registry, from the lean runtime, which imports without a GPU."""

import operator
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import trtbuild
import trtbuild_plugins
from tests.support.graphs import document, node
from tests.support.kernel_cases import cases
from tests.support.kernels import run_captured
from trtbuild.builder.compiler import installed_flavors, toolkit
from trtbuild.runtime.device.gpu import gpus
from trtbuild_plugins import ops, plugin
from trtbuild_plugins.launch import workspace_size

CASES = {type(case.operator).__name__: case for case in reversed(cases(512))}
OPERATORS = [*(case.operator for case in CASES.values()), ops.TensorAsStrided((), (), 3), ops.Stack(-2)]


@pytest.fixture(scope="module")
def trt():
    module = pytest.importorskip("tensorrt" if "tensorrt" in installed_flavors() else "tensorrt_lean")
    trtbuild_plugins.register(module)
    trtbuild_plugins.register(module)
    return module


def created(trt, wanted, fields=None):
    name = type(wanted).__name__
    own_fields, _borrowed = plugin.to_fields(trt, wanted)
    creator = trt.get_plugin_registry().get_creator(name, "1", "trtbuild")
    # The base class's method goes through C++, as TensorRT's own calls do.
    return trt.IPluginCreatorV3One.create_plugin(
        creator, name, fields or own_fields, trt.TensorRTPhase.RUNTIME
    )


@pytest.mark.parametrize("wanted", OPERATORS, ids=repr)
def test_fields_round_trip_through_the_creator(wanted, trt):
    first = created(trt, wanted)
    second = created(trt, wanted, first.get_fields_to_serialize())
    assert first.operator == second.operator == second.clone().operator == wanted
    core = second.get_capability_interface(trt.PluginCapabilityType.CORE)
    assert (core.plugin_name, core.plugin_version, core.plugin_namespace) == (
        type(wanted).__name__,
        "1",
        "trtbuild",
    )


class Numbers:
    """In place of `IExprBuilder`, which only a builder can make."""

    constant = staticmethod(int)

    def operation(self, kind, a, b):
        return {
            "SUM": operator.add,
            "SUB": operator.sub,
            "PROD": operator.mul,
            "FLOOR_DIV": operator.floordiv,
        }[kind.name](a, b)


@pytest.mark.parametrize("name", ops.OPERATORS)
def test_what_the_builder_asks(name, monkeypatch):
    case, trt = CASES[name], toolkit("rtx").trt  # the lean runtime lacks the builder's types
    made, inputs = plugin._classes(trt)[0](case.operator), case.inputs(torch.float16, "cpu")
    expected = case.in_torch(*inputs)
    expected = expected if isinstance(expected, list) else [expected]
    types = [trt.float16 if x.dtype == torch.float16 else trt.float32 for x in inputs + expected]
    monkeypatch.setattr(trt, "DimsExprs", lambda rank: [None] * rank)
    assert made.get_output_shapes(case.shapes, [], Numbers()) == [list(y.shape) for y in expected]
    assert made.get_output_data_types(types[: len(inputs)]) == types[len(inputs) :]

    tensors = [
        SimpleNamespace(
            desc=SimpleNamespace(type=kind, format=trt.TensorFormat.LINEAR),
            min=trt.Dims(x.shape),
            max=trt.Dims(x.shape),
        )
        for kind, x in zip(types, inputs + expected, strict=True)
    ]
    assert all(made.supports_format_combination(i, tensors, len(inputs)) for i in range(len(tensors)))
    made.configure_plugin(tensors[: len(inputs)], [])
    assert made.get_workspace_size(tensors[: len(inputs)], []) == workspace_size(
        case.operator.steps(case.shapes, "float16")
    )
    tensors[-1].desc.type = trt.int32
    assert not made.supports_format_combination(len(tensors) - 1, tensors, len(inputs))


def test_rtx_networks_get_a_clear_refusal():
    kit = toolkit("rtx")
    builder = kit.trt.Builder(kit.logger)
    network = builder.create_network(0)
    with pytest.raises(trtbuild_plugins.OperatorError, match="not TensorRT-RTX"):
        trtbuild_plugins.add_stack(network, [network.add_input("x", kit.trt.float32, (2,))])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ops.OPERATORS)
def test_enqueue_can_be_captured(name):
    """The plugin's own runtime methods, called as TensorRT calls them. Both flavours have the interfaces."""
    case, trt = CASES[name], toolkit(installed_flavors()[0]).trt
    inputs = case.inputs(torch.float32, "cpu")
    expected = case.in_torch(*inputs)
    expected = expected if isinstance(expected, list) else [expected]
    made = plugin._classes(trt)[0](case.operator).attach_to_context(None)
    with gpus()[0].current():
        made.on_shape_change([SimpleNamespace(dims=trt.Dims(x.shape), type=trt.float32) for x in inputs], [])

    def enqueue(addresses, stream):
        made.enqueue([], [], addresses[: len(inputs)], addresses[len(inputs) : -1], addresses[-1], stream)

    outputs = [(tuple(y.shape), "float32") for y in expected]
    workspace = workspace_size(case.operator.steps(case.shapes, "float32"))
    found = run_captured(enqueue, [x.numpy() for x in inputs], outputs, workspace)
    torch.testing.assert_close(list(map(torch.from_numpy, found)), expected)


ATTRS = {
    "TensorAsStrided": lambda op: vars(op),
    "Raster": lambda op: {"shape": op.shape, "regions": np.reshape(op.regions, (-1, 11)).tolist()},
    "PoolingModuleNoProj": lambda op: {},
    "Dilation2D": lambda op: {"padding": "SAME"},
    "SimpleUpsample": lambda op: {"upsample": 2, "num_channels": 512},
    "Stack": lambda op: vars(op),
}


@pytest.mark.gpu
@pytest.mark.parametrize("flavor", ["tensorrt"], indirect=True)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ops.OPERATORS)
def test_plugin_in_an_engine(name, precision, flavor, tmp_path):
    case = CASES[name]
    inputs = {f"x{i}": x for i, x in enumerate(case.inputs(torch.float32, "cpu"))}
    graph = document(
        {key: x.numpy() for key, x in inputs.items()},
        node(name, " ".join(inputs), **ATTRS[name](case.operator)),
    )
    bundle = trtbuild.build(graph, flavor=flavor, precision=precision)
    assert (bundle.manifest.plugins, bundle.manifest.verification.engine_run) == ((name,), True)
    expected = case.in_torch(*inputs.values())
    with trtbuild.load(bundle.save(tmp_path / "b"), "cuda") as model:
        found = model.infer(inputs)["y"]
    np.testing.assert_allclose(found, expected[0] if isinstance(expected, list) else expected, atol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("flavor", ["tensorrt"], indirect=True)
def test_an_engine_loads_fields_of_one_number_each(flavor, monkeypatch):
    """The form that TensorRT 10.8 to 10.15 get."""
    monkeypatch.setattr("trtbuild_plugins.fields._reads_lists", lambda trt: False)
    x = np.arange(12, dtype=np.float32)
    graph = document({"x": x}, node("TensorAsStrided", "x", sizes=[2, 3], strides=[1, 4]))
    with trtbuild.load(trtbuild.build(graph, flavor=flavor, verify=False), "cuda") as model:
        assert model.infer({"x": x})["y"].tolist() == [[0, 4, 8], [1, 5, 9]]
