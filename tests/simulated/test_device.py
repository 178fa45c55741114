"""The simulated device keeps CUDA's rules, including those that the product does not lean on yet."""

import ctypes
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trtbuild
from tests.simulated.memory import is_poison
from tests.simulated.streams import Stream
from tests.support.graphs import document, node
from trtbuild.runtime.device.buffers import DriverAllocator
from trtbuild.runtime.device.gpu import call, driver, gpus
from trtbuild_plugins.cuda import compile_source

pytestmark = pytest.mark.gpu
# Each block sorts its numbers, and adds their sum and how many are odd to the totals.
SORT = """
extern "C" __global__ void run(int* numbers, int* totals) {
  extern __shared__ int own[];
  int at = blockIdx.x * blockDim.x + threadIdx.x, value = numbers[at];
  own[threadIdx.x] = value;
  BARRIER;
  int rank = 0, sum = value;
  for (int other = 0; other < blockDim.x; ++other) rank += own[other] < value;
  numbers[blockIdx.x * blockDim.x + rank] = value;
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
  unsigned odd = __ballot_sync(~0u, value & 1);
  if (threadIdx.x % 32 == 0) atomicAdd(totals, sum), atomicAdd(totals + 1, __popc(odd));
  int large = __syncthreads_count(value >= 100);
  if (threadIdx.x == 0) atomicAdd(totals + 2, large);
}"""


@pytest.fixture
def allocator(simulated):
    with gpus()[0].current():
        yield DriverAllocator(gpus()[0])


def refused(status):
    return pytest.raises(trtbuild.DeviceError, match=status)


def new_stream():
    return call("cuStreamCreate", driver().CUstream_flags.CU_STREAM_NON_BLOCKING)


def begin_capture(stream):
    call("cuStreamBeginCapture", stream, driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)


def follow(stream, leader):
    call("cuEventRecord", event := call("cuEventCreate", 0), leader)
    call("cuStreamWaitEvent", stream, event, 0)


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1, initializer=call, initargs=("cuCtxSetCurrent", gpus()[0].context)) as pool:
        pool.submit(function, *arguments).result()


def launch(source, blocks, threads, *arrays):
    """Of the kernel `run`, on arrays in pinned memory, with 256 bytes of dynamic shared memory."""
    module = call("cuModuleLoadData", compile_source(source, "sm_89"))
    values = tuple(array.ctypes.data for array in arrays), (ctypes.c_void_p,) * len(arrays)
    kernel = call("cuModuleGetFunction", module, b"run")
    call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 256, 0, values, 0)
    call("cuCtxSynchronize")


def test_a_call_needs_a_context(simulated):
    with refused("INVALID_CONTEXT"):
        call("cuMemAlloc", 16)


def test_work_waits_until_something_waits_for_it(allocator):
    host, first, second = allocator.pinned(16), new_stream(), new_stream()
    call("cuMemsetD8Async", host.ctypes.data, 7, 16, first)
    call("cuStreamSynchronize", second)
    assert is_poison(host)
    follow(second, first)
    call("cuEventRecord", done := call("cuEventCreate", 0), second)
    call("cuMemsetD8Async", host.ctypes.data, 8, 16, first)
    with refused("NOT_READY"):
        call("cuEventQuery", done)
    call("cuEventQuery", done)
    assert (host == 7).all()


def test_a_graph_holds_the_work_of_every_stream_that_joined(allocator, simulated):
    host, block, main, side = allocator.pinned(16), allocator.device(16), new_stream(), new_stream()
    begin_capture(main)
    follow(side, main)
    call("cuMemsetD32Async", block.address, 5, 4, side)
    follow(main, side)
    call("cuMemcpyDtoHAsync", host, block.address, 16, main)
    graph = call("cuGraphInstantiate", call("cuStreamEndCapture", main), 0)
    call("cuCtxSynchronize")
    assert is_poison(host)
    for _ in range(2):
        call("cuGraphLaunch", graph, main)
    call("cuStreamSynchronize", main)
    assert (host.view(np.int32).tolist(), simulated.counts()["bytes device to host"]) == ([5] * 4, 32)


@pytest.mark.parametrize(
    "forbidden",
    [
        lambda stream: call("cuMemAlloc", 16),
        lambda stream: call("cuStreamSynchronize", stream),
        lambda stream: follow(stream, new_stream()),
    ],
    ids=["allocating", "waiting", "following work outside it"],
)
def test_a_capture_refuses(forbidden, allocator):
    begin_capture(stream := new_stream())
    with refused("STREAM_CAPTURE"):
        forbidden(stream)
    with refused("INVALIDATED"):
        call("cuStreamEndCapture", stream)


def test_a_capture_refuses_to_end_before_its_branches(allocator):
    block, main, side = allocator.device(16), new_stream(), new_stream()
    begin_capture(main)
    follow(side, main)
    call("cuMemsetD8Async", block.address, 0, 16, side)
    with refused("UNJOINED"):
        call("cuStreamEndCapture", main)


@pytest.mark.parametrize("barrier", ["__syncthreads()", ""], ids=["whole", "without its barrier"])
def test_a_kernel_with_shared_memory_warps_and_atomics(barrier, allocator):
    numbers, totals = allocator.pinned(4 * 192).view(np.int32), allocator.pinned(12).view(np.int32)
    numbers[:], totals[:] = np.random.default_rng(0).permutation(192), 0
    expected = np.sort(numbers.reshape(3, 64)).ravel()
    launch(SORT.replace("BARRIER", barrier), 3, 64, numbers, totals)
    assert (np.array_equal(numbers, expected) and totals.tolist() == [191 * 96, 96, 92]) == bool(barrier)


