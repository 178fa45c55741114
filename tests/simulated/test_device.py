"""The simulated device keeps CUDA's rules, including those that the product does not lean on yet."""

import ctypes
import dataclasses

import numpy as np
import pytest

import trtbuild
from tests.simulated.memory import is_poison
from tests.support.graphs import document, node
from trtbuild.gpu import call, driver, gpus
from trtbuild.runtime.buffers import DriverAllocator
from trtbuild_plugins.cuda import compile_source

pytestmark = pytest.mark.gpu
# Each block sorts its numbers, and adds their sum and how many are odd to the totals.
SORT = """
extern "C" __global__ void sort(int* numbers, int* totals, int count) {
  extern __shared__ int own[];
  int at = blockIdx.x * blockDim.x + threadIdx.x, value = at < count ? numbers[at] : 0;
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
    module = call("cuModuleLoadData", compile_source(SORT.replace("BARRIER", barrier), "sm_89"))
    values = (numbers.ctypes.data, totals.ctypes.data, 192), (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
    call("cuLaunchKernel", call("cuModuleGetFunction", module, b"sort"), 3, 1, 1, 64, 1, 1, 256, 0, values, 0)
    call("cuCtxSynchronize")
    assert (np.array_equal(numbers, expected) and totals.tolist() == [191 * 96, 96, 92]) == bool(barrier)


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
