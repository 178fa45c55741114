"""Small drawn images for the check at load, altered until a detector finds something in them.

An engine returns only what passes its threshold, and a model trained on its own classes sees nothing in drawn
shapes. So the pixels follow the gradient of the best scores.
"""

from collections.abc import Iterator
from contextlib import suppress

import cv2
import numpy as np
import torch

from trtbuild.builder.graph import Graph, GraphError, prune, rewrite
from trtbuild.builder.passes.detection import logit
from trtbuild.builder.passes.inputs import as_one_image
from trtbuild.builder.passes.sizes import at_sizes
from trtbuild.builder.reference.executor import differentiable
from trtbuild.builder.samples import synthetic_images, variants
from trtbuild.core.bundle.options import BuildOptions
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.errors import InputError
from trtbuild.core.images.decode import Pixels

_SIDE, _IMAGES, _ANCHORS = 128, 3, 4
_MOST_STEPS, _STEP, _MOMENTUM = 40, 6 / 255, 0.7


def probe_images(graph: Graph, preprocess: Preprocess, options: BuildOptions) -> Iterator[Pixels]:
    height, width = (
        min(side, max(_SIDE // preprocess.stride, 1) * preprocess.stride) for side in preprocess.size
    )
    for drawn in variants(synthetic_images()[1:])[:_IMAGES]:
        image = np.asarray(cv2.resize(drawn, (width, height), interpolation=cv2.INTER_AREA), np.uint8)
        if options.nms != "none":
            # A graph may hold only at its own size, or have an op with no gradient.
            with suppress(InputError, GraphError, RuntimeError):
                small = at_sizes(as_one_image(graph), {"images": (2, 3)}, [(height, width)] * 3)
                image = _with_detections(rewrite(small), image, max(logit(options.conf), -1) + 2)
        yield image


@torch.inference_mode(False)
@torch.enable_grad()
def _with_detections(graph: Graph, image: Pixels, target: float) -> Pixels:
    """Stops once a few anchors have a logit of `target`."""
    graph.outputs, graph.taps = {"logits": graph.taps["class_logits"]}, {}
    forward = differentiable(prune(graph))
    pixels = torch.from_numpy(image[None]).permute(0, 3, 1, 2) / 255
    velocity = torch.zeros_like(pixels)
    for _ in range(_MOST_STEPS):
        pixels.requires_grad_()
        best = forward(pixels if graph.inputs["images"].shape[1] == 3 else pixels[:, [2, 1, 0, 0]])[
            "logits"
        ].amax(2)
        shortfall = (target - best.topk(min(_ANCHORS, best.shape[1])).values).relu().sum()
        if not shortfall > 0 or not shortfall.requires_grad:
            break
        gradient = torch.autograd.grad(shortfall, pixels)[0].nan_to_num()
        velocity = _MOMENTUM * velocity + gradient / gradient.abs().mean().clamp(min=1e-30)
        pixels = (pixels.detach() - _STEP * velocity.sign()).clamp(0, 1)
    return np.ascontiguousarray((pixels.detach()[0] * 255).round().byte().permute(1, 2, 0).numpy())
