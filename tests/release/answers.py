"""What is asked of a bundle and of a store, in the same way when a release is recorded and ever after."""

import json
from pathlib import Path

import numpy as np
import pytest
from faster_coco_eval.core import mask as rle

import trtbuild
from tests.support.events import parse_events

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.txt"))
ARCHIVE = "stored.tar.xz"
_ARRAYS = ("boxes", "scores", "labels", "keypoints", "angles", "corners", "probabilities")


def answer(bundle, folder, name):
    """The CPU's answer for the inputs in `folder`: the tensors under `name`, or else the image."""
    with trtbuild.load(bundle, "cpu") as model:
        if (tensors := folder / f"{name}.npz").exists():
            with np.load(tensors) as inputs:
                outputs = model.infer(dict(inputs))
            return {key: _listed(array) for key, array in outputs.items()}
        (result,) = model.predict([folder / "scene.png"])
    fields = {key: _listed(getattr(result, key)) for key in _ARRAYS}
    fields |= {key: getattr(result, key) for key in ("names", "width", "height", "device")}
    fields["class_names"] = list(result.class_names)
    fields["mask_shares"] = None if result.masks is None else result.masks.mean((1, 2)).tolist()
    fields["json"] = json.loads(json.dumps(result.to_dict()))
    for mask in (found["mask"] for found in fields["json"]["detections"] if "mask" in found):
        mask["counts"] = float(rle.decode(mask).mean())  # a pixel on the edge may differ between CPUs
    return fields


def _listed(array):
    return None if array is None else {"dtype": array.dtype.name, "values": array.tolist()}


def ask(http, request, folder):
    """`request` is a method, a path, and the name of a file in `folder` to send, if any."""
    method, path, *body = request.split()
    content = (folder / body[0]).read_bytes() if body else None
    kind = {"Content-Type": "image/png" if "png" in request else "application/json"} if body else {}
    response = http.request(method, path, content=content, headers=kind)
    media = response.headers["content-type"].partition(";")[0]
    if media == "text/event-stream":
        said = [list(event) for event in parse_events(response.text)]
    else:
        said = response.json() if media.endswith("json") else response.text
    return {"status": response.status_code, "media": media, "body": said}


def assert_holds(present, recorded, where="it"):
    """`present` is `recorded`, except that any dict in it may have gained keys."""
    if isinstance(recorded, dict):
        assert isinstance(present, dict), f"{where} is now {present!r}"
        for key, value in recorded.items():
            assert key in present, f"{where} has lost {key}"
            assert_holds(present[key], value, f"{where}.{key}")
    elif isinstance(recorded, list):
        assert isinstance(present, list), f"{where} is now {present!r}"
        assert len(present) == len(recorded), f"{where} has {len(present)} items, and had {len(recorded)}"
        for index, value in enumerate(recorded):
            assert_holds(present[index], value, f"{where}[{index}]")
    else:
        # The JSON's boxes have three decimals, and the last may differ between CPUs.
        expected = pytest.approx(recorded, rel=1e-4, abs=1.5e-3) if isinstance(recorded, float) else recorded
        assert present == expected, f"{where} is {present!r}, and was {recorded!r}"
