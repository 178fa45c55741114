"""The devices that a server runs on, and a bundle's replica on each."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from trtbuild.core.bundle.files import Bundle
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.errors import DeviceError
from trtbuild.model import check_loadable, open_pipeline
from trtbuild.runtime.batcher import Batcher
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.device.jpeg import jpeg_decoder
from trtbuild.runtime.gpu_pipeline import GpuPipeline
from trtbuild.runtime.pipeline import Pipeline


class Replica(NamedTuple):
    pipeline: Pipeline
    batcher: Batcher

    def close(self) -> None:
        """Blocks until what is waiting has run."""
        self.batcher.close()
        self.pipeline.close()


class Devices:
    """Some GPUs or, with none, the CPU."""

    def __init__(self, gpus: Sequence[Gpu], *, gpu_jpeg: bool) -> None:
        self._gpus = gpus
        self._jpeg = {gpu: jpeg_decoder(gpu) for gpu in gpus if gpu_jpeg}

    def load(self, bundle: Bundle) -> list[Replica]:
        """A warm replica on each GPU that the plan was built for."""
        fitting = [gpu for gpu in self._gpus if gpu.target in bundle.manifest.targets] or self._gpus[:1]
        devices: list[Gpu | None] = [*fitting] or [None]
        replicas = []
        with ExitStack() as on_failure:
            for gpu in devices:
                pipeline = on_failure.enter_context(closing(open_pipeline(bundle, gpu, jpeg=self._jpeg.get)))
                if isinstance(pipeline, GpuPipeline):
                    pipeline.warm_up_infer()
                replicas.append(
                    Replica(pipeline, on_failure.enter_context(closing(pipeline.start_batching())))
                )
            on_failure.pop_all()
        return replicas


def plan_fit(manifest: Manifest, gpus: Sequence[Gpu]) -> tuple[int, int, int]:
    """Highest for a plan that loads here, then for one for this kind of GPU, whose fault loading will name."""
    own = [gpu for gpu in gpus if gpu.target in manifest.targets]
    with suppress(DeviceError):
        for gpu in own:
            check_loadable(manifest, gpu)
        return len(own), len(own), -len(manifest.targets) * bool(own)
    return 0, len(own), 0
