"""Module tree to graph, for Ultralytics' architectures."""

from trtbuild.builder.architectures.yolo.network import Yolo, assemble

__all__ = ["Yolo", "assemble"]
