"""Device and pinned memory: pieces of one range of host addresses, none of which is ever handed out twice."""

import bisect
import ctypes
import mmap
from dataclasses import dataclass

from tests.simulated.lock import LOCK

POISON = bytes([0x7F, 0x7E, 0xC1, 0x7F])  # NaN in FP32 and in FP16, and in no image
RANGE_BYTES, GRANULE = 1 << 37, 256
_NO_RESERVE = 0x4000


class CudaError(Exception):
    """`status` is a `CUresult`'s name without its prefix."""

    def __init__(self, status, detail=""):
        super().__init__(f"{status}: {detail}")
        self.status = status


@dataclass(frozen=True)
class Block:
    address: int
    size: int
    context: object
    pinned: bool


def _reserve(size):
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    return pages, ctypes.addressof(ctypes.c_char.from_buffer(pages))


def view(address, size):
    return memoryview((ctypes.c_uint8 * size).from_address(address)).cast("B")


def _poison_bytes(size):
    return memoryview(POISON * (size // len(POISON) + 1))[:size]


def poison(memory):
    memory[:] = _poison_bytes(len(memory))


def is_poison(memory):
    return bytes(memory[:4]) == POISON and bytes(memory) == bytes(_poison_bytes(len(memory)))


class Memory:
    def __init__(self):
        self._pages, self.base = _reserve(RANGE_BYTES)
        # For kernels, two bytes for each granule: who owns it, times 512, plus how many of its bytes are in use.
        self._map_pages, self.map_address = _reserve(RANGE_BYTES // GRANULE * 2)
        self._map = memoryview(self._map_pages).cast("H")
        self._next, self._starts, self.blocks = self.base + mmap.PAGESIZE, [], {}

    def allocate(self, size, context, *, pinned=False, poisoned=True):
        if self._next + size >= self.base + RANGE_BYTES:
            raise CudaError("OUT_OF_MEMORY", "the simulation has used up its addresses")
        address, self._next = self._next, self._next + size + -size % mmap.PAGESIZE + mmap.PAGESIZE
        block = Block(address, size, context, pinned)
        self.blocks[block.address] = block
        bisect.insort(self._starts, block.address)
        owner = 0 if pinned else (context.index + 1) * 512
        first, (whole, rest) = (block.address - self.base) // GRANULE, divmod(size, GRANULE)
        self._map_pages[2 * first : 2 * (first + whole)] = (owner + GRANULE).to_bytes(2, "little") * whole
        self._map[first + whole] = owner + rest
        if poisoned:
            poison(view(block.address, size))
        return block

    def free(self, block):
        self._starts.remove(block.address)
        del self.blocks[block.address]
        first, granules = (block.address - self.base) // GRANULE, block.size // GRANULE + 1
        self._map_pages[2 * first : 2 * (first + granules)] = bytes(2 * granules)
        self._pages.madvise(mmap.MADV_DONTNEED, block.address - self.base, block.size)
        if block.pinned:  # the host could still read it. The device cannot: that is a fault.
            poison(view(block.address, min(block.size, 1 << 16)))

    def find(self, address, size, status="ILLEGAL_ADDRESS"):
        """The live block that holds all of these bytes."""
        with LOCK:
            place = bisect.bisect(self._starts, address) - 1
            block = self.blocks[self._starts[place]] if place >= 0 else None
        if block is None or address + size > block.address + block.size:
            raise CudaError(status, f"{size} bytes at {address:#x} are not inside a live block")
        return block

    def reach(self, address, size, context):
        """The bytes, for work that runs on `context`'s GPU."""
        block = self.find(address, size)
        if not block.pinned and block.context.index != context.index:
            raise CudaError("ILLEGAL_ADDRESS", f"{address:#x} is on another GPU")
        return view(address, size)

    def is_pageable(self, address):
        return not self.base <= address < self.base + RANGE_BYTES


MEMORY = Memory()
