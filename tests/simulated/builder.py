"""TensorRT's builder. TensorRT-RTX's real one defines the network for both flavours, and builds what it can."""

import dataclasses
import hashlib
import pickle
from types import SimpleNamespace

import tensorrt_rtx as trt
from tensorrt_rtx_bindings import Builder as RealBuilder
from tensorrt_rtx_bindings import OnnxParser as RealOnnxParser

from tests.simulated import efficient_nms, plans, plugins
from tests.simulated.engines import Cache, report, require_driver, version_of
from tests.simulated.machine import State
from tests.simulated.memory import CudaError
from tests.simulated.streams import Context

PORTABLE = (80, 86, 89, 120, 121)
ONLY_IN_RTX = ("num_compute_capabilities", "set_compute_capability", "get_compute_capability")


class Wrapper:
    """Passes on to a real object whatever it does not define itself."""

    _lacks = ()

    def __init__(self, real, **own):
        vars(self).update(_real=real, **own)

    def __getattr__(self, name):
        if name in self._lacks:
            raise AttributeError(name)
        return getattr(self._real, name)

    def __setattr__(self, name, value):
        getattr(self, name)
        setattr(self if name in vars(self) else self._real, name, value)


class RtxConfig(Wrapper):
    def __init__(self, real):
        super().__init__(real, _profiles=[])

    def add_optimization_profile(self, profile):
        self._profiles.append(profile)
        return self._real.add_optimization_profile(profile)


class Config(RtxConfig):
    _lacks = ONLY_IN_RTX

    def __init__(self, real):
        super().__init__(real)
        vars(self).update(_caches=[None], _level=[trt.HardwareCompatibilityLevel.NONE])

    def __setattr__(self, name, value):
        if name == "hardware_compatibility_level":
            self._level[0] = value
        else:
            super().__setattr__(name, value)

    @property
    def hardware_compatibility_level(self):
        return self._level[0]

    def create_timing_cache(self, serialized_timing_cache):
        return Cache() if bytes(serialized_timing_cache) in (b"", Cache().serialize()) else None

    def set_timing_cache(self, cache, ignore_mismatch):
        self._caches[0] = cache
        return True

    def get_timing_cache(self):
        return self._caches[0]


class BuilderFlags(Wrapper):
    _lacks = ("REQUIRE_USER_ALLOCATION",)


class PluginLayer:
    def __init__(self, inputs, outputs):
        self._inputs, self._outputs = inputs, outputs
        self.name, self.num_inputs, self.num_outputs = "plugin", len(inputs), len(outputs)

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        return self._outputs[index]


class Network(Wrapper):
    """RTX has no plugin layers, so in the real network each output of one is a further input."""

    def __init__(self, real):
        super().__init__(real, _added=[])

    @property
    def num_layers(self):
        return self._real.num_layers + len(self._added)

    def get_layer(self, index):
        """The plugin layers come last, and make those further inputs."""
        if index < self._real.num_layers:
            return self._real.get_layer(index)
        added = self._added[index - self._real.num_layers]
        return SimpleNamespace(
            type=SimpleNamespace(name="PLUGIN_V3"),
            name=added.layer.name,
            num_inputs=len(added.inputs),
            get_input=added.inputs.__getitem__,
            num_outputs=len(added.ends),
            get_output=added.ends.__getitem__,
        )

    def add_plugin_v2(self, inputs, plugin):
        if plugin is None or len(inputs) != 2 or inputs[0].dtype != inputs[1].dtype:
            return None
        shapes = efficient_nms.output_shapes(plugin, *(tuple(x.shape) for x in inputs))
        dtypes = [trt.int32, inputs[0].dtype, inputs[0].dtype, trt.int32]
        return self._add((efficient_nms.NAME, "1", ""), plugin, inputs, shapes, dtypes)

    def add_plugin_v3(self, inputs, shape_inputs, plugin):
        core = plugin.get_capability_interface(trt.PluginCapabilityType.CORE)
        copy = plugin.clone().get_capability_interface(trt.PluginCapabilityType.BUILD)
        shapes = plugins.output_shapes(copy, [tuple(x.shape) for x in inputs])
        dtypes = copy.get_output_data_types([x.dtype for x in inputs])
        assert len(shapes) == len(dtypes) == copy.num_outputs
        key = core.plugin_name, core.plugin_version, core.plugin_namespace
        return self._add(key, copy, inputs, shapes, dtypes)

    def _add(self, key, plugin, inputs, shapes, dtypes):
        names = [f"output {place} of plugin {len(self._added)}" for place in range(len(shapes))]
        ends = list(map(self._real.add_input, names, dtypes, shapes))
        layer = PluginLayer(list(inputs), [self._real.add_identity(end).get_output(0) for end in ends])
        types = [x.dtype.name for x in inputs], [dtype.name for dtype in dtypes]
        stored = plugins.Stored(key, plugin, *types, [tuple(x.shape) for x in inputs])
        self._added.append(
            SimpleNamespace(
                plugin=plugin, layer=layer, names=names, stored=stored, inputs=list(inputs), ends=ends
            )
        )
        return layer


