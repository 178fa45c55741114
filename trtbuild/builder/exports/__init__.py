"""Bundles in the forms that other runtimes load."""

from trtbuild.builder.exports.deepstream import DeepStream
from trtbuild.builder.exports.export import Export
from trtbuild.builder.exports.ultralytics import Ultralytics

EXPORTS: dict[str, Export] = {export.name: export for export in (Ultralytics(), DeepStream())}
"""Those that may need a plan of their own. Triton takes a bundle's plan as it is."""
