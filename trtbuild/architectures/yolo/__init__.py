"""Module tree to graph, for Ultralytics' architectures."""

from trtbuild.architectures.yolo.network import Yolo, assemble

__all__ = ["Yolo", "assemble"]
