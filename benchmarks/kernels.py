"""Each plugin kernel against torch, and against a device-to-device copy. Needs no TensorRT."""

import functools
import math
from collections.abc import Callable, Iterator

import torch

from benchmarks.common import Ratio, medians_in_turn
from tests.support.kernel_cases import Case, cases
from trtbuild_plugins.cuda import Program
from trtbuild_plugins.launch import workspace_size

SIDE = 8192  # 128 MiB in FP16, well beyond any L2 cache


def timer(work: Callable[[], object], repeats: int) -> Callable[[], float]:
    """Microseconds for `work`, replayed from a CUDA graph so that Python's overhead counts for nobody."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            work()

    def microseconds() -> float:
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / repeats

    return microseconds


def compare(case: Case, dtype: str) -> Iterator[Ratio]:
    inputs = case.inputs(getattr(torch, dtype), "cuda")
    expected = case.in_torch(*inputs)
    expected = expected if isinstance(expected, list) else [expected]
    outputs = [torch.full_like(y, torch.nan, memory_format=torch.contiguous_format) for y in expected]
    steps = case.operator.steps(case.shapes, dtype)
    workspace, program = torch.empty(workspace_size(steps), dtype=torch.uint8, device="cuda"), Program(steps)
    addresses = [tensor.data_ptr() for tensor in (*inputs, *outputs, workspace)]
    moved = sum(tensor.nbytes for tensor in inputs + outputs)
    # At some sizes, a copy inside a CUDA graph runs at two thirds of its speed. At powers of two it does not.
    copied = 1 << round(math.log2(moved))
    source, target = (torch.randint(256, (copied // 2,), dtype=torch.uint8, device="cuda") for _ in range(2))

    repeats = 3 if moved > 1 << 24 else 100
    ours, peer, copy = medians_in_turn(
        timer(lambda: program.enqueue(addresses, torch.cuda.current_stream().cuda_stream), repeats),
        timer(functools.partial(case.in_torch, *inputs), repeats),
        timer(lambda: target.copy_(source), repeats),
        rounds=7,
    )
    torch.testing.assert_close(outputs, expected, atol=2e-3, rtol=2e-3)
    yield Ratio(f"{case.name}, {dtype}, to torch", "us", ours, peer, at_most=1)
    if case.contiguous:
        yield Ratio(
            f"{case.name}, {dtype}, to a copy", "GB/s", moved / ours / 1e3, copied / copy / 1e3, at_least=0.7
        )


def measure() -> Iterator[Ratio]:
    for case in cases(SIDE):
        for dtype in ("float32", "float16"):
            yield from compare(case, dtype)
