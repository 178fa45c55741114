"""Checkpoints that Ultralytics creates, with weights that give varied outputs."""

import functools

import numpy as np
import torch

from tests.support import shapes
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.core.images.preprocessing import preprocessed

SIZE = (128, 192)
PICTURES = [shapes.scene(seed)[0] for seed in range(2)]
NOISE = np.random.default_rng(0).random((1, 3, *SIZE), np.float32)


def invented_model(config, classes=3, edit=None, **settings):
    """BatchNorm statistics come from images like the tests' own, so that no layer's output is flat."""
    from ultralytics.nn import tasks

    torch.manual_seed(0)
    kinds = {"seg": "Segmentation", "pose": "Pose", "obb": "OBB", "cls": "Classification"}
    kind = next((name for suffix, name in kinds.items() if f"-{suffix}" in config), "Detection")
    model = getattr(tasks, f"{kind}Model")(config, nc=classes, verbose=False, **settings)
    model.task = tasks.guess_model_task(model)
    if edit:
        edit(model)
    hooks = []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.3, 0.6)
        elif isinstance(module, torch.nn.Linear):
            torch.nn.init.normal_(module.weight, 0, 0.2)
        elif isinstance(module, torch.nn.Conv2d) and module.bias is not None:
            high, spread = (-1.1, 1) if "cv3" in name else (3, 0.5) if "cv2" in name else (1, 1)
            hooks.append(module.register_forward_hook(functools.partial(_standardise, high, spread)))
    pictures = preprocessed(
        PICTURES, Preprocess(size=SIZE, stride=1, layout="NCHW", channels="RGB", divide_by=255)
    )[0]
    with torch.no_grad():
        model.train()(torch.from_numpy(np.concatenate([pictures, NOISE])))
    for hook in hooks:
        hook.remove()
    return model.eval()


def _standardise(high, spread, layer, _, y):
    """Rescale an output layer, so that a few anchors in a hundred pass the usual threshold."""
    gain = spread / y.transpose(0, 1).flatten(1).std(1)
    usual_high = y[: len(PICTURES)].transpose(0, 1).flatten(1).quantile(0.97, dim=1)
    layer.weight *= gain.reshape(-1, *[1] * (layer.weight.ndim - 1))
    layer.bias.copy_((layer.bias - usual_high) * gain + high)


def invent(config, folder, **settings):
    """The path of a new checkpoint, for a config such as `yolo11n-pose.yaml`."""
    path = folder / config.replace(".yaml", ".pt")
    torch.save({"model": invented_model(config, **settings), "train_args": {"imgsz": 192}}, path)
    return path
