"""Run a plugin's kernels with no TensorRT."""

from contextlib import closing

import numpy as np

from trtbuild.runtime.device.buffers import DriverAllocator
from trtbuild.runtime.device.gpu import call, gpus
from trtbuild.runtime.device.stream import Stream
from trtbuild_plugins.cuda import Program
from trtbuild_plugins.launch import workspace_size

GUARD = 64
POISON = 0x7E  # a NaN in FP16, and 8e37 in FP32


def run_captured(enqueue, inputs, outputs, workspace=0):
    """Run `enqueue(addresses, stream)` twice through a CUDA graph, which fails if it allocates or synchronises.

    `outputs` are (shape, dtype). Every buffer lies between poisoned guards, and outputs start poisoned.
    """
    sizes = [*(x.nbytes for x in inputs), *(np.empty(*y).nbytes for y in outputs), workspace]
    buffers = [np.full(size + 2 * GUARD, POISON, np.uint8) for size in sizes]
    for buffer, x in zip(buffers, inputs, strict=False):
        buffer[GUARD:-GUARD] = np.frombuffer(x.tobytes(), np.uint8)
    gpu = gpus()[0]
    with gpu.current(), closing(Stream()) as stream:
        blocks = [DriverAllocator(gpu).device(buffer.size) for buffer in buffers]
        for block, buffer in zip(blocks, buffers, strict=True):
            stream.copy(block.address, buffer.ctypes.data, buffer.size)
        graph = stream.capture(lambda: enqueue([block.address + GUARD for block in blocks], stream.handle))
        assert graph is not None
        stream.launch(graph)
        stream.launch(graph)
        for block, buffer in zip(blocks, buffers, strict=True):
            stream.copy(buffer.ctypes.data, block.address, buffer.size)
        stream.synchronize()
        call("cuGraphExecDestroy", graph)
    assert all((bytes_[:GUARD] == POISON).all() and (bytes_[-GUARD:] == POISON).all() for bytes_ in buffers)
    results = buffers[len(inputs) : -1]
    return [
        y[GUARD:-GUARD].view(dtype).reshape(shape) for y, (shape, dtype) in zip(results, outputs, strict=True)
    ]


def on_gpu(steps, inputs, outputs):
    with gpus()[0].current():
        program = Program(steps)
    return run_captured(program.enqueue, inputs, outputs, workspace_size(steps))


def run_steps(backend, steps, inputs, outputs):
    return backend(steps, inputs, outputs)


def run_operator(backend, operator, inputs):
    shapes, dtype = [x.shape for x in inputs], inputs[0].dtype.name
    operator.validate(shapes)
    outputs = [
        (shape, "float32" if i in operator.fp32_outputs else dtype)
        for i, shape in enumerate(operator.output_shapes(shapes))
    ]
    return backend(operator.steps(shapes, dtype), inputs, outputs)
