"""Import these from `tests.support.load`."""

from tests.support.load import post

__all__ = ["post"]
