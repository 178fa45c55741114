"""Run by test_adding_one.py, on a copy of the source that has two more tasks. It prints what it sees, as JSON."""

import json

import numpy as np

import trtbuild
from tests.support import shapes
from trtbuild.builder.architectures.yolo.heads import HEADS, TaskHead
from trtbuild.core.images.tiles import Tiling
from trtbuild.core.tasks.merging import merged
from trtbuild.core.tasks.thresholds import Thresholds
from trtbuild_api.service.schemas import Prediction


def pooled(g, levels, strides, head):
    g.skip(head)
    vector = g.op("reduce_mean", g.reshape(levels[0], 0, 0, -1), axis=2)
    g.taps = {"class_logits": vector}
    return {"gaze": vector}


def ranged(width, lefts, distances):
    return trtbuild.Result(
        boxes=np.float32([[left, 10, left + 8, 20] for left in lefts]),
        scores=np.float32([0.9, 0.5][: len(lefts)]),
        labels=np.arange(len(lefts), dtype=np.int32),
        distances=np.float32(distances),
        ground=np.uint8([[1, 2], [3, 4]]) * (width > 64),
        class_names=("near", "far"),
        width=width,
        height=64,
        device="cpu",
    )


def main():
    HEADS["Detect"] = TaskHead("gaze", pooled)
    bundle = trtbuild.build(shapes.WEIGHTS, size=64)
    image = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    with trtbuild.load(bundle, "cpu") as model:
        (gazed,) = model.predict(image)
        (output,) = model.infer({"images": np.float32(image.transpose(2, 0, 1)[None] / 255)})["gaze"]
    np.testing.assert_array_equal(gazed.draw(image), image)

    # The whole image, and tiles from 0 and from 48. Where both see an object, the tile's row is kept.
    whole, tiling = ranged(112, [2, 90], [1.5, 2.5]), Tiling.of(64, 0.25)
    parts = [whole, ranged(64, [2], [20]), ranged(64, [30, 42], [30, 31])[1]]
    tiled = merged(parts, tiling.windows(64, 112), tiling, Thresholds(0.25, 0.7, 100))
    records = gazed.filter(conf=0.5).to_dict(), whole.to_dict()
    return {
        "task": bundle.manifest.task,
        "verification": bundle.manifest.verification.status,
        "output": output.tolist(),
        "gazed": records[0],
        "ranged": records[1],
        "filtered": whole.filter(labels="far").to_dict(),
        "tiled": tiled.to_dict(),
        "read back": [trtbuild.Result.from_dict(record).to_dict() for record in records],
        "schema": Prediction.model_json_schema(),
    }


if __name__ == "__main__":
    print(json.dumps(main()))
