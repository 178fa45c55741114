"""`buffers="torch"` and `"pycuda"`. Neither can use the simulated driver, so their few calls are passed on to it.

`test_engine.py` runs the libraries themselves, on a real GPU.
"""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import trtbuild
from tests.support.graphs import document, node
from trtbuild.runtime.device.buffers import DriverAllocator, make_allocator
from trtbuild.runtime.device.gpu import call, gpus

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulated")]


class Block:
    def __init__(self, size, failure):
        try:
            self._block = DriverAllocator(gpus()[0]).device(size)
        except trtbuild.DeviceError:
            raise failure("out of memory") from None

    def __int__(self):
        return self._block.address

    data_ptr = __int__


def pinned(size, dtype=None):
    return DriverAllocator(gpus()[0]).pinned(size)


def lend_to_torch(monkeypatch):
    def empty(*sizes, real=torch.empty, **options):
        if options.get("pin_memory"):
            return torch.from_numpy(pinned(*sizes))
        return Block(*sizes, RuntimeError) if options.get("device") == "cuda:0" else real(*sizes, **options)

    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(synchronize=lambda: None))


def lend_to_pycuda(monkeypatch):
    context = SimpleNamespace(
        push=lambda: call("cuCtxPushCurrent", gpus()[0].context), pop=lambda: call("cuCtxPopCurrent")
    )
    driver = SimpleNamespace(
        init=lambda: call("cuInit", 0),
        Device=lambda index: SimpleNamespace(retain_primary_context=lambda: context),
        mem_alloc=lambda size: Block(size, MemoryError),
        pagelocked_empty=pinned,
        Error=MemoryError,
    )
    monkeypatch.setitem(sys.modules, "pycuda", SimpleNamespace(driver=driver))
    monkeypatch.setitem(sys.modules, "pycuda.driver", driver)


@pytest.mark.parametrize("buffers, lend", [("torch", lend_to_torch), ("pycuda", lend_to_pycuda)])
def test_an_engine_runs_on_their_memory_and_gives_it_back(buffers, lend, simulated, monkeypatch):
    x = np.float32([[-1, 2]])
    bundle = trtbuild.build(document({"x": x}, node("relu", "x")), verify=False)
    lend(monkeypatch)
    with trtbuild.load(bundle, "cuda", buffers=buffers) as model:
        assert model.infer({"x": x})["y"].tolist() == [[0, 2]]
    assert simulated.counts()["device bytes held"] == 0
    with gpus()[0].current(), pytest.raises(trtbuild.DeviceError, match="Cannot allocate 16384 MiB"):
        make_allocator(buffers, gpus()[0]).device(16 << 30)


@pytest.mark.parametrize("buffers, advice", [("torch", "buffers=auto"), ("pycuda", "pycuda extra")])
def test_one_that_cannot_work_says_what_to_do(buffers, advice, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycuda", None)
    with pytest.raises(trtbuild.DeviceError, match=advice):
        make_allocator(buffers, gpus()[0])
