"""The devices that a server runs on, and a bundle's session on each."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from trtbuild.core.bundle.files import Bundle
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.errors import DeviceError
from trtbuild.core.images.placement import padded_sizes
from trtbuild.core.tasks import gives_results
from trtbuild.model import open_runner
from trtbuild.runtime.device.gpu import Gpu
from trtbuild.runtime.device.jpeg import jpeg_decoder
from trtbuild.runtime.session import Session
from trtbuild.runtime.tensorrt.flavors import check_loadable

_USUAL_IMAGES = ((1080, 1920), (480, 640))


class Devices:
    """Some GPUs or, with none, the CPU."""

    def __init__(self, gpus: Sequence[Gpu], *, gpu_jpeg: bool) -> None:
        self._gpus = gpus
        self._jpeg = {gpu: jpeg_decoder(gpu) for gpu in gpus if gpu_jpeg}

    def load(self, bundle: Bundle) -> list[Session]:
        """A session on each GPU that the plan was built for. It is warmed up for the usual inputs."""
        manifest, sessions = bundle.manifest, []
        fitting = [gpu for gpu in self._gpus if gpu.target in manifest.targets] or self._gpus[:1]
        devices: list[Gpu | None] = [*fitting] or [None]
        with ExitStack() as on_failure:
            for gpu in devices:
                runner = on_failure.enter_context(closing(open_runner(bundle, gpu, jpeg=self._jpeg.get)))
                runner.warm_up_infer()
                if manifest.letterbox and gives_results(manifest):
                    runner.warm_up(manifest.letterbox)
                    for size in padded_sizes(manifest.letterbox, _USUAL_IMAGES * bool(manifest.options.rect)):
                        runner.warm_up(manifest.letterbox.at(size), [1])
                sessions.append(Session(runner))
            on_failure.pop_all()
        return sessions


def plan_fit(manifest: Manifest, gpus: Sequence[Gpu]) -> tuple[int, int, int]:
    """Highest for a plan that loads here, then for one for this kind of GPU, whose fault loading will name."""
    own = [gpu for gpu in gpus if gpu.target in manifest.targets]
    with suppress(DeviceError):
        for gpu in own:
            check_loadable(manifest, gpu)
        return len(own), len(own), -len(manifest.targets) * bool(own)
    return 0, len(own), 0
