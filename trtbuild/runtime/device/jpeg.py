"""Decode JPEG straight into GPU memory, with nvJPEG."""

import io
import logging
from concurrent.futures import Future
from contextlib import suppress

from PIL import ExifTags, Image

from trtbuild.core.errors import DeviceError
from trtbuild.runtime.batching import Batcher, Job
from trtbuild.runtime.device.buffers import BlockPool, DriverAllocator
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.device.images import MOST_IDLE_BYTES, DeviceImage, upright_view
from trtbuild.runtime.device.nvjpeg import HARDWARE, SOFTWARE, Backend, Jpeg, load_library

_HARDWARE_SLOTS, _HARDWARE_BATCH = 2, 32
_log = logging.getLogger("trtbuild.runtime")


class JpegDecoder:
    """Files that wait for the GPU's hardware decoder go to it as one batch.

    Where there is none, or it refuses a file, Huffman decoding runs on a core. A batch would only put that on one
    core, so then each calling thread decodes its own file.
    """

    def __init__(self, gpu: Gpu) -> None:
        library = load_library()
        self._gpu, self._software = gpu, Backend(gpu, library, SOFTWARE)
        self._blocks = BlockPool(DriverAllocator(gpu), MOST_IDLE_BYTES)
        self.hardware: Batcher | None = None
        """The self-check drops it if it is wrong."""
        with suppress(DeviceError):  # most GPUs have none
            self.hardware = Batcher(
                Backend(gpu, library, HARDWARE).decode_batch, _HARDWARE_SLOTS, _HARDWARE_BATCH
            )

    def decode(self, content: bytes, max_pixels: int) -> DeviceImage | None:
        """`None` leaves the image to the CPU's decoder, which handles the rest and names what is wrong."""
        # nvJPEG would take a truncated file without a word.
        if not content.startswith(b"\xff\xd8") or not content.endswith(b"\xff\xd9"):
            return None
        try:
            with Image.open(io.BytesIO(content), formats=["JPEG"]) as header:
                (width, height), mode = header.size, header.mode
                orientation = int(header.getexif().get(ExifTags.Base.Orientation, 1))
        except Exception:
            return None
        if mode not in ("RGB", "L") or width * height > max_pixels:
            return None
        with self._gpu.current():
            # The buffer's size must not rest on another parser.
            if self._software.size(content) != (height, width):
                return None
            block = self._blocks.device(3 * width * height)
        jpeg = Jpeg(content, block.address, width)
        if not (self._in_hardware(jpeg) or self._software.decode(jpeg)):
            return None
        return DeviceImage(self._gpu, block, upright_view(height, width, orientation))

    def _in_hardware(self, jpeg: Jpeg) -> bool:
        if (hardware := self.hardware) is None:
            return False
        done: Future[object] = Future()
        hardware.submit(Job(None, jpeg, 1, done.set_result, done.cancelled))
        return done.result() is True


def jpeg_decoder(gpu: Gpu) -> JpegDecoder | None:
    try:
        return JpegDecoder(gpu)
    except DeviceError as error:
        _log.warning("JPEG will be decoded on the CPU. %s", error)
        return None
