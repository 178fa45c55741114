"""Build a bundle again, with the options that it was given as the starting point."""

from trtbuild.builder.frontends.resolve import ImageModel, resolve_images, resolve_tensors
from trtbuild.builder.frontends.source import Source
from trtbuild.builder.ops import load_graph
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.options import BuildOptions, Rebuild, Replaces
from trtbuild.core.errors import InputError


def from_stored_graph(manifest: Manifest, content: bytes, options: BuildOptions) -> Source:
    graph, old, preprocess = load_graph(content), manifest.options, manifest.letterbox
    if preprocess is None:
        return resolve_tensors(graph, options, manifest.batched_inputs)
    model = ImageModel(
        manifest.task,
        preprocess.stride,
        preprocess.size,
        preprocess.scaling(),
        manifest.names,
        old.family,
        manifest.assumptions,
        manifest.defaults,
    )
    return resolve_images(graph, model, options)


def inherit(manifest: Manifest, options: BuildOptions) -> BuildOptions:
    """The options that the bundle was given, overridden by the new ones."""
    given, replaces = options.given(), BuildOptions.marks(Replaces)
    dropped = [*manifest.unknown_options, *_crossed_bounds(manifest.options, options)]
    dropped += [name for key in given for name in replaces.get(key, ())]
    for name, rule in BuildOptions.marks(Rebuild).items():
        if rule is Rebuild.FORGETS:
            dropped.append(name)
        elif name == "head" and manifest.is_onnx:
            continue  # it only says how to read the outputs
        elif name in given and getattr(options, name) != getattr(manifest.options, name):
            raise InputError(f"A bundle's topology is fixed. To change {name}, build from the weights again.")
    if given.get("precision") in ("fp32", "fp16"):
        dropped.append("min_agreement")
    inherited = {name: value for name, value in manifest.requested.items() if name not in dropped}
    # The ONNX route would take today's defaults, and a rebuild must answer as its original does.
    if manifest.is_onnx and given.get("head", "auto") in ("auto", manifest.head_format):
        inherited = manifest.defaults | inherited
    return BuildOptions.parse(inherited | given)


def _crossed_bounds(old: BuildOptions, new: BuildOptions) -> list[str]:
    """An old end of the range of sizes does not outlive a new end that passes it."""
    low, high = new.min_size or old.min_size, new.max_size or old.max_size
    crossed = low and high and (low[0] > high[0] or low[1] > high[1])
    return ["min_size", "max_size"] if crossed else []