def test_the_seed_shuffles_blocks_and_threads(allocator, simulated):
    source = """extern "C" __global__ void run(int* arrivals, int* count) {
      arrivals[atomicAdd(count, 1)] = blockIdx.x * blockDim.x + threadIdx.x;
    }"""

    def order(seed):
        simulated.change(seed=seed)
        arrivals, count = allocator.pinned(4 * 30 * 8).view(np.int32), allocator.pinned(4).view(np.int32)
        count[:] = 0
        launch(source, 30, 8, arrivals, count)
        assert sorted(arrivals) == list(range(30 * 8))
        return tuple(arrivals[::8] // 8), tuple(arrivals % 8)

    orders = list(map(order, range(4)))
    assert order(0) == orders[0]
    assert [len(set(each)) for each in zip(*orders, strict=True)] == [4, 4]
    assert len({orders[0][1][at : at + 8] for at in range(0, 30 * 8, 8)}) > 20


def test_shared_memory_is_poison_in_every_block(allocator):
    source = """
    __device__ inline int& in_a_helper() { __shared__ int own; return own; }
    extern "C" __global__ void run(int* seen) {
      __shared__ int fixed[3];
      extern __shared__ int sized[];
      int* places[] = {fixed + 2, sized + 63, &in_a_helper()};
      for (int i = 0; i < 3; ++i) seen[3 * blockIdx.x + i] = atomicExch(places[i], 0);
    }"""
    seen = allocator.pinned(4 * 3 * 2)
    seen[:] = 0
    launch(source, 2, 1, seen)
    assert is_poison(seen)


@pytest.mark.parametrize("waits", [True, False], ids=["in the stream's order", "without a wait"])
def test_a_synchronous_copy_from_pageable_memory_is_only_staged(waits, allocator):
    block, host, stream = allocator.device(16), allocator.pinned(16), new_stream()
    call("cuMemcpyHtoD", block.address, source := np.full(16, 7, np.uint8), 16)
    source[:] = 8
    if waits:
        follow(stream, 0)
    call("cuMemcpyDtoHAsync", host, block.address, 16, stream)
    call("cuStreamSynchronize", stream)
    assert (host == 7).all() if waits else is_poison(host)


def test_a_thread_that_waits_stops_only_those_that_wait_for_the_same_work(allocator):
    host, slow, other = allocator.pinned(16), new_stream(), new_stream()
    started, may_end = threading.Event(), threading.Event()
    Stream.of(slow).submit(lambda: (started.set(), may_end.wait(10)))
    with ThreadPoolExecutor(2) as pool:
        waiters = [pool.submit(call, "cuStreamSynchronize", slow) for _ in range(2)]
        started.wait(10)
        begin_capture(other)
        call("cuMemsetD8Async", host.ctypes.data, 7, 16, other)
        call("cuGraphLaunch", call("cuGraphInstantiate", call("cuStreamEndCapture", other), 0), other)
        call("cuStreamSynchronize", other)
        for _ in range(2):
            with refused("NOT_READY"):
                call("cuStreamQuery", slow)
        assert (host == 7).all() and not any(waiter.done() for waiter in waiters)
        may_end.set()
    assert [waiter.exception() for waiter in waiters] == [None, None]


@pytest.mark.parametrize(
    "use",
    [
        lambda address: call("cuMemcpyHtoD", address, bytes(16), 16),
        lambda address: call("cuMemcpyDtoH", bytearray(16), address, 16),
        lambda address: call("cuMemcpyAsync", address, address + 8, 8, 1),
        lambda address: follow(new_stream(), 0),
        lambda address: follow(0, new_stream()),
        lambda address: call("cuStreamSynchronize", 0),
    ],
    ids=["upload", "download", "copy", "record", "wait", "synchronize"],
)
def test_the_legacy_stream_spoils_another_threads_capture_of_a_blocking_stream(use, allocator, simulated):
    block = allocator.device(16)
    begin_capture(stream := call("cuStreamCreate", 0))
    with refused("STREAM_CAPTURE_IMPLICIT"):
        on_another_thread(use, block.address)
    with refused("INVALIDATED"):
        call("cuStreamEndCapture", stream)
    on_another_thread(use, block.address)
    assert simulated.counts()["legacy stream uses"] == 2


def test_one_gpu_cannot_reach_anothers_memory(simulated):
    simulated.change(gpus=["L4", "L4"])
    with gpus()[1].current():
        address = call("cuMemAlloc", 16)
    with gpus()[0].current():
        call("cuMemsetD8Async", address, 0, 16, 0)
        with refused("ILLEGAL_ADDRESS"):
            call("cuCtxSynchronize")
    with refused("ILLEGAL_ADDRESS"):
        gpus()[0].check_health()
    gpus()[1].check_health()


def test_a_plan_from_elsewhere_loads_once_its_network_is_known_and_can_be_made_wrong(simulated):
    built = trtbuild.build(document({"x": [-1, 1]}, node("relu", "x")), max_batch=2, verify=False)
    foreign = dataclasses.replace(built, plan=built.plan + b"!")
    with refused("does not know this plan"):
        trtbuild.load(foreign, "cuda")
    simulated.teach(foreign)
    with trtbuild.load(foreign, "cuda") as model:
        simulated.change(wrong_by=0.5, wrong_at_batch=2)
        assert [model.infer({"x": np.ones((n, 1), np.float32)})["y"].max() for n in (1, 2)] == [1, 1.5]
