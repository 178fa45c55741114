"""Tiles against SAHI's, with the same weights, tiles and threads: F1 and time on mosaics of COCO's photos.

`python -m benchmarks tiles` times one mosaic. `python -m benchmarks.tiles` scores all ten, in some minutes.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

import trtbuild
from benchmarks.common import Ratio, seconds, weights
from benchmarks.mosaics import Objects, mosaics, precision_recall_f1
from trtbuild.core.images.decode import Pixels

TILE, OVERLAP, CONF, IOU, MAX_DET = 640, 0.2, 0.25, 0.7, 300


class Stopwatch:
    """The seconds spent inside some functions."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def watch(self, owner: Any, name: str, wait: Callable[[], None] = lambda: None) -> None:
        function = getattr(owner, name)

        def timed(*arguments: Any, **keywords: Any) -> Any:
            wait()
            started = time.perf_counter()
            answer = function(*arguments, **keywords)
            wait()
            self.seconds += time.perf_counter() - started
            return answer

        setattr(owner, name, timed)


class Sahi:
    """As it comes, but for the size of its batches."""

    def __init__(self, device: str, batch: int) -> None:
        from sahi import AutoDetectionModel

        self.batch = batch
        self.model = AutoDetectionModel.from_pretrained(
            "ultralytics", str(weights()), confidence_threshold=CONF, device=device, image_size=TILE
        )

    def __call__(self, image: Pixels) -> Objects:
        from sahi.predict import get_sliced_prediction

        answer = get_sliced_prediction(
            image, self.model, TILE, TILE, OVERLAP, OVERLAP, verbose=0, batch_size=self.batch
        )
        found = sorted(answer.object_prediction_list, key=lambda x: -x.score.value)
        boxes = np.reshape([x.bbox.to_xyxy() for x in found], (-1, 4))
        return Objects(boxes, np.array([x.category.id for x in found]))


def tiled(model: trtbuild.Model, image: Pixels) -> Objects:
    (result,) = model.predict([image], tile=TILE, overlap=OVERLAP)
    return Objects(result.boxes, result.labels)


@contextmanager
def loaded(device: str, batch: int) -> Iterator[trtbuild.Model]:
    options: dict[str, Any] = {"target": "portable"} if device == "cpu" else {}
    bundle = trtbuild.build(
        weights(), size=TILE, conf=CONF, iou=IOU, max_det=MAX_DET, max_batch=batch, verify=False, **options
    )
    with trtbuild.load(bundle, device) as model:
        yield model


def timings(
    model: trtbuild.Model, sahi: Sahi, image: Pixels, our_network: Callable[[], float], rounds: int
) -> Iterator[Ratio]:
    """`our_network` gives the seconds that the network took in the last call. The two take turns."""
    theirs = Stopwatch()
    for warm_up in (sahi, lambda x: tiled(model, x)):
        warm_up(image[: TILE + 1, :TILE] if model.device == "cpu" else image)
    # Both run in this process, so they have the same threads, whatever Ultralytics has just set them to.
    print(f"  Both have {torch.get_num_threads()} thread(s) in torch. Medians of {rounds} turns.")
    on_gpu = str(sahi.model.device).startswith("cuda")
    theirs.watch(sahi.model.model.predictor, "inference", torch.cuda.synchronize if on_gpu else lambda: None)
    our_network()  # forget the warm-up
    figures = []
    for _ in range(rounds):
        ours, theirs.seconds = seconds(lambda: tiled(model, image)), 0
        network, peer = our_network(), seconds(lambda: sahi(image))
        figures.append((ours, peer, ours - network, peer - theirs.seconds))
    ours, peer, ours_around, peer_around = (1000 * np.median(figures, axis=0)).tolist()
    yield Ratio("a 2560x1920 mosaic in 20 tiles, to SAHI", "ms", ours, peer, at_most=1)
    yield Ratio("the same, less the network's own time", "ms", ours_around, peer_around, at_most=1)


def accuracy(model: trtbuild.Model, sahi: Sahi, across: int, count: int | None = None) -> Ratio:
    scenes = list(itertools.islice(mosaics(across), count))
    ours, theirs = (
        precision_recall_f1((find(image), truth) for image, truth in scenes)
        for find in (lambda image: tiled(model, image), sahi)
    )
    plain = [(model.predict([image])[0], truth) for image, truth in scenes]
    untiled = precision_recall_f1((Objects(x.boxes, x.labels), truth) for x, truth in plain)
    for name, figures in (("tiles", ours), ("SAHI", theirs), ("no tiles", untiled)):
        print("  {}: precision {:.3f}, recall {:.3f}, F1 {:.3f}".format(name, *figures))
    what = f"{len(scenes)} mosaics of {across**2} photos, {sum(len(x.labels) for _, x in scenes)} objects"
    return Ratio(f"{what}, to SAHI", "F1", ours[2], theirs[2], at_least=1)


def measure() -> Iterator[Ratio]:
    with loaded("cpu", 1) as model:
        network = Stopwatch()
        network.watch(model._session.runner, "network")

        def in_the_network() -> float:
            spent, network.seconds = network.seconds, 0
            return spent

        yield from timings(model, Sahi("cpu", 1), next(mosaics(4))[0], in_the_network, rounds=3)


def main() -> None:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    with loaded("cpu", 1) as model:
        sahi = Sahi("cpu", 1)
        for across in (4, 8):
            print(accuracy(model, sahi, across), flush=True)


if __name__ == "__main__":
    main()
