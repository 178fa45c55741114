"""`load`: a bundle, ready to run."""

import functools
import io
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, Literal, Self

import numpy as np

from trtbuild.core.aliases import explains_aliases, explains_attributes
from trtbuild.core.bundle.files import Bundle
from trtbuild.core.errors import InputError
from trtbuild.core.images.decode import ImageInput
from trtbuild.core.install import require_full_install
from trtbuild.core.tasks.results import Result
from trtbuild.runtime.device.gpu import Gpu, select_gpu
from trtbuild.runtime.device.images import device_images
from trtbuild.runtime.device.jpeg import JpegDecoder, jpeg_decoder
from trtbuild.runtime.onnx import require_onnx
from trtbuild.runtime.request import Request
from trtbuild.runtime.runner import Runner
from trtbuild.runtime.secondary import Secondary
from trtbuild.runtime.selfcheck.check import checked_runner
from trtbuild.runtime.session import Session
from trtbuild.runtime.streaming import Streams
from trtbuild.runtime.tensorrt.flavors import check_loadable
from trtbuild.runtime.tensorrt.runner import TensorRtRunner
from trtbuild.runtime.tensors import TensorLike, cuda_interface
from trtbuild.runtime.video.sources import RECONNECT_SECONDS, sources_of


@explains_attributes(
    names="model.manifest.names",
    task="model.manifest.task",
    track="model.stream(source, track=True), whose source may be a generator of frames",
    val="the command `trtbuild eval`",
)
class Model:
    """Made by `load`. Safe to share between threads."""

    def __init__(self, runner: Runner) -> None:
        self.manifest = runner.manifest
        self.device = runner.device
        """`cuda:N` is the TensorRT engine, and `cpu` the reference executor, or ONNX Runtime for ONNX."""
        self._session, self._closed = Session(runner), False

    @explains_aliases
    def predict(
        self,
        images: ImageInput | Iterable[ImageInput],
        *,
        size: Any = None,
        conf: float | None = None,
        iou: float | None = None,
        max_det: int | None = None,
        classes: Iterable[int | str] | int | str | None = None,
        agnostic: bool | None = None,
        multi_label: bool | None = None,
        tile: Any = None,
        overlap: float | None = None,
        channels: Literal["rgb", "bgr"] = "rgb",
        secondary: "Model | None" = None,
        secondary_classes: Iterable[int | str] | int | str | None = None,
    ) -> list[Result]:
        """One result for each image: a path, a file's bytes, or an array on the host or the GPU.

        `channels` is the order in arrays: OpenCV's are `bgr`.
        `size` is for dynamic engines. The thresholds default to the built ones. `classes` are names or labels.
        `tile` also runs each image as tiles of that size, which repeat the share `overlap` (0.2) of each other.
        `secondary` is a model to run on the crop of each detection, or of those in `secondary_classes`.
        """
        is_usual = (
            size is conf is iou is max_det is classes is agnostic is multi_label is tile is overlap is None
        )
        if is_usual and channels == "rgb":
            request = self._usual_request
        else:
            wanted: dict[str, Any] = {"conf": conf, "iou": iou, "max_det": max_det, "classes": classes}
            wanted |= {"agnostic": agnostic, "multi_label": multi_label}
            request = Request.of(self.manifest, size, tile, overlap, channels, **wanted)
        if secondary is not None or secondary_classes is not None:
            request = self._with_secondary(request, secondary, secondary_classes)
        return self._open_session().predict(_each(images), request)

    @explains_aliases
    def stream(
        self,
        source: Any,
        *,
        track: bool = False,
        with_frames: bool = False,
        reconnect: float = RECONNECT_SECONDS,
        size: Any = None,
        conf: float | None = None,
        iou: float | None = None,
        max_det: int | None = None,
        classes: Iterable[int | str] | int | str | None = None,
        agnostic: bool | None = None,
        multi_label: bool | None = None,
        tile: Any = None,
        overlap: float | None = None,
        channels: Literal["rgb", "bgr"] = "rgb",
        secondary: "Model | None" = None,
        secondary_classes: Iterable[int | str] | int | str | None = None,
    ) -> Generator[Any, None, None]:
        """A `Result` for each frame of a video file, a URL, a camera's number or an iterable of images.

        A list or dict of those runs them together. `with_frames` gives pairs of a result and its RGB frame.
        A live source that fails is tried again for `reconnect` seconds. The other keywords are `predict`'s.
        """
        wanted: dict[str, Any] = {"conf": conf, "iou": iou, "max_det": max_det, "classes": classes}
        wanted |= {"agnostic": agnostic, "multi_label": multi_label}
        session, request = (
            self._open_session(),
            Request.of(self.manifest, size, tile, overlap, channels, track, **wanted),
        )
        request = self._with_secondary(request, secondary, secondary_classes)
        return Streams(session, request, sources_of(source, reconnect)).results(with_frames)

    def infer(self, inputs: Mapping[str, TensorLike], *, on_device: bool = False) -> dict[str, Any]:
        """Run the engine on tensors by name: numpy, or anything with `__cuda_array_interface__`.

        The outputs are numpy arrays or, with `on_device`, stay on the GPU and have that interface too.
        """
        return self._open_session().infer(inputs, on_device)

    def close(self) -> None:
        """Free the GPU's memory."""
        self._closed = True
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def _usual_request(self) -> Request:
        return Request.of(self.manifest)

    def _with_secondary(self, request: Request, model: "Model | None", classes: Any) -> Request:
        if not isinstance(model, Model | None):
            raise InputError(f"secondary is a {type(model).__name__}. Give a model from trtbuild.load.")
        sessions = [model._open_session()] if model else []
        return request._replace(secondary=Secondary.of(self.manifest, sessions, classes))

    def _open_session(self) -> Session:
        if self._closed:
            raise InputError("The model is closed. Load it again.")
        return self._session