class OnnxParser(RealOnnxParser):
    def __init__(self, network, logger):
        super().__init__(getattr(network, "_real", network), logger)


def describe(network, profiles, flavor, capabilities, gpu=None):
    from trtbuild.builder.reference.network.record import Layer, TensorRecord, read_network

    record, added = read_network(trt, getattr(network, "_real", network)), getattr(network, "_added", [])
    further = [
        Layer(
            kind="PLUGIN",
            name=each.layer.name,
            index=index,
            inputs=tuple(x.name for x in each.layer._inputs),
            outputs=tuple(map(TensorRecord, each.names, each.stored.output_types)),
        )
        for index, each in enumerate(added)
    ]
    inputs = [x for x in record.inputs if not any(x.name in each.names for each in added)]
    sides = ({x.name: (x.dtype, x.shape) for x in side} for side in (inputs, record.outputs))
    plan = plans.Plan(flavor, version_of(flavor), tuple(capabilities), gpu, *sides, profiles)
    plan.network = pickle.dumps(dataclasses.replace(record, layers=(*record.layers, *further)))
    plan.plugins = [dataclasses.replace(each.stored) for each in added]
    if ours := [index for index, stored in enumerate(plan.plugins) if not stored.is_efficient_nms]:
        live = [each.plugin for each in added]
        smallest, largest = (plan.shapes(plan.corner(corner), live)[1] for corner in (0, 2))
        for index in ours:
            stored = plan.plugins[index]
            stored.scratch_size = plugins.configure(live[index], stored, smallest[index], largest[index])
            stored.fields = plugins.serialised_fields(live[index])
    return plan


def _profiles(network, config):
    inputs = map(network.get_input, range(network.num_inputs))
    dynamic = [x.name for x in inputs if -1 in tuple(x.shape)]
    return {
        name: list(map(tuple, shapes))
        for profile in config._profiles[:1]
        for name in dynamic
        if (shapes := profile.get_shape(name))
    }


class RtxBuilder(Wrapper):
    """The plan is the real one."""

    def __init__(self, logger):
        require_driver(logger)
        super().__init__(RealBuilder(logger), _logger=logger)

    def create_builder_config(self):
        return RtxConfig(self._real.create_builder_config())

    def build_serialized_network(self, network, config):
        content = self._real.build_serialized_network(network, config._real)
        if content is not None and State.plans:
            chosen = map(config.get_compute_capability, range(config.num_compute_capabilities))
            capabilities = [int(each.name.removeprefix("SM")) for each in chosen] or PORTABLE
            plan = describe(network, _profiles(network, config), "rtx", capabilities)
            plan.max_aux_streams, plan.level = config.max_aux_streams, config.builder_optimization_level
            plan.allocates = not config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
            plans.save(plans.path_of(State.plans, content), plan)
        return content


class Builder(RtxBuilder):
    """The plan is made up. A network without plugins is also built by RTX, to refuse what a builder would."""

    def __init__(self, logger):
        try:
            context = Context.current()
        except CudaError as error:
            report(logger, f"CUDA initialization failure: {error}")
            raise TypeError("pybind11::init(): factory function returned nullptr") from None
        super().__init__(logger)
        vars(self).update(_context=context)

    def create_network(self, flags=0):
        return Network(self._real.create_network(flags))

    def create_builder_config(self):
        return Config(self._real.create_builder_config())

    def build_serialized_network(self, network, config):
        if not network._added and self._real.build_serialized_network(network._real, config._real) is None:
            return None
        gpu = self._context.kind if config.hardware_compatibility_level.name == "NONE" else None
        try:
            plan = describe(network, _profiles(network, config), "tensorrt", [self._context.capability], gpu)
        except ValueError as error:
            return report(self._logger, str(error))
        plan.max_aux_streams, plan.level = config.max_aux_streams, config.builder_optimization_level
        content = (b"simulated plan " + hashlib.sha256(pickle.dumps(plan)).digest()).ljust(len(plan.network))
        plans.save(plans.path_of(State.plans, content), plan)
        return memoryview(content)
