"""The functions of `cuda.bindings.driver`. Its types and enumerations stay the real ones."""

import ctypes
import functools
import os

from cuda.bindings import driver as real

from tests.simulated.kernels import Function, Module
from tests.simulated.lock import LOCK
from tests.simulated.machine import CAPABILITIES, State
from tests.simulated.memory import MEMORY, CudaError, view
from tests.simulated.streams import (
    THREAD,
    Capture,
    Context,
    Event,
    Executable,
    Graph,
    Stream,
    refuse_during_capture,
)

FUNCTIONS = {}
CONTEXTS = {}
"""Primary contexts, by machine, index and kind."""
_ATTRIBUTES = {
    "MULTIPROCESSOR_COUNT": 8,
    "WARP_SIZE": 32,
    "MAX_THREADS_PER_BLOCK": 1024,
    "MAX_SHARED_MEMORY_PER_BLOCK": 48 << 10,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 64 << 10,
    "UNIFIED_ADDRESSING": 1,
    "INTEGRATED": 0,
}


def offered(results=0):
    """The bindings return a status and then the results, which are `None` after a failure."""

    def decorate(function):
        @functools.wraps(function)
        def call(*arguments, **keywords):
            with LOCK:
                if State.machine:
                    State.machine.count(function.__name__)
                try:
                    value = function(*arguments, **keywords)
                except CudaError as error:
                    return (getattr(real.CUresult, f"CUDA_ERROR_{error.status}"), *[None] * results)
            return (real.CUresult.CUDA_SUCCESS, *(value if results > 1 else [value] * results))

        FUNCTIONS[function.__name__] = call
        return function

    return decorate


def _kinds():
    kinds = State.machine.settings.gpus if State.machine else ()
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):  # an empty one is there to hide real GPUs
        return [kinds[int(n)] for n in visible.split(",") if n.isdecimal() and int(n) < len(kinds)]
    return kinds


def _kind(device):
    if not 0 <= int(device) < len(_kinds()):
        raise CudaError("INVALID_DEVICE")
    return _kinds()[int(device)]


def _address(pointer):
    try:
        buffer = memoryview(pointer)
    except TypeError:
        return int(pointer)
    if buffer.ndim == 0:  # a NumPy integer, or a ctypes pointer
        return int(getattr(pointer, "value", pointer))
    import numpy as np

    return np.frombuffer(buffer, np.uint8).ctypes.data


@offered()
def cuInit(Flags):
    if not _kinds():
        raise CudaError("NO_DEVICE")


@offered(1)
def cuDriverGetVersion():
    return State.machine.settings.driver if State.machine else 0


@offered(1)
def cuDeviceGetCount():
    return len(_kinds())


@offered(1)
def cuDeviceGet(ordinal):
    _kind(ordinal)
    return real.CUdevice(ordinal)


@offered(1)
def cuDeviceGetName(length, dev):
    return f"Simulated {_kind(dev)}".encode().ljust(length, b"\0")[:length]


