"""Faults to plant with `Settings.wrong`. Each gives wrong values, and no error. The engine has `wrong_by`."""

import functools
from importlib import resources
from typing import NamedTuple


class Edit(NamedTuple):
    """Of every kernel whose source includes `file`."""

    file: str
    old: str
    new: str

    def __call__(self, source):
        text = _kernel_file(self.file)
        assert self.old in text, f"{self.file} no longer has {self.old!r}: mend faults.py"
        return source.replace(self.old, self.new) if text in source else source


@functools.cache
def _kernel_file(name):
    return (resources.files("trtbuild_plugins") / "kernels" / name).read_text()


def _swap_red_and_blue(pixels, image):
    return pixels[..., ::-1]


def _misplace_subsampled_chroma(pixels, image):
    """Takes each pixel's chroma from twice as far along its row, as if the chroma had not been scaled up."""
    import numpy as np
    from PIL import Image

    if len({component[1:3] for component in image.layer}) == 1:
        return pixels
    planes = np.array(Image.fromarray(pixels).convert("YCbCr"))
    planes[..., 1:] = planes[:, 2 * np.arange(image.width) % image.width, 1:]
    return np.asarray(Image.frombytes("YCbCr", image.size, planes.tobytes()).convert("RGB"))


def _leave_grey_in_red(pixels, image):
    return pixels * (1, 0, 0) if image.mode == "L" else pixels


# The thresholds follow the images' descriptions, which are 8 words each and start with an address or with zero.
_UP_TO_THE_THRESHOLDS = """unsigned end = 2;
    while (end < a.table_count && a.table[end].y < 1 << 16) end += 8;
    for (unsigned i = threadIdx.x; i < min(end, a.table_count);"""

FAULTS = {
    "upload: the last eighth of the images is not copied": Edit(
        "upload.cu", "const Transfer own = transfer;", "Transfer own = transfer; own.count -= own.count / 8;"
    ),
    "upload: the thresholds are not copied": Edit(
        "upload.cu", "for (unsigned i = threadIdx.x; i < a.table_count;", _UP_TO_THE_THRESHOLDS
    ),
    "preprocessing: scaling takes the nearest pixel": Edit(
        "preprocess.cu", "int(rintf((centre - whole) * ONE))", "int(rintf(centre - whole)) * ONE"
    ),
    "preprocessing: the padding is all on one side": Edit(
        "preprocess.cu",
        "const Image p = a.entries[item].image;",
        "Image p = a.entries[item].image; p.top = p.left = 0;",
    ),
    "preprocessing: the padding is black": Edit(
        "preprocess.cu", "{int(a.fill), int(a.fill), int(a.fill)}", "{}"
    ),
    "preprocessing: rows with gaps are taken to be packed": Edit(
        "preprocess.cu", "line * p.row_step", "line * (p.column_step == 3 ? min(p.row_step, 3 * p.width) : p.row_step)"
    ),
    "preprocessing: antialiasing drops its last weight": Edit("preprocess.cu", "j <= first.count", "j < first.count"),
    "preprocessing: a video's chroma is one row off": Edit(
        "preprocess.cu", "(f.top + row) >>", "max(f.top + row - 1, 0) >>"
    ),
    "decoder: red and blue are swapped": _swap_red_and_blue,
    "decoder: subsampled chroma is misplaced": _misplace_subsampled_chroma,
    "decoder: grey fills only the red channel": _leave_grey_in_red,
    "hardware decoder: red and blue are swapped": _swap_red_and_blue,
    "masks: the last prototype is left out": Edit("masks.cu", "PROTOTYPES; ++i) sum", "PROTOTYPES - 1; ++i) sum"),
    "maps: rows are not blended": Edit("maps.cu", "rows[i].cell * a.map_width", "rows[0].cell * a.map_width"),
    "selection: nothing is suppressed": Edit("suppress.cu", "suppresses = iou < 1", "suppresses = false"),
    "selection: boxes are shifted by 4 pixels": Edit(
        "suppress.cu", "? boxes[i].corners[column]", "? boxes[i].corners[column] + 4"
    ),
    "selection: every image has the first one's thresholds": Edit(
        "candidates.cuh", "a.thresholds[image]", "a.thresholds[0]"
    ),
    "selection: only boxes of one chunk suppress each other": Edit(
        "suppress.cu", "rival < (ROTATED ? first : kept)", "rival < 0"
    ),
    "capture: a replay leaves out the engine": lambda nodes: [x for x in nodes if not hasattr(x, "life")],
    "capture: a replay leaves out the first node": lambda nodes: nodes[1:],
}  # fmt: skip


def planted(machine, *stages):
    """The machine's fault if it is in one of these stages, or `None`."""
    name = machine.settings.wrong
    return FAULTS[name] if name and name.partition(":")[0] in stages else None
