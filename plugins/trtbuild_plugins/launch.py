"""What an operator asks of the GPU, as plain data."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

THREADS = 256
WORKSPACE = -1
ITEM_SIZES = {"float32": 4, "float16": 2}
_FEW_VECTORS = 1 << 14
_KERNELS = Path(__file__).with_name("kernels")


@dataclass(frozen=True)
class Kernel:
    """A `.cu` file whose entry point is `run`, and the macros that specialise it."""

    name: str
    defines: tuple[tuple[str, str], ...]
    headers: tuple[str, ...] = ("common",)

    def source(self) -> str:
        macros = "".join(f"#define {name} {value}\n" for name, value in self.defines)
        files = [*(f"{header}.cuh" for header in self.headers), f"{self.name}.cu"]
        return macros + "".join((_KERNELS / name).read_text() for name in files)


def kernel(name: str, dtype: str, width: int, **defines: int) -> Kernel:
    macros = {"T": "float" if dtype == "float32" else "Half", "V": str(width)}
    return Kernel(name, (*macros.items(), *((key, str(int(value))) for key, value in defines.items())))


@dataclass(frozen=True)
class Launch:
    """The kernel's one argument is a struct of pointers, then 32-bit numbers."""

    kernel: Kernel
    blocks: int
    buffers: tuple[int, ...]
    """Positions in the inputs followed by the outputs, or `WORKSPACE`."""
    numbers: tuple[int, ...]

    def argument(self, addresses: Sequence[int]) -> bytes:
        layout = f"<{len(self.buffers)}Q{len(self.numbers)}I{len(self.numbers) % 2 * 4}x"
        return struct.pack(
            layout, *(addresses[i] for i in self.buffers), *(n & 0xFFFFFFFF for n in self.numbers)
        )


@dataclass(frozen=True)
class Fill:
    """Set the first `size` bytes of a buffer."""

    buffer: int
    size: int
    byte: int


Step = Launch | Fill


def workspace_size(steps: Sequence[Step]) -> int:
    return max(
        (step.size for step in steps if isinstance(step, Fill) and step.buffer == WORKSPACE), default=0
    )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def vector_width(dtype: str, *counts: int) -> int:
    """The most elements, up to 16 bytes, that divide every one of `counts`."""
    width = 16 // ITEM_SIZES[dtype]
    while any(count % width for count in counts):
        width //= 2
    return width


def items_per_thread(dtype: str, width: int, count: int) -> int:
    """Enough loads in flight to fill the memory bus, once `count` vectors are enough to fill the GPU."""
    return 1 if count < _FEW_VECTORS else 2 if width * ITEM_SIZES[dtype] == 16 else 4


def divisor(value: int) -> tuple[int, int, int]:
    """The kernels' `Divisor` (Granlund and Montgomery's method)."""
    shift = (value - 1).bit_length()
    return value, (1 << 32) * ((1 << shift) - value) // value + 1, shift
