"""Send test images the way that users' images go, and compare what each stage left on the GPU with the CPU's work.

Each stage is judged on the input that it really got, so a fault is found where it starts, and needs no stored answer.
"""

import io
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import PIL.Image

from trtbuild.core.bundle.head import HEAD_TENSORS
from trtbuild.core.errors import DeviceError
from trtbuild.core.images.decode import open_image
from trtbuild.core.images.image import HostImage, Image, Window
from trtbuild.core.images.masks import CUTS, Cut, cut_mask
from trtbuild.core.images.placement import Placement
from trtbuild.core.images.preprocessing import input_batch
from trtbuild.core.images.upsampling import RESTORED, map_taps, scaled
from trtbuild.core.tasks import task_for
from trtbuild.core.tasks.maps import planes
from trtbuild.core.tasks.thresholds import Thresholds
from trtbuild.runtime.device.yuv import BT709, YuvFormat
from trtbuild.runtime.runner import ImageJob
from trtbuild.runtime.selection.cpu import select
from trtbuild.runtime.selection.rows import kernel_head
from trtbuild.runtime.selfcheck.compare import Comparison, Outputs, describe_failure, failures
from trtbuild.runtime.selfcheck.frames import yuv_noise
from trtbuild.runtime.selfcheck.heads import with_selection
from trtbuild.runtime.selfcheck.probes import Probe, compare_probes, image_input, probe_canvas
from trtbuild.runtime.tensorrt.masks import PROTOTYPES
from trtbuild.runtime.tensorrt.runner import TensorRtRunner
from trtbuild.runtime.tensorrt.slot import Binding, ExecutionSlot

# In grey levels. Builds of OpenCV round differently by one, and right JPEG decoders by a few.
_PREPROCESSING_ERROR, _DECODER_ERROR, _MEAN_DECODER_ERROR = 1.5, 8, 1
_COORDINATE_ERROR, _SCORE_ERROR = 0.01, 1e-4
_MAP_SAMPLES = 100
_IOU_NUDGES = (0, *(sign * 10.0**-digits for digits in (6, 5, 4, 3) for sign in (1, -1)))
"""Rounding may tip an overlap that lies right at the threshold."""
_JPEGS: dict[str, tuple[str, dict[str, Any]]] = {
    "4:2:0": ("RGB", {"subsampling": 2}),
    "4:2:2": ("RGB", {"subsampling": 1}),
    "progressive 4:4:4": ("RGB", {"subsampling": 0, "progressive": True}),
    "grey": ("L", {}),
}
_log = logging.getLogger("trtbuild.selfcheck")


class StageError(Exception):
    def __init__(self, stage: str, faults: Sequence[str], advice: str = "") -> None:
        self.stage, self.faults, self.advice = stage, faults, advice


@dataclass(frozen=True)
class _Case:
    what: str
    image: Image
    at: Placement
    expected: Any
    """Its row of the engine's input."""
    probe: Probe | None = None


def check_stages(runner: TensorRtRunner, probes: Sequence[Probe], arithmetic: str, graphs: bool) -> None:
    """Raises `StageError` for the first that is wrong. A wrong JPEG decoder is only turned off."""
    check = _StageCheck(runner, arithmetic)
    cases = [*map(check.probe_case, probes), *check.cases()]
    runner.engine.on_a_slot(check.run, cases, graphs)


