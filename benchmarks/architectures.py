"""`python -m benchmarks.architectures` builds each of Ultralytics' configs, and compares it with Ultralytics.

Each gets its smallest scale, three classes and random weights. The figures are the largest differences: in pixels for
boxes and keypoints, and otherwise as a share of the largest value. Spread is the scores' standard deviation, which
shows that the weights give varied outputs.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch

from tests.support import families
from trtbuild import InputError

HEADING = "| Config | Result | Reference: pixels | Others | Network read back: pixels | Others | Spread |"
_IN_PIXELS = ("bboxes", "keypoints")


def row(name: str, path: Path) -> list[str]:
    model, batch = families.create(name), families.images()[:1]
    torch.save({"model": model}, path)
    try:
        source = families.read(path, model.task)
    except InputError as error:
        return [f"Refused: {str(error).splitlines()[1].removeprefix('  - ')}", *[""] * 5]
    expected, figures, matches = families.expected_outputs(model, batch), [], True
    for found in families.run_both(source, batch, build=True):
        errors = families.errors(found, expected)
        matches &= families.are_small(errors)
        for in_pixels in (True, False):
            own = [error for output, error in errors.items() if (output in _IN_PIXELS) == in_pixels]
            figures.append(f"{max(own):.0e}" if own else "")
    spread = families.spread(expected)
    result = "DIFFERS" if not matches else "Matches" if spread > families.LEAST_SPREAD else "FLAT"
    return [result, *figures, f"{spread:.2f}"]


def main() -> None:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    lines = []
    print(HEADING, "| --- " * 7 + "|", sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        for name in families.configs():
            lines.append(f"| `{name}` | {' | '.join(row(name, Path(folder) / 'model.pt'))} |")
            print(lines[-1], flush=True)
    matched, refused = (sum(f"| {word}" in line for line in lines) for word in ("Matches", "Refused"))
    print(f"Of {len(lines)} configs, {matched} build and match, and {refused} are refused.")
    sys.exit(matched + refused < len(lines))


if __name__ == "__main__":
    main()
