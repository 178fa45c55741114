"""Import these from `tests.support.kernel_cases`."""

from tests.support.kernel_cases import as_strided, cases, running_mean

__all__ = ["as_strided", "cases", "running_mean"]