@offered(1)
def cuDeviceGetAttribute(attrib, dev):
    major, minor = divmod(CAPABILITIES[_kind(dev)], 10)
    known = _ATTRIBUTES | {"COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor}
    return known[attrib.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]


@offered(1)
def cuDeviceTotalMem(dev):
    _kind(dev)
    return State.machine.settings.memory


@offered(1)
def cuDevicePrimaryCtxRetain(dev):
    kind = _kind(dev)
    if (key := (State.machine, int(dev), kind)) not in CONTEXTS:
        CONTEXTS[key] = Context(*key)
    return real.CUcontext(CONTEXTS[key].handle)


@offered()
def cuCtxPushCurrent(ctx):
    THREAD.contexts.append(Context.of(ctx))


@offered(1)
def cuCtxPopCurrent():
    if not THREAD.contexts:
        raise CudaError("INVALID_CONTEXT")
    return real.CUcontext(THREAD.contexts.pop().handle)


@offered()
def cuCtxSetCurrent(ctx):
    THREAD.contexts[-1:] = [Context.of(ctx)] if int(ctx or 0) else []


@offered(1)
def cuCtxGetCurrent():
    return real.CUcontext(THREAD.contexts[-1].handle if THREAD.contexts else 0)


@offered(1)
def cuCtxGetDevice():
    return real.CUdevice(Context.current().index)


@offered(1)
def cuCtxGetId(ctx):
    return (Context.of(ctx) if int(ctx or 0) else Context.current()).handle


@offered()
def cuCtxSynchronize():
    for stream in list(Context.current().streams):
        stream.synchronize()


@offered(2)
def cuMemGetInfo():
    context = Context.current()
    total = context.machine.settings.memory
    return max(total - context.used, 0), total


@offered(1)
def cuMemAlloc(bytesize):
    return real.CUdeviceptr(Context.current().allocate(bytesize).address)


@offered(1)
def cuMemAllocHost(bytesize):
    return Context.current().allocate(bytesize, pinned=True).address


@offered(1)
def cuMemHostAlloc(bytesize, Flags):
    return cuMemAllocHost(bytesize)


@offered(1)
def cuMemHostGetDevicePointer(p, Flags):
    if not MEMORY.find(_address(p), 1, "INVALID_VALUE").pinned:
        raise CudaError("INVALID_VALUE")
    return real.CUdeviceptr(_address(p))


@offered(1)
def cuPointerGetAttribute(attribute, ptr):
    block = MEMORY.find(int(ptr), 1, "INVALID_VALUE")
    return {"CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": block.context.index}[attribute.name]


def _free(address, pinned):
    Context.current()
    refuse_during_capture()
    if (block := MEMORY.blocks.get(address)) is None or block.pinned != pinned:
        raise CudaError("INVALID_VALUE")
    block.context.free(block)


@offered()
def cuMemFree(dptr):
    _free(int(dptr), pinned=False)


@offered()
def cuMemFreeHost(p):
    _free(_address(p), pinned=True)


def _side(address, size):
    if MEMORY.is_pageable(address):
        return "pageable"
    return "pinned" if MEMORY.find(address, size, "INVALID_VALUE").pinned else "device"


def _copy(target, source, size, stream, to_device=None, from_device=None):
    """Pageable memory is staged at once and arrives in the stream's order. A copy into it ends with the call."""
    if not size:
        return
    into, out_of = _side(target, size), _side(source, size)
    if (to_device and into == "pageable") or (from_device and out_of == "pageable"):
        raise CudaError("INVALID_VALUE")
    staged = bytes(view(source, size)) if out_of == "pageable" and not stream.capture else None
    route = " to ".join("device" if side == "device" else "host" for side in (out_of, into))

    def work():
        for address, side in ((target, into), (source, out_of)):
            if side != "pageable":
                MEMORY.find(address, size)
        ctypes.memmove(target, source if staged is None else staged, size)

    stream.submit(work, {"copies": 1, f"bytes {route}": size})
    if into == "pageable" and not stream.capture:
        stream.synchronize()


@offered()
def cuMemcpyAsync(dst, src, ByteCount, hStream):
    _copy(int(dst), int(src), ByteCount, Stream.of(hStream))


@offered()
def cuMemcpyHtoDAsync(dstDevice, srcHost, ByteCount, hStream):
    _copy(int(dstDevice), _address(srcHost), ByteCount, Stream.of(hStream), to_device=True)


@offered()
def cuMemcpyDtoHAsync(dstHost, srcDevice, ByteCount, hStream):
    _copy(_address(dstHost), int(srcDevice), ByteCount, Stream.of(hStream), from_device=True)


@offered()
def cuMemcpyDtoDAsync(dstDevice, srcDevice, ByteCount, hStream):
    _copy(int(dstDevice), int(srcDevice), ByteCount, Stream.of(hStream), to_device=True, from_device=True)


@offered()
def cuMemcpyHtoD(dstDevice, srcHost, ByteCount):
    """From pageable memory it waits only for earlier work, and returns once the bytes are staged."""
    stream, source = Stream.of(0), _address(srcHost)
    refuse_during_capture()
    stream.synchronize()
    _copy(int(dstDevice), source, ByteCount, stream, to_device=True)
    if not MEMORY.is_pageable(source):
        stream.synchronize()


@offered()
def cuMemcpyDtoH(dstHost, srcDevice, ByteCount):
    stream = Stream.of(0)
    refuse_during_capture()
    _copy(_address(dstHost), int(srcDevice), ByteCount, stream, from_device=True)
    stream.synchronize()


def _fill(address, pattern, count, stream):
    size = len(pattern) * count
    if address % len(pattern) or (size and _side(address, size) == "pageable"):
        raise CudaError("INVALID_VALUE")

    def work():
        MEMORY.reach(address, size, stream.context)[:] = pattern * count

    if size:
        stream.submit(work, {"memsets": 1, "bytes set": size})


@offered()
def cuMemsetD8Async(dstDevice, uc, N, hStream):
    _fill(int(dstDevice), bytes([uc]), N, Stream.of(hStream))


@offered()
def cuMemsetD32Async(dstDevice, ui, N, hStream):
    _fill(int(dstDevice), ui.to_bytes(4, "little"), N, Stream.of(hStream))


@offered(1)
def cuStreamCreate(Flags):
    blocking = not int(Flags) & int(real.CUstream_flags.CU_STREAM_NON_BLOCKING)
    stream = Stream(Context.current(), blocking)
    stream.context.machine.count("streams held")
    return real.CUstream(stream.handle)


@offered()
def cuStreamDestroy(hStream):
    stream = Stream.of(hStream)
    stream.destroy()
    stream.context.machine.count("streams held", -1)


@offered()
def cuStreamSynchronize(hStream):
    stream = Stream.of(hStream)
    refuse_during_capture()
    stream.synchronize()


@offered()
def cuStreamQuery(hStream):
    Stream.of(hStream).poll()


@offered()
def cuStreamWaitEvent(hStream, hEvent, Flags):
    Stream.of(hStream).wait(Event.of(hEvent))


@offered(1)
def cuEventCreate(Flags):
    timed = not int(Flags) & int(real.CUevent_flags.CU_EVENT_DISABLE_TIMING)
    return real.CUevent(Event(timed).handle)


@offered()
def cuEventDestroy(hEvent):
    Event.of(hEvent).destroy()


@offered()
def cuEventRecord(hEvent, hStream):
    Event.of(hEvent).record(Stream.of(hStream))


@offered()
def cuEventSynchronize(hEvent):
    refuse_during_capture()
    if (event := Event.of(hEvent).outside_capture()).stream:
        event.stream.synchronize(event.mark)


@offered()
def cuEventQuery(hEvent):
    refuse_during_capture()
    if (event := Event.of(hEvent).outside_capture()).stream:
        event.stream.poll(event.mark)


@offered(1)
def cuEventElapsedTime(hStart, hEnd):
    """The host's time for the work in between, or that of the setting `pace`. Neither says anything of a GPU's."""
    start, end = Event.of(hStart), Event.of(hEnd)
    if not all(event.timed and event.stream for event in (start, end)):
        raise CudaError("INVALID_HANDLE")
    if not all(event.stream.has_reached(event.mark) for event in (start, end)):
        raise CudaError("NOT_READY")
    return (end.time - start.time) * 1000


@offered(1)
def cuThreadExchangeStreamCaptureMode(mode):
    before, THREAD.capture_mode = THREAD.capture_mode, mode.name.removeprefix("CU_STREAM_CAPTURE_MODE_")
    return getattr(real.CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{before}")


@offered()
def cuStreamBeginCapture(hStream, mode):
    stream = Stream.of(hStream)
    if stream is stream.context.default_stream:
        raise CudaError("STREAM_CAPTURE_UNSUPPORTED")
    if stream.capture:
        raise CudaError("ILLEGAL_STATE")
    stream.capture = Capture(stream, mode.name.removeprefix("CU_STREAM_CAPTURE_MODE_"))


@offered(1)
def cuStreamEndCapture(hStream):
    stream = Stream.of(hStream, even_if_failed=True)
    if not stream.capture:
        raise CudaError("ILLEGAL_STATE")
    if stream.capture.origin is not stream:
        raise CudaError("STREAM_CAPTURE_UNMATCHED")
    work, counts = stream.capture.end()
    return real.CUgraph(Graph(stream.context.healthy(), work, counts).handle)


@offered(1)
def cuGraphInstantiate(hGraph, flags):
    Context.current()
    return real.CUgraphExec(Executable(Graph.of(hGraph)).handle)


@offered()
def cuGraphLaunch(hGraphExec, hStream):
    graph, stream = Executable.of(hGraphExec), Stream.of(hStream)
    if stream.capture:
        stream.capture.refuse()
    if graph.context is not stream.context:
        raise CudaError("INVALID_VALUE")
    stream.submit(graph.replay, graph.counts)


@offered()
def cuGraphDestroy(hGraph):
    Graph.of(hGraph).destroy()


@offered()
def cuGraphExecDestroy(hGraphExec):
    Executable.of(hGraphExec).destroy()


@offered(1)
def cuModuleLoadData(image):
    refuse_during_capture()
    return real.CUmodule(Module(bytes(image), Context.current()).handle)


@offered(1)
def cuModuleGetFunction(hmod, name):
    return real.CUfunction(Function(Module.of(hmod), name.decode()).handle)


@offered()
def cuFuncSetAttribute(hfunc, attrib, value):
    if attrib.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES"):
        if value > _ATTRIBUTES["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"]:
            raise CudaError("INVALID_VALUE")
        Function.of(hfunc).most_shared_bytes = value


@offered()
def cuLaunchKernel(
    f, gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes, hStream, kernelParams, extra
):  # fmt: skip
    function, stream = Function.of(f), Stream.of(hStream)
    if not function.context is stream.context is Context.current():
        raise CudaError("INVALID_HANDLE", "the kernel, the stream and the thread have different contexts")
    grid, block = (gridDimX, gridDimY, gridDimZ), (blockDimX, blockDimY, blockDimZ)
    stream.submit(function.bind(grid, block, sharedMemBytes, kernelParams), {"kernels": 1})
