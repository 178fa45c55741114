"""Every variant of every kernel, against torch."""

import numpy as np
import pytest
import torch

from tests.support.kernel_cases import as_strided, cases, running_mean
from tests.support.kernels import run_operator
from trtbuild_plugins import cuda
from trtbuild_plugins.launch import Launch, divisor

CASES = [
    *cases(512),
    as_strided("ragged tiles", (3, 70, 130), (3, 129, 67), (9100, 1, 130), 1),
    running_mean("several sections", 256 * 66 + 3, 10),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_kernel_matches_torch(case, dtype, kernel_backend):
    torch.manual_seed(0)
    inputs = case.inputs(dtype, "cpu")
    found, expected = (
        run_operator(kernel_backend, case.operator, [x.numpy() for x in inputs]),
        case.in_torch(*inputs),
    )
    tolerance = 1e-5 if dtype == torch.float32 else 1e-3
    for actual, wanted in zip(found, expected if isinstance(expected, list) else [expected], strict=True):
        np.testing.assert_allclose(actual, wanted.numpy(), atol=tolerance, rtol=tolerance, strict=True)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_every_kernel_compiles(architecture):
    steps = [
        step
        for case in CASES
        for dtype in ("float32", "float16")
        for step in case.operator.steps(case.shapes, dtype)
    ]
    kernels = [step.kernel for step in steps if isinstance(step, Launch)]
    one_of_each = {(k.name, k.defines[0], dict(k.defines).get("TILED")): k for k in kernels}
    assert len(one_of_each) == 12
    for kernel in one_of_each.values():
        assert cuda.compile_source(kernel.source(), architecture).startswith(b"\x7fELF")


def test_the_disk_cache_is_used_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTBUILD_CACHE_DIR", str(tmp_path))
    source = 'extern "C" __global__ void run() {}'
    cubin = cuda.compile_source(source, "sm_90")
    (stored,) = (tmp_path / "kernels").iterdir()
    written = stored.stat().st_ino
    assert (cuda.compile_source(source, "sm_90"), stored.stat().st_ino) == (cubin, written)
    stored.write_bytes(stored.read_bytes()[:100])
    assert cuda.compile_source(source, "sm_90") == cubin
    with pytest.raises(cuda.CudaError, match="nonsense"):
        cuda.compile_source("nonsense", "sm_90")


@pytest.mark.parametrize("value", [1, 2, 3, 7, 641, 2**16 + 1, 2**30 + 1, 2**31 - 1])
def test_division_by_multiplication_is_exact(value):
    _, magic, shift = divisor(value)
    assert magic < 2**32
    for n in (0, value - 1, value, (2**31 - 1) // value * value - 1, 2**31 - 1):
        assert ((n * magic >> 32) + n) >> shift == n // value
