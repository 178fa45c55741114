"""The errors that trtbuild raises on purpose. Each message names the cause and, if there is one, the fix."""

from collections.abc import Iterable


class TrtbuildError(Exception):
    """Base of every error below."""


class InputError(TrtbuildError, ValueError):
    """The caller's weights, options, images, tensors or bundle cannot be used."""


class LimitError(InputError):
    """An input is larger than a stated limit."""


class BuildError(TrtbuildError):
    """TensorRT is missing, or refused the network."""


class VerificationError(BuildError):
    """The build disagrees with the FP32 reference."""


class DeviceError(TrtbuildError):
    """The GPU is missing or failed, or cannot load the plan."""


def listed(heading: str, problems: Iterable[str], most: int | None = None) -> str:
    """One message that reports every problem at once, or the first `most` and a count of the others."""
    lines = list(problems)
    if most is not None and len(lines) > most:
        lines[most:] = [f"and {len(lines) - most} more"]
    return "\n  - ".join([f"{heading}:", *lines])