class _StageCheck:
    def __init__(self, runner: TensorRtRunner, arithmetic: str) -> None:
        assert runner.manifest.letterbox
        self._runner, self._manifest, self._preprocess = runner, runner.manifest, runner.manifest.letterbox
        self._arithmetic, self._selects = arithmetic, runner.manifest.head_outputs is not None
        self._random = np.random.default_rng(0)

    def probe_case(self, probe: Probe) -> _Case:
        size = probe.size or self._preprocess.size
        canvas = HostImage(probe_canvas(probe.inputs["images"], self._preprocess.at(size)))
        return self._case("the bundle's test image", canvas, Placement.unscaled(size), probe)

    def cases(self) -> Iterator[_Case]:
        height, width = self._preprocess.size
        yield self._case("a tall image", self._noise(5 * height // 2, width // 2))
        yield self._case("a wide image", self._noise(height // 3, 5 * width // 3))
        yield self._case("a JPEG", self._decoded_jpeg())
        on_device = self._runner.share(whole := self._noise(40, 70))
        if not np.array_equal(on_device.pixels(), whole.pixels()):
            raise StageError("upload", ["an image changed on its way to the GPU and back"])
        yield self._case("part of an image on the device", on_device.window(Window(5, 3, 64, 36)))

    def run(self, slot: ExecutionSlot, cases: list[_Case], graphs: bool) -> None:
        """Each smaller input alone. Then full batches until each case has run, a part-filled one, and one image."""
        for turn, case in enumerate(x for x in cases if x.at.size != self._preprocess.size):
            binding, outputs = self._call(slot, [case], 1, turn)
            if graphs:
                self._check_graph(slot, binding, outputs)
        height, width = size = self._preprocess.size
        cases = [case for case in cases if case.at.size == size]
        cases = cases or [self._case("noise", self._noise(height - 1, width - 1), Placement.unscaled(size))]
        most, endless = self._manifest.inputs[0].max_shape[0], itertools.cycle(cases)
        calls = [(most, most)] * -(-len(cases) // most) + [(most // 2, most), (1, 1)] * (most > 1)
        if self._selects and self._manifest.task == "segment":  # so few that their masks are cut on the GPU
            self._call(slot, list(itertools.islice(cases, most)), most, Thresholds(0, 0.5, 3))
        for turn, (rows, batch) in enumerate(calls):
            binding, outputs = self._call(slot, list(itertools.islice(endless, rows)), batch, turn)
        if graphs:
            self._check_graph(slot, binding, outputs)
        self._check_frames(slot, binding)
        if self._manifest.infer_selects:
            binding, outputs = self._check_infer(slot, cases[0].expected[None])
            if graphs:
                self._check_graph(slot, binding, outputs)

    def _check_frames(self, slot: ExecutionSlot, alone: Binding) -> None:
        """They differ from other images only up to the engine's input, so the engine does not run."""
        tall = yuv_noise(YuvFormat(2 * self._preprocess.size[0] + 6, 38, matrix=BT709), self._random)
        turned = yuv_noise(YuvFormat(40, 70, is_full_range=True, orientation=6), self._random, is_nv12=True)
        part = self._runner.share(turned).window(Window(3, 5, 36, 64))
        staging, (target,) = self._runner.call_of(slot).staging, alone.inputs.values()
        filling = self._preprocess  # so that they fit the input of `alone`
        filling = filling.model_copy(update={"fit": "stretch"}) if filling.fit == "proportional" else filling
        for what, frame in (("a video's frame", tall), ("part of a frame on the device", part)):
            case = self._case(what, frame, Placement.of(frame.height, frame.width, filling))
            staging.stage([(case.image, case.at)], 1)
            staging.kernels(self._preprocess, 1, target.address)()
            self._check_preprocessing([case], *slot.read(alone.inputs).values())

    def _noise(self, height: int, width: int) -> HostImage:
        """Every pixel differs from its neighbours, so reading a wrong one shows."""
        return HostImage(self._random.integers(0, 256, (height + 1, width + 1, 3), np.uint8))

    def _case(
        self, what: str, image: Image, at: Placement | None = None, probe: Probe | None = None
    ) -> _Case:
        at = at or Placement.of(image.height, image.width, self._preprocess)
        return _Case(
            what, image, at, input_batch([(image.pixels(), at)], self._preprocess.at(at.size))[0], probe
        )

    def _decoded_jpeg(self) -> Image:
        """As the runner decodes it. Each kind of JPEG is tried."""
        patches = PIL.Image.fromarray(self._noise(6, 9).pixels()).resize((91, 67))
        for kind, (mode, options) in _JPEGS.items():
            patches.convert(mode).save(file := io.BytesIO(), "JPEG", quality=90, **options)
            expected = open_image(file.getvalue())
            try:
                image = self._runner.decode(file.getvalue(), "The JPEG")
                error = np.abs(image.pixels().astype(np.int16) - expected.pixels())
                if error.max() > _DECODER_ERROR or error.mean() > _MEAN_DECODER_ERROR:
                    raise DeviceError(f"It is off by up to {error.max()} grey levels.")
            except DeviceError as fault:
                message = "JPEG will be decoded %s. The GPU's decoder failed its self-check on a %s file. %s"
                _log.warning(message, self._runner.distrust_jpeg(), kind, fault)
                return self._decoded_jpeg() if self._runner.decodes_jpeg else expected
        return image

    def _thresholds(self, turn: int) -> Thresholds:
        """At `conf=0` any image has candidates to suppress, and with `multi_label` more than the kernel can list."""
        labels = tuple(range(0, len(self._manifest.names), 2))
        return (
            self._runner.built_thresholds,
            Thresholds(0, 0.413, 300, agnostic=True),  # more than one of the kernel's chunks
            Thresholds(0, 0.617, 40, labels, multi_label=True),
        )[turn % 3]

    def _call(
        self, slot: ExecutionSlot, cases: list[_Case], batch: int, turn: int | Thresholds
    ) -> tuple[Binding, Outputs]:
        """Each row has other thresholds than its neighbours, and than it had in the call before."""
        call, preprocess = self._runner.call_of(slot), self._preprocess.at(cases[0].at.size)
        jobs = [
            ImageJob(
                case.image, case.at, turn if isinstance(turn, Thresholds) else self._thresholds(turn + row)
            )
            for row, case in enumerate(cases)
        ]
        answer = (call.select if self._selects else call.outputs)(jobs, preprocess, batch)
        binding, _ = call.prepare(preprocess, batch)
        (inputs,), outputs = slot.read(binding.inputs).values(), slot.read(binding.outputs)
        if not call.staging.has_arrived():
            raise StageError("upload", [f"at batch {batch}, the GPU did not get the bytes that were sent"])
        self._check_preprocessing(cases, inputs)
        for row, (case, job) in enumerate(zip(cases, jobs, strict=True)):
            own = {name: y if name == HEAD_TENSORS[2] else y[row : row + 1] for name, y in outputs.items()}
            if case.probe:
                self._check_engine(case.probe, own, batch)
            if self._selects:
                self._check_selection(answer[row].rows, own, job.thresholds)
            returned = answer[row].others if self._selects else {x: y[row] for x, y in answer.items()}
            if CUTS in returned:
                _check_masks(returned.pop(CUTS), answer[row].rows, own[PROTOTYPES][0], case.at)
            if RESTORED in returned:
                _check_map(returned.pop(RESTORED), own[task_for(self._manifest).outputs[0]][0], case.at)
            if wrong := [name for name, y in returned.items() if y.tobytes() != own[name].tobytes()]:
                raise StageError("download", [f"at batch {batch}, {wrong[0]} is not what the GPU holds"])
        return binding, outputs

    def _check_preprocessing(self, cases: list[_Case], inputs: Any) -> None:
        preprocess = self._preprocess.at(cases[0].at.size)
        blank = image_input(np.full((1, 1, 3), preprocess.fill, np.uint8), preprocess)[0]
        rows = [(case.what, case.expected) for case in cases] + [("a spare row", blank)] * len(inputs)
        level = preprocess.divide_by * min(preprocess.deviation) if preprocess.layout == "NCHW" else 1
        for found, (what, expected) in zip(inputs, rows, strict=False):
            error = np.abs(np.subtract(found, expected, dtype=np.float32)).max() * level
            if not error <= _PREPROCESSING_ERROR:
                fault = f"at batch {len(inputs)}, {what} is off by {error:.3g} grey levels"
                raise StageError("preprocessing kernel", [fault])

    def _check_engine(self, probe: Probe, outputs: Outputs, batch: int) -> None:
        manifest = self._manifest
        run = with_selection(lambda _: outputs, manifest) if self._selects else lambda _: outputs
        checks = compare_probes([probe], run, manifest, self._arithmetic, manifest.verification.checks)
        if failed := failures(checks):
            raise StageError("engine", [f"at batch {batch}, {describe_failure(check)}" for check in failed])

    def _check_selection(self, rows: Any, head: Outputs, wanted: Thresholds) -> None:
        for nudge in _IOU_NUDGES:
            nudged = replace(wanted, iou=wanted.iou + nudge)
            (expected,) = select(kernel_head(self._manifest), head, [nudged])
            if _same_rows(rows, expected.rows):
                return
        fault = f"at conf={wanted.conf} and iou={wanted.iou}, its {len(rows)} detections are not the CPU's"
        raise StageError("selection kernel", [fault])

    def _check_graph(self, slot: ExecutionSlot, binding: Binding, captured: Outputs) -> None:
        """The engine must give the same outside a graph. EfficientNMS may order boxes of equal scores otherwise."""
        slot.enqueue(binding)
        comparison, direct = Comparison(self._manifest.options, self._arithmetic), slot.read(binding.outputs)
        reorders = not self._selects and self._manifest.options.nms == "efficient"
        for name in ["scores"] if reorders else direct:
            if captured[name].tobytes() != direct[name].tobytes():
                comparison.add_tensor(name, captured[name], direct[name])
        if failed := failures(comparison.checks()):
            raise StageError("CUDA graph", list(map(describe_failure, failed)))

    def _check_infer(self, slot: ExecutionSlot, inputs: Any) -> tuple[Binding, Outputs]:
        """`infer` has a graph of its own."""
        found = self._runner.call_of(slot).infer(
            (inputs.shape,), {self._manifest.inputs[0].name: inputs}, False
        )
        binding = slot.binding((inputs.shape,))
        count, head = found["num_dets"].item(), slot.read(binding.outputs)
        rows = np.column_stack([found[name][0, :count] for name in ("bboxes", "scores", "labels")])
        self._check_selection(rows, head, self._runner.built_thresholds)
        return binding, head


def _check_masks(cuts: Sequence[Callable[[], Cut]], rows: Any, prototypes: Any, at: Placement) -> None:
    sizes = np.abs(prototypes)
    for cut, row in zip(cuts, rows, strict=True):
        found, expected = cut(), cut_mask(row[6:], prototypes, row[:4], at)
        # Terms that cancel leave the rounding of their own size.
        limit = _SCORE_ERROR * cut_mask(np.abs(row[6:]), sizes, row[:4], at).logits
        is_placed = (*found[:2], found.logits.shape) == (*expected[:2], expected.logits.shape)
        if not (is_placed and np.allclose(found.logits, expected.logits, 0, limit, equal_nan=True)):
            raise StageError("masks kernel", ["a mask is not the CPU's"])


def _check_map(found: Any, output: Any, at: Placement) -> None:
    """On a grid of its pixels. A label is right if its score is the best, to within rounding."""
    grid = [slice(None, None, -(side // _MAP_SAMPLES + 1)) for side in found.shape]
    rows, columns = (x.part(part) for x, part in zip(map_taps(at, output.shape[-2:]), grid, strict=True))
    expected = np.concatenate([band for _, band in scaled(planes(output), rows, columns)])
    found = found[*grid][..., None]
    if found.dtype.kind != "f":
        scores = expected if expected.shape[2] > 1 else np.dstack([np.zeros_like(expected), expected])
        chosen = np.where(np.arange(scores.shape[2]) == found, scores, -np.inf)
        found, expected = chosen.max(axis=2), scores.max(axis=2)
    if (np.abs(found - expected) > _SCORE_ERROR * np.abs(output).max()).any() or (
        np.isnan(found) > np.isnan(expected)
    ).any():
        raise StageError("maps kernel", ["a map is not the CPU's"])


def _same_rows(found: Any, expected: Any) -> bool:
    if len(found) != len(expected):
        return False
    errors = np.where(np.arange(found.shape[1]) == 4, _SCORE_ERROR, _COORDINATE_ERROR)
    return bool(np.allclose(found, expected[:, : found.shape[1]], rtol=1e-4, atol=errors, equal_nan=True))
