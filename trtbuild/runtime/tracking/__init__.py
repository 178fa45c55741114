"""The same id for an object in every frame."""

from trtbuild.runtime.tracking.tracker import Tracker

__all__ = ["Tracker"]
