"""What a plan means. A plan is opaque, so its network is kept beside it, under its hash."""

import functools
import hashlib
import pickle
from dataclasses import dataclass, field

import numpy as np

from tests.simulated import efficient_nms, evaluator, plugins
from tests.simulated.machine import State, write_atomically

DTYPES = {
    "FLOAT": "float32", "HALF": "float16", "INT64": "int64", "INT32": "int32", "INT8": "int8", "UINT8": "uint8",
    "BOOL": "bool",
}  # fmt: skip


@dataclass
class Plan:
    flavor: str
    version: str
    capabilities: tuple
    gpu: str | None
    """The one kind of GPU that it suits, if it does not suit all of its capability."""
    inputs: dict
    outputs: dict
    """By name, a dtype and a shape."""
    profiles: dict
    """By dynamic input, its smallest, opt and largest shape."""
    plugins: list = field(default_factory=list)
    network: bytes = b""
    """A pickled `NetworkRecord`."""
    max_aux_streams: int = -1
    """As the builder had it: -1 sets no limit."""
    allocates: bool = False
    """While it runs, as TensorRT-RTX does unless it was built with `REQUIRE_USER_ALLOCATION`."""
    level: int = 3
    """The builder's optimisation level."""

    @property
    def traits(self):
        """Its kinds of layer and of activation, as "QUANTIZE" and "TANH", and "level 3" and "streams -1"."""
        kinds = {x for layer in self._record.layers for x in (layer.kind, getattr(layer, "type", None))}
        return {*kinds, f"level {self.level}", f"streams {self.max_aux_streams}"}

    def corner(self, index):
        return {name: self.profiles.get(name, [shape] * 3)[index] for name, (_, shape) in self.inputs.items()}

    def evaluate(self, inputs, run_plugin):
        """`run_plugin(index, arrays)` gives the outputs of a layer that is one of our plugins."""
        if python := State.machine and State.machine.settings.evaluator:
            return evaluator.evaluate(python, self.network, inputs)
        import torch  # late, so that an idle device can show that the runtime needs none

        from trtbuild.builder.reference.network.readback import ReadBack

        def plugin_layer(layer, *tensors):
            return [torch.from_numpy(y) for y in run_plugin(layer.index, [x.numpy() for x in tensors])]

        return ReadBack(self._record, extra_layers={"PLUGIN": plugin_layer}).infer(inputs)

    def shapes(self, input_shapes, live_plugins):
        """The outputs' shapes, and each plugin's inputs'. Those of a dynamic network come from running it."""
        of_plugins = [stored.input_shapes for stored in self.plugins]
        if not self.profiles:
            return {name: shape for name, (_, shape) in self.outputs.items()}, of_plugins

        def zeros(index, arrays):
            of_plugins[index] = shapes = [x.shape for x in arrays]
            if self.plugins[index].is_efficient_nms:
                return list(map(np.zeros, efficient_nms.output_shapes(live_plugins[index], *shapes)))
            return list(map(np.zeros, plugins.output_shapes(live_plugins[index], shapes)))

        inputs = {
            name: np.zeros(input_shapes[name], DTYPES[dtype]) for name, (dtype, _) in self.inputs.items()
        }
        return {name: y.shape for name, y in self.evaluate(inputs, zeros).items()}, of_plugins

    @functools.cached_property
    def _record(self):
        return pickle.loads(self.network)

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "_record"}


def path_of(folder, content):
    return folder / hashlib.sha256(content).hexdigest()


def save(path, value):
    write_atomically(path, pickle.dumps(value))


def load(path):
    return pickle.loads(path.read_bytes()) if path.exists() else None
