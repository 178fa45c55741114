"""A source from a bundle, with the options that it was given as the starting point."""

from trtbuild.bundle.manifest import Manifest
from trtbuild.bundle.options import BuildOptions
from trtbuild.errors import InputError
from trtbuild.frontends.resolve import Source, resolve_pictures, resolve_tensors
from trtbuild.ops import load_graph

# A rebuild keeps the options that describe the model, not those that describe the machine.
_NOT_INHERITED = ("flavor", "target", "verify")
_FIXED = ("family", "head", "inputs", "outputs")
_DEPENDENT_OPTIONS = {
    "size": ("min_size", "max_size", "shapes"),
    "min_size": ("size",),
    "max_size": ("size",),
    "shapes": ("size", "min_size", "max_size"),
    "max_batch": ("opt_batch",),
    "patches": ("patch_layers",),
}


def from_bundle(manifest: Manifest, graph: bytes, options: BuildOptions) -> Source:
    options = inherit(manifest, options)
    if manifest.letterbox is None:
        return resolve_tensors(load_graph(graph), options, manifest.batched_inputs)
    defaults = {"size": manifest.options.size, "names": manifest.names, "family": manifest.options.family}
    return resolve_pictures(
        load_graph(graph), manifest.letterbox.stride, options, defaults, manifest.assumptions
    )


def inherit(manifest: Manifest, options: BuildOptions) -> BuildOptions:
    """The options that the bundle was given, overridden by the new ones."""
    given = options.given()
    for name in _FIXED:
        if name in given and getattr(options, name) != getattr(manifest.options, name):
            raise InputError(f"A bundle's topology is fixed. To change {name}, build from the weights again.")
    dropped = [*_NOT_INHERITED, *manifest.unknown_options]
    dropped += [name for key in given for name in _DEPENDENT_OPTIONS.get(key, ())]
    dropped += _crossed_bounds(manifest.options, options)
    if given.get("precision") in ("fp32", "fp16"):
        dropped.append("min_agreement")
    inherited = {name: value for name, value in manifest.requested.items() if name not in dropped}
    return BuildOptions.parse(inherited | given)


def _crossed_bounds(old: BuildOptions, new: BuildOptions) -> list[str]:
    """An old end of the range of sizes does not outlive a new end that passes it."""
    low, high = new.min_size or old.min_size, new.max_size or old.max_size
    crossed = low and high and (low[0] > high[0] or low[1] > high[1])
    return ["min_size", "max_size"] if crossed else []
