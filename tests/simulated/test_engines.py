"""The simulated TensorRT keeps the real one's rules on addresses, streams, memory and destruction."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorrt_rtx as trt

from tests.simulated.test_device import begin_capture, new_stream, on_another_thread, refused
from trtbuild.runtime.device.gpu import call, gpus

pytestmark = pytest.mark.gpu
LOGGER = trt.Logger(trt.Logger.INTERNAL_ERROR)


@pytest.fixture(autouse=True)
def current(simulated):
    with gpus()[0].current():
        yield


def plan(max_aux_streams=-1, flags=(trt.BuilderFlag.REQUIRE_USER_ALLOCATION,)):
    builder = trt.Builder(LOGGER)
    network, config = builder.create_network(0), builder.create_builder_config()
    y = network.add_activation(network.add_input("x", trt.float32, (4,)), trt.ActivationType.RELU).get_output(
        0
    )
    y.name, config.max_aux_streams = "y", max_aux_streams
    network.mark_output(y)
    for flag in flags:
        config.set_flag(flag)
    return builder.build_serialized_network(network, config)


def loaded(content, aux_streams=()):
    """It has run once, so it can be captured."""
    parts = SimpleNamespace(runtime=trt.Runtime(LOGGER), stream=int(new_stream()))
    parts.engine = parts.runtime.deserialize_cuda_engine(content)
    parts.context = parts.engine.create_execution_context()
    parts.context.set_aux_streams(aux_streams)
    assert all(parts.context.set_tensor_address(name, int(call("cuMemAlloc", 16))) for name in "xy")
    assert parts.context.execute_async_v3(parts.stream)
    call("cuStreamSynchronize", parts.stream)
    return parts


def captured(parts, meanwhile=lambda: None):
    begin_capture(parts.stream)
    try:
        parts.context.execute_async_v3(parts.stream)
        meanwhile()
    finally:
        graph = call("cuStreamEndCapture", parts.stream)
    try:
        return call("cuGraphInstantiate", graph, 0)
    finally:
        call("cuGraphDestroy", graph)


@pytest.mark.parametrize("name", "xy")
def test_a_tensors_address_is_a_multiple_of_256(name):
    parts, address = loaded(plan()), int(call("cuMemAlloc", 512))
    assert [parts.context.set_tensor_address(name, address + at) for at in (16, 128, 256)] == [
        False,
        False,
        True,
    ]


def test_an_engines_own_streams_expose_its_capture_to_the_legacy_stream():
    address = call("cuMemAlloc", 16)

    def upload():
        on_another_thread(call, "cuMemcpyHtoD", address, np.zeros(16, np.uint8), 16)

    own, given, none = loaded(plan()), loaded(plan(), [int(new_stream())]), loaded(plan(max_aux_streams=0))
    assert [parts.engine.num_aux_streams for parts in (own, given, none)] == [1, 1, 0]
    assert captured(own) and captured(given, upload) and captured(none, upload)
    with refused("INVALIDATED"):
        captured(own, upload)


def test_rtx_is_captured_only_if_it_was_built_not_to_allocate():
    flagged, plain = loaded(plan()), loaded(plan(flags=()))
    assert flagged.context.is_stream_capturable(flagged.stream) and captured(flagged)
    assert not plain.context.is_stream_capturable(plain.stream)
    with refused("INVALIDATED"):
        captured(plain)


def test_contexts_and_graphs_take_memory(simulated):
    parts = loaded(plan())
    simulated.change(context_bytes=1 << 20, graph_bytes=1 << 10)
    free, held = call("cuMemGetInfo"), simulated.counts()["device bytes held"]
    graph = captured(parts)
    context = parts.engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
    assert free - call("cuMemGetInfo") == simulated.counts()["device bytes held"] - held == 1025 << 10
    del context
    call("cuGraphExecDestroy", graph)
    assert call("cuMemGetInfo") == free
    simulated.change(memory=held)
    with refused("OUT_OF_MEMORY"):
        captured(parts)


@pytest.mark.parametrize(
    "order, mistakes",
    [
        ("graph context engine runtime", 0),
        ("context graph engine runtime", 1),
        ("graph engine context runtime", 1),
        ("graph context runtime engine", 1),
    ],
)
def test_the_order_of_destruction(order, mistakes, simulated):
    def held():
        return [simulated.counts()[f"{kind} held"] for kind in ("graphs", "contexts", "engines", "streams")]

    graph = captured(parts := loaded(plan()))
    assert held() == [1] * 4
    for name in order.split():
        if name == "graph":
            call("cuGraphExecDestroy", graph)
        else:
            delattr(parts, name)
    call("cuStreamDestroy", parts.stream)
    assert (held(), simulated.counts()["destroyed out of order"]) == ([0] * 4, mistakes)
