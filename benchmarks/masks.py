"""`python -m benchmarks.masks`: what 300 masks cost on a 24-megapixel image, after the model has run."""

import time
import tracemalloc

import cv2
import numpy as np

import trtbuild
from benchmarks.common import data, photos
from trtbuild.core.images.decode import read_image


def main() -> None:
    bundle = trtbuild.build(data() / "weights/yolov8n-seg.pt", conf=0.0001, verify=False, target="portable")
    image = np.asarray(cv2.resize(read_image(photos()[0]), (6000, 4000)), np.uint8)
    with trtbuild.load(bundle, "cpu") as model:
        (result,) = model.predict(image)
    covered = np.prod(result.boxes[:, 2:] - result.boxes[:, :2], axis=1).sum()
    print(f"{len(result)} masks, whose boxes cover {covered / 1e6:.0f} million pixels")
    for name, arguments in {"to_dict": (), "draw": (image,)}.items():
        getattr(result.filter(), name)(*arguments)  # a filtered copy traces its masks afresh
        started = time.process_time()
        getattr(result.filter(), name)(*arguments)
        seconds = time.process_time() - started
        tracemalloc.start()
        getattr(result.filter(), name)(*arguments)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"{name}: {seconds:.2f} s of CPU, {peak / 1e6:.0f} MB of arrays at the peak")


if __name__ == "__main__":
    main()
