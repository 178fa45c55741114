"""The pytest plugin. Without `--gpu`, a test marked `gpu` sees a simulated L4, and any other test sees no GPU.

A fixture that outlives a test sees the GPU only if its whole module is marked `gpu`. Otherwise it sees none, and
the plans that it builds can still be loaded on the simulated device.
"""

import functools
import os
import platform
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.simulated.machine import Machine, State
from tests.simulated.switch import plug_in, plugged_in

_FOLDER = pytest.StashKey()
_CAN_SIMULATE = sys.platform == "linux" and platform.machine() == "x86_64" and shutil.which("g++")


class SimulatedMachine(Machine):
    def __init__(self, root):
        super().__init__(tempfile.mkdtemp(dir=root))
        super().change(plans=str(root / "plans"))

    def change(self, **settings):
        super().change(**settings)
        if State.machine is self and settings.keys() & {"gpus", "driver", "tensorrt"}:
            plug_in(self)

    def teach(self, bundle, network=None, *, user_allocation=False):
        """Let a plan that was built elsewhere load. `network` is its `INetworkDefinition`.

        By default that is lowered again from the bundle's source, by today's code. A plan does not show whether
        TensorRT-RTX built it with `REQUIRE_USER_ALLOCATION`, so it cannot be captured unless `user_allocation` says so.
        """
        from tests.simulated import builder, plans
        from tests.support.networks import network_of

        manifest = bundle.manifest
        profiles = {
            x.name: list(map(tuple, x.profile)) for x in manifest.inputs if x.min_shape != x.max_shape
        }
        with ExitStack() as stack:
            network = network or stack.enter_context(network_of(bundle)).definition
            plan = builder.describe(
                network, profiles, manifest.flavor, [int(x[2:]) for x in manifest.targets]
            )
        plan.allocates = manifest.flavor == "rtx" and not user_allocation
        plans.save(plans.path_of(self.plans, bundle.plan), plan)


@functools.cache
def _shared_machine(root):
    return SimulatedMachine(root)


def pytest_configure(config):
    scratch = tempfile.TemporaryDirectory()
    config.add_cleanup(scratch.cleanup)
    config.stash[_FOLDER] = Path(scratch.name)


def _is_simulating(config):
    return not config.getoption("--gpu") and _CAN_SIMULATE


def pytest_itemcollected(item):
    if item.config.getoption("--gpu"):
        return
    if item.get_closest_marker("hardware"):
        item.add_marker(pytest.mark.skip(reason="needs a real GPU: make test-gpu"))
    elif item.get_closest_marker("gpu") and not _CAN_SIMULATE:
        item.add_marker(pytest.mark.skip(reason="the simulated device needs x86-64 Linux and g++"))


def pytest_report_header(config):
    return "GPU: simulated" if _is_simulating(config) else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    if not (_is_simulating(item.config) and item.get_closest_marker("gpu")):
        return (yield)
    with plugged_in(_shared_machine(item.config.stash[_FOLDER])):
        try:
            return (yield)
        finally:  # one test's fatal error must not fail the next
            for context in getattr(sys.modules.get("tests.simulated.driver"), "CONTEXTS", {}).values():
                context.error = None


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    if fixturedef.scope == "function" or not _is_simulating(request.config):
        return (yield)
    if request.node.get_closest_marker("gpu"):
        return (yield)
    with plugged_in(None, request.config.stash[_FOLDER] / "plans"):
        return (yield)


@pytest.fixture
def simulated(request, tmp_path_factory, monkeypatch):
    """A fresh simulated machine with one L4, for this test and the processes that it starts. It needs no marker.

    `simulated.change(...)` takes the fields of `machine.Settings`:

        simulated.change(gpus=["L4", "H100"], driver=12080, memory=64 << 20, tensorrt=True)
        simulated.change(wrong_by=0.5, wrong_at_batch=4)   # a wrong engine: build first, or verification sees it
        simulated.change(wrong="selection: nothing is suppressed")   # or another key of `faults.FAULTS`
        simulated.change(fatal=True)                       # or idle=True, nvjpeg=False, capturable=False

    Children inherit the machine through `os.environ`, so make a `Server` inside the test. For an environment of
    your own, add `simulated.environment`. A running child sees a change at once, but has already counted its GPUs.
    `simulated.counts()` has calls and bytes over all processes, and `simulated.teach(bundle)` lets a plan load
    that was built elsewhere. `TRTBUILD_CACHE_DIR` is empty at the start. The `bundle` fixture loads here.
    """
    if not _is_simulating(request.config):
        pytest.skip("needs the simulated device")
    cache = tmp_path_factory.mktemp("cache")
    kernels = Path(os.environ["TRTBUILD_CACHE_DIR"], "kernels")  # shared, since compiling them takes time
    kernels.mkdir(exist_ok=True)
    (cache / "kernels").symlink_to(kernels)
    monkeypatch.setenv("TRTBUILD_CACHE_DIR", str(cache))
    with plugged_in(SimulatedMachine(request.config.stash[_FOLDER])) as machine:
        yield machine


@pytest.fixture(params=["rtx", "tensorrt"])
def flavor(request):
    """Each flavour, for a test marked `gpu`. On a real GPU, one that cannot run there is skipped."""
    import trtbuild
    from trtbuild.builder.compiler import resolve_toolchain

    if _is_simulating(request.config):
        request.getfixturevalue("simulated").change(tensorrt=request.param == "tensorrt")
        return request.param
    try:
        resolve_toolchain(trtbuild.BuildOptions(flavor=request.param))
    except trtbuild.TrtbuildError as error:
        pytest.skip(str(error))
    return request.param
