"""TensorRT's runtime. An engine is its network, read back and evaluated when its stream gets to it."""

import copy
import functools
import hashlib
import itertools
import logging
import math
import weakref

import numpy as np
import tensorrt_rtx as trt

from tests.simulated import efficient_nms, plans, plugins
from tests.simulated.lock import LOCK, unlocked
from tests.simulated.machine import Life, Settings, State
from tests.simulated.memory import MEMORY, CudaError, is_poison, poison
from tests.simulated.streams import Context, Stream, refuse_during_capture

_LEAST_SCRATCH = 4096


def report(logger, message, severity="ERROR"):
    logger.log(getattr(trt.ILogger.Severity, severity), message)


def require_driver(logger):
    if State.machine and State.machine.settings.driver < 13000:
        report(logger, "CUDA driver version is insufficient for CUDA runtime version")
        raise TypeError("pybind11::init(): factory function returned nullptr")


def version_of(flavor):
    return (
        trt.__version__
        if flavor == "rtx"
        else (State.machine.settings if State.machine else Settings).tensorrt_version
    )


def logged(failure):
    """TensorRT's way to fail: the reason goes to the logger, and the call returns `failure`."""

    def decorate(method):
        @functools.wraps(method)
        def call(self, *arguments, **keywords):
            with LOCK:
                if State.machine:
                    State.machine.count(method.__name__)
                try:
                    return method(self, *arguments, **keywords)
                except (CudaError, LookupError, ValueError) as error:
                    report(self._logger, f"{method.__name__}: {error}")
                    return failure

        return call

    return decorate


def require(condition, problem):
    if not condition:
        raise ValueError(problem)


def _when_dropped(owner, function, *arguments):
    def call():
        with LOCK:
            function(*arguments)

    weakref.finalize(owner, call).atexit = False


def _owned(owner, context, size):
    """A block that lives as long as `owner`."""
    block = context.allocate(size)
    _when_dropped(owner, context.free, block)
    return block


def _life_of(owner, machine, counter, *parents):
    life = Life(machine, counter, parents)
    _when_dropped(owner, life.end)
    return life


def _destroy_all(streams):
    for stream in streams:
        stream.destroy()


class Cache:
    def serialize(self):
        return memoryview(b"simulated cache")


class RuntimeCache(Cache):
    def deserialize(self, blob):
        return bytes(blob) == self.serialize()


class RuntimeConfig:
    __slots__ = ("_strategy",)

    def __init__(self):
        self._strategy = trt.ExecutionContextAllocationStrategy.STATIC

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class RtxRuntimeConfig(RuntimeConfig):
    __slots__ = ("cuda_graph_strategy", "dynamic_shapes_kernel_specialization_strategy")

    def create_runtime_cache(self):
        return RuntimeCache()

    def set_runtime_cache(self, cache):
        return True


class Runtime:
    _flavor = "tensorrt"

    def __init__(self, logger):
        require_driver(logger)
        self._logger, self._life = logger, _life_of(self, State.machine, "runtimes held")

    @logged(None)
    def deserialize_cuda_engine(self, serialized_engine):
        context = Context.current()
        with unlocked():
            plan = plans.load(path := plans.path_of(context.machine.plans, serialized_engine))
        require(
            plan, "Serialization assertion failed. (The simulated device does not know this plan's network.)"
        )
        own = self._flavor, version_of(self._flavor)
        require(
            (plan.flavor, plan.version) == own, "Serialization assertion failed: version tag does not match"
        )
        require(
            context.capability in plan.capabilities, "The engine cannot run on this GPU's compute capability"
        )
        if plan.gpu not in (None, context.kind):
            warning = "Using an engine plan file across different models of devices is not supported"
            report(self._logger, warning, "WARNING")
        return Engine(plan, path, len(memoryview(serialized_engine)), context, self)


class RtxRuntime(Runtime):
    _flavor = "rtx"


