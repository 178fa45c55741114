"""The simulated device offers no name or signature that NVIDIA's own libraries lack."""

import inspect
import re
from importlib import metadata

import pytest
import tensorrt_rtx_bindings as rtx
from cuda.bindings import driver as real_driver
from cuda.bindings import nvrtc as real_nvrtc

from tests.simulated import builder, driver, efficient_nms, engines, full_flavor, kernels, nvjpeg, plugins
from tests.simulated.switch import original
from trtbuild.runtime.device.gpu import gpus, has_driver

# The full flavour does not install. Its builder is held against RTX's, and its runtime against the lean one.
CLASSES = {
    "rtx": {
        "Builder": [builder.RtxBuilder, builder.Builder],
        "IBuilderConfig": [builder.RtxConfig, builder.Config],
        "IPluginV3Layer": [builder.PluginLayer],
        "Runtime": [engines.RtxRuntime],
        "IRuntimeConfig": [engines.RtxRuntimeConfig],
        "IRuntimeCache": [engines.RuntimeCache],
        "ICudaEngine": [engines.Engine],
        "IExecutionContext": [engines.RtxExecutionContext],
    },
    "lean": {
        "Runtime": [engines.Runtime],
        "IRuntimeConfig": [engines.RuntimeConfig],
        "ITimingCache": [engines.Cache],
        "ICudaEngine": [engines.Engine],
        "IExecutionContext": [engines.ExecutionContext],
        "IPluginRegistry": [plugins.IPluginRegistry],
        "IPluginCreator": [efficient_nms.Creator],
        "IExprBuilder": [plugins.IExprBuilder],
    },
}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def overloads(function):
    """pybind11 writes each signature in the docstring, with `arg0` and so on where a parameter has no name."""
    lines = re.findall(rf"^(?:\d+\. )?{function.__name__}\((.*)\) ->", function.__doc__, re.MULTILINE)
    return [[name for name in re.findall(r"(?:^|, )(\w+): ", line) if name != "self"] for line in lines]


def assert_same_signature(ours, theirs):
    own = parameters(ours)
    assert any(
        len(own) == len(names)
        and all(b in (a, f"arg{n}") for n, (a, b) in enumerate(zip(own, names, strict=True)))
        for names in overloads(theirs)
    ), f"{ours.__qualname__}{own} is not among {overloads(theirs)}"


@pytest.mark.parametrize(
    "module, functions",
    [(real_driver, driver.FUNCTIONS), (real_nvrtc, kernels.nvrtc_functions({}))],
    ids=["driver", "nvrtc"],
)
def test_cuda_bindings(module, functions):
    for name, function in functions.items():
        real = original(module, name)
        assert type(real).__name__ == "cython_function_or_method"
        assert parameters(function) == parameters(real), name


def test_nvjpeg():
    (header,) = (path for path in metadata.files("nvidia-nvjpeg") if path.name == "nvjpeg.h")
    text = re.sub(r"//.*|/\*(?s:.*?)\*/", "", header.read_text())
    for name, (function, types) in nvjpeg.PROTOTYPES.items():
        declared = re.search(rf"\b{name}\s*\((.*?)\)", text, re.DOTALL)[1].split(",")
        assert parameters(function) == [re.findall(r"\w+", each)[-1] for each in declared]
        wide = [bool(re.search(r"\*|size_t|Handle_t|State_t|Stream_t", each)) for each in declared]
        assert [kind._type_ not in "iI" for kind in types] == wide, name


@pytest.mark.parametrize("library", CLASSES)
def test_tensorrts_classes(library):
    real = rtx if library == "rtx" else pytest.importorskip("tensorrt_lean")
    for name, stand_ins in CLASSES[library].items():
        for ours in stand_ins:
            assert public(ours) <= public(getattr(real, name)), ours
            for member in public(ours):
                if inspect.isfunction(method := getattr(ours, member)):
                    assert_same_signature(method, getattr(getattr(real, name), member))


def test_the_tensorrt_module():
    lean = pytest.importorskip("tensorrt_lean")
    assert set(full_flavor.__all__) <= public(rtx)
    for function in (plugins.get_plugin_registry, plugins.init_libnvinfer_plugins):
        assert_same_signature(function, getattr(rtx, function.__name__))
    assert not any(hasattr(full_flavor, name) for name in ("ComputeCapability", "IRuntimeCache"))
    assert not hasattr(lean, "IRuntimeCache")
    assert not hasattr(full_flavor.BuilderFlag, "REQUIRE_USER_ALLOCATION")
    # No library that installs has these.
    assert public(builder.Network) - public(rtx.INetworkDefinition) == {"add_plugin_v2", "add_plugin_v3"}


def test_other_tests_see_no_gpu():
    assert gpus() == ()
    assert not has_driver() or real_driver.cuInit(0)[0]