def _each(images: Any) -> Iterable[Any]:
    if isinstance(images, np.ndarray):
        return [images] if images.ndim < 4 else list(images)
    if cuda_interface(images):
        return device_images(images)
    is_one = isinstance(images, (str, bytes, bytearray, memoryview, os.PathLike, io.IOBase))
    return [images] if is_one or not isinstance(images, Iterable) else images


@explains_aliases
def load(bundle: Bundle | str | os.PathLike[str], device: str = "auto", *, buffers: str = "auto") -> Model:
    """Load a bundle, or its folder or zip.

    `device` is auto, cuda, cuda:N or cpu; auto is the CPU only where there is no NVIDIA driver.
    `buffers` is who allocates GPU memory: auto, which is the CUDA driver, torch or pycuda.
    On a GPU the model checks itself, and raises `DeviceError` if its answers are wrong.
    """
    gpu = select_gpu(device)
    if not isinstance(bundle, Bundle):
        bundle = Bundle.open(bundle)
    return Model(open_runner(bundle, gpu, buffers))


def open_runner(
    bundle: Bundle,
    gpu: Gpu | None,
    buffers: str = "auto",
    jpeg: Callable[[Gpu], JpegDecoder | None] = jpeg_decoder,
) -> Runner:
    """Each of the three imports only its own library: TensorRT, ONNX Runtime or torch."""
    if gpu is not None:
        check_loadable(bundle.manifest, gpu)
        return checked_runner(bundle, functools.partial(TensorRtRunner, bundle, gpu, buffers, jpeg))
    if bundle.manifest.is_onnx:
        require_onnx()
        from trtbuild.runtime.onnx.runner import onnx_runner

        if not (found := bundle.manifest.quantization):
            return onnx_runner(bundle)
        require_full_install("Simulating an 8-bit bundle on the CPU")
        from trtbuild.builder.frontends.onnx.qdq import Quantizer

        format = bundle.manifest.options.precision
        return onnx_runner(bundle, lambda model: Quantizer(model, format).quantized(found.scales))
    require_full_install("Running this bundle on the CPU")
    from trtbuild.builder.reference.runner import reference_runner

    return reference_runner(bundle)