class Engine:
    def __init__(self, plan, path, size, context, runtime):
        self._plan, self._path, self._context, self._logger = plan, path, context, runtime._logger
        self._plugins = list(map(plugins.restore, plan.plugins))
        self._tensors, wanted = plan.inputs | plan.outputs, context.machine.settings.aux_streams
        self._aux_streams = wanted if plan.max_aux_streams < 0 else min(wanted, plan.max_aux_streams)
        _owned(self, context, size)  # the weights
        self._life = _life_of(self, context.machine, "engines held", runtime._life)

    @property
    def num_aux_streams(self):
        return self._aux_streams

    @property
    def device_memory_size_v2(self):
        return max([_LEAST_SCRATCH, *(stored.scratch_size for stored in self._plan.plugins)])

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return trt.TensorIOMode.INPUT if name in self._plan.inputs else trt.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return getattr(trt.DataType, self._tensors[name][0])

    def get_tensor_shape(self, name):
        return trt.Dims(self._tensors[name][1])

    def get_tensor_profile_shape(self, name, profile_index):
        return [trt.Dims(self._plan.corner(index)[name]) for index in range(3)]

    def create_runtime_config(self):
        return RtxRuntimeConfig() if self._plan.flavor == "rtx" else RuntimeConfig()

    @logged(None)
    def create_execution_context(self, strategy=trt.ExecutionContextAllocationStrategy.STATIC):
        require(Context.current() is self._context, "the engine is on another GPU")
        refuse_during_capture()
        context = (RtxExecutionContext if self._plan.flavor == "rtx" else ExecutionContext)(self)
        if getattr(strategy, "_strategy", strategy).name == "STATIC":
            context._scratch = _owned(context, self._context, self.device_memory_size_v2).address
        return context

    def _shapes(self, inputs):
        """Kept on disk, because they may cost a run of the network."""
        path = self._path.with_suffix("." + hashlib.sha256(repr(inputs).encode()).hexdigest()[:16])
        if (found := plans.load(path)) is None:
            try:
                with unlocked():
                    found = self._plan.shapes(inputs, self._plugins)
            except Exception as error:
                raise ValueError(f"Shape calculation failed: {error}") from error
            if self._plan.profiles:
                plans.save(path, found)
        return found


class ExecutionContext:
    def __init__(self, engine):
        # A copy, since a context does not keep its engine alive.
        self._engine, self._plan, self._logger = copy.copy(engine), engine._plan, engine._logger
        gpu, size = engine._context, engine._context.machine.settings.context_bytes
        gpu.take(size)
        _when_dropped(self, gpu.take, -size)
        self._life = _life_of(self, gpu.machine, "contexts held", engine._life)
        self._given_streams, self._own_streams = [], []
        _when_dropped(self, _destroy_all, self._own_streams)
        self._inputs = {name: shape for name, (_, shape) in self._plan.inputs.items()}
        self._addresses, self._scratch, self._inferred, self._ran_at = {}, None, None, None
        self._plugins = [
            plugin if stored.is_efficient_nms else plugin.attach_to_context(None)
            for plugin, stored in zip(engine._plugins, self._plan.plugins, strict=True)
        ]

    @logged(None)
    def set_device_memory(self, memory, size):
        require(int(memory) % 256 == 0, "the memory is not aligned")
        require(size >= self._engine.device_memory_size_v2, "the memory is too small")
        self._scratch = int(memory)

    @logged(False)
    def set_input_shape(self, name, shape):
        low, high, shape = self._plan.corner(0)[name], self._plan.corner(2)[name], tuple(map(int, shape))
        inside = all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True))
        require(inside, f"{name} has the shape {shape}, outside its profile {low}..{high}")
        if shape != self._inputs[name]:
            self._inputs, self._inferred = self._inputs | {name: shape}, None
        return True

    @logged(False)
    def set_tensor_address(self, name, memory):
        require(name in self._engine._tensors, f"there is no tensor {name}")
        require(int(memory) % 256 == 0, f"{name} is not aligned")
        self._addresses = self._addresses | {name: int(memory)}
        return True

    @logged(None)
    def set_aux_streams(self, aux_streams):
        handles = list(map(int, aux_streams))[: self._engine.num_aux_streams]
        require(all(handle > 2 for handle in handles), "an auxiliary stream is the default stream")
        require(len(set(handles)) == len(handles), "an auxiliary stream is given twice")
        self._given_streams = handles

    def get_tensor_shape(self, name):
        if name in self._inputs:
            return trt.Dims(self._inputs[name])
        inferred = self._infer()
        return trt.Dims(inferred[0][name] if inferred else [-1] * max(len(self._plan.outputs[name][1]), 1))

    @logged(None)
    def _infer(self):
        require(not any(-1 in shape for shape in self._inputs.values()), "not all input shapes are set")
        self._inferred = self._inferred or self._engine._shapes(self._inputs)
        return self._inferred

    @logged(False)
    def execute_async_v3(self, stream_handle):
        stream, engine = Stream.of(stream_handle), self._engine
        require(Context.current() is engine._context is stream.context, "the engine is on another GPU")
        require(self._scratch and len(self._addresses) == len(engine._tensors), "an address is not set")
        require(self._infer(), "the input shapes do not fit together")
        changed = self._ran_at != self._inputs
        if stream.capture and (changed or not self._is_capturable()):
            stream.capture.refuse()  # the first run at a shape does set-up of its own
        steps = [self._enqueue_plugin(index, stream, changed) for index in range(len(self._plugins))]
        self._ran_at = self._inputs
        branches = self._branches(stream)
        for branch in branches:
            branch.follow(stream)
        stream.submit(_Run(self, steps, bool(stream.capture)), {"engine runs": 1})
        for branch in branches:
            stream.follow(branch)
        return True

    def execute_v2(self, bindings):
        """On the legacy stream, and it waits."""
        is_set = all(map(self.set_tensor_address, self._engine._tensors, bindings))
        has_run = is_set and self.execute_async_v3(0)
        with LOCK:
            Stream.of(0).synchronize()
        return has_run

    def _is_capturable(self):
        return self._engine._context.machine.settings.capturable and not self._plan.allocates

    def _branches(self, stream):
        """The auxiliary streams that were given, then blocking ones of its own for the rest."""
        given = list(map(Stream.of, self._given_streams))
        require(stream not in given, "an auxiliary stream is the main stream")
        missing = self._engine.num_aux_streams - len(given)
        while len(self._own_streams) < missing:
            self._own_streams.append(Stream(stream.context, blocking=True))
        return given + self._own_streams[:missing]

    def _enqueue_plugin(self, index, stream, changed):
        """The layer as a function of arrays. Its tensors and its workspace lie in the scratch memory."""
        plugin, stored, context = self._plugins[index], self._plan.plugins[index], self._engine._context
        if stored.is_efficient_nms:
            return lambda arrays: efficient_nms.select(plugin, *arrays)
        shapes, dtypes = self._inferred[1][index], stored.input_types + stored.output_types
        count, shapes = len(shapes), [*shapes, *plugins.output_shapes(plugin, shapes)]
        sizes = map(plugins.aligned, plugins.byte_sizes(shapes, dtypes))
        *addresses, workspace = itertools.accumulate(sizes, initial=self._scratch)
        described = plugins.descriptions(shapes, dtypes)
        with stream.diverted() as launches:
            try:
                if changed:
                    plugin.on_shape_change(described[:count], described[count:])
                sides = described[:count], described[count:], addresses[:count], addresses[count:]
                plugin.enqueue(*sides, workspace, stream.handle)
            except Exception as error:  # the bindings catch it, and return a failure
                raise ValueError(f"{stored.key[0]} failed: {error}") from error
        scratch = self._scratch

        def step(arrays):
            poison(MEMORY.reach(scratch, stored.scratch_size, context))
            tensors = [_array(*each, context) for each in zip(addresses, shapes, dtypes, strict=True)]
            for tensor, array in zip(tensors, arrays, strict=False):
                tensor[...] = array
            for launch in launches:
                launch()
            return [tensor.copy() for tensor in tensors[count:]]

        return step


