"""Text for a terminal or a log. Class and file names come from users, so their control characters are escaped."""

import re
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trtbuild.core.bundle.manifest import Manifest

# With Unicode's line breaks, and the marks that reorder what follows them.
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Escape control characters, so that a class or file name cannot drive the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: object) -> str:
    """For a class or file name, or a message with one in it, which must not start a line of its own."""
    return plain(str(text)).replace("\n", "\\n")


def say(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a name that the terminal lacks is escaped, as it is on stderr
    print(plain(text).encode(encoding, "backslashreplace").decode(encoding))


def tell(text: str) -> None:
    print(plain(text), file=sys.stderr)


def describe_device(device: str, manifest: "Manifest | None" = None) -> str:
    """With no manifest, for a server, whose models may be of any kind."""
    if manifest is None:
        on_cpu = "cpu (the reference executor or ONNX Runtime, not the TensorRT engine)"
        return on_cpu if device == "cpu" else device
    precision = manifest.options.precision.upper()
    if device != "cpu":
        return f"{device} (the {precision} TensorRT engine)"
    if manifest.is_onnx:
        return "cpu (ONNX Runtime on the stored model, not the TensorRT engine)"
    if manifest.options.is_quantized:
        return f"cpu (the reference executor simulating {precision}, not the TensorRT engine)"
    return "cpu (the FP32 reference executor, not the TensorRT engine)"