class RtxExecutionContext(ExecutionContext):
    def is_stream_capturable(self, stream):
        return self._is_capturable()


def _array(address, shape, dtype, context):
    dtype = np.dtype(plans.DTYPES[dtype])
    size = math.prod(shape) * dtype.itemsize
    return np.frombuffer(MEMORY.reach(address, size, context) if size else bytearray(), dtype).reshape(shape)


class _Run:
    """It holds no reference to the execution context or the engine: the caller must keep them alive."""

    def __init__(self, owner, steps, captured):
        engine = owner._engine
        self._owner, self._steps, self._captured = weakref.ref(owner), steps, captured
        self._plan, self._context, self.life = owner._plan, engine._context, owner._life
        self._inputs, self._outputs, self._addresses = owner._inputs, owner._inferred[0], owner._addresses
        self._scratch = owner._scratch, engine.device_memory_size_v2

    def __call__(self):
        owner = self._owner()
        if owner is None or (self._captured and owner._inputs != self._inputs):
            raise CudaError(
                "ILLEGAL_ADDRESS", "the execution context was destroyed, or changed since capture"
            )
        poison(MEMORY.reach(*self._scratch, self._context))
        inputs, outputs = (
            {
                name: _array(self._addresses[name], shape, types[name][0], self._context)
                for name, shape in side
            }
            for side, types in (
                (self._inputs.items(), self._plan.inputs),
                (self._outputs.items(), self._plan.outputs),
            )
        )
        results, settings = self._results(inputs), self._context.machine.settings
        shape = next(iter(self._inputs.values()), ())
        is_hit = settings.wrong_at_batch in (None, *shape[:1]) and settings.wrong_at_side in (
            None,
            *shape[2:],
        )
        is_hit &= settings.wrong_with is None or settings.wrong_with in self._plan.traits
        error = settings.wrong_by if is_hit else 0
        if settings.pace is not None:
            self._context.clock += 0.1 * math.prod(settings.pace.get(x, 1) for x in self._plan.traits)
        for name, y in outputs.items():
            if results is None:
                poison(memoryview(y.reshape(-1).view(np.uint8)))
            else:
                assert results[name].shape == y.shape, f"{name} is {results[name].shape}, not {y.shape}"
                y[...] = results[name] + error if error and y.dtype.kind == "f" else results[name]

    def _results(self, inputs):
        """`None` for inputs that were never written, or that mean nothing, such as an index out of range."""
        from trtbuild import VerificationError

        if inputs and all(is_poison(x.reshape(-1).view(np.uint8)) for x in inputs.values()):
            return None
        try:
            with np.errstate(all="ignore"):
                return self._plan.evaluate(inputs, lambda index, arrays: self._steps[index](arrays))
        except VerificationError as error:
            logging.getLogger("simulated").warning("The engine's outputs are undefined: %s", error)
            return None
