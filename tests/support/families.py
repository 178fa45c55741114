"""Any of Ultralytics' configs with weights that give varied outputs, and how far ours are from its own."""

import functools
import re
from pathlib import Path

import numpy as np
import torch
import yaml

from trtbuild.builder.compiler import compile_graph, graph_network, resolve_toolchain
from trtbuild.builder.frontends.read import read_model
from trtbuild.builder.passes.pipeline import for_tensorrt
from trtbuild.builder.reference.executor import ReferenceExecutor
from trtbuild.builder.reference.network.readback import ReadBack
from trtbuild.builder.reference.network.record import read_network
from trtbuild.core.bundle.options import BuildOptions

SIZE, CLASSES, LEAST_SPREAD = (128, 192), 3, 0.005
LIMITS = {"bboxes": 0.1, "keypoints": 0.1, "other": 2e-3}
"""In pixels; and as a probability, radians, or a share of the largest value."""
_KINDS = {
    "rtdetr": "RTDETRDetection", "world": "World", "yoloe.*seg": "YOLOESeg", "yoloe": "YOLOE", "-seg": "Segmentation",
    "-pose": "Pose", "-obb": "OBB", "-cls": "Classification", "-sem": "SemanticSegmentation", "-depth": "Depth",
    "": "Detection",
}  # fmt: skip


@functools.cache
def images():
    """Smooth colours and noise, so that maps vary at every stride."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.nn.functional.interpolate(
        torch.rand(2, 3, 4, 6, generator=generator), SIZE, mode="bilinear"
    )
    return 0.8 * coarse + 0.2 * torch.rand(2, 3, *SIZE, generator=generator)


def configs():
    import ultralytics

    return {path.stem: path for path in sorted(Path(ultralytics.__file__).parent.glob("cfg/models/*/*.yaml"))}


def config(name):
    """At its smallest scale. torchvision's weights are not fetched."""
    settings = yaml.safe_load(configs()[name].read_text().replace("DEFAULT", "null"))
    return settings | {"scale": next(iter(settings.get("scales", [""])))}


def create(name, settings=None, edit=None, channels=3):
    from ultralytics.nn import modules, tasks

    torch.manual_seed(0)
    kind = next(kind for pattern, kind in _KINDS.items() if re.search(pattern, name))
    usual = modules.Conv.default_act  # a config that names an activation changes it for good
    try:
        model = getattr(tasks, f"{kind}Model")(settings or config(name), channels, CLASSES, verbose=False)
    finally:
        modules.Conv.default_act = usual
    model.task = tasks.guess_model_task(model)
    if "YOLOE" in kind:
        model.pe = torch.randn(1, CLASSES, 512)
    if edit:
        edit(model)
    return _varied(model, images()[:, :channels])


@torch.no_grad()
def _varied(model, batch):
    """Ultralytics starts many weights at 0 or 1, and class biases so low that every score is 0."""
    hooks = []
    for name, weight in model.named_parameters():
        if weight.ndim < 2 and not name.endswith("logit_scale"):
            scales = name.endswith(("weight", "gamma"))
            weight.uniform_(0.3, 0.6) if scales else weight.normal_(0, 0.2)
        elif not weight.any():
            weight.normal_(0, 0.05)
    for name, module in model.eval().named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1.0
            module.bias += 0.7  # further from the activations' bends, a deep stack amplifies rounding less
        elif isinstance(module, torch.nn.Conv2d | torch.nn.Linear) and module.bias is not None:
            small = re.search(
                r"output_proj|linear2|offsets|bbox_head.*\.2$", name
            )  # refinements, once trained
            hooks.append(module.register_forward_hook(functools.partial(_rescale, 0.1 if small else 1)))
            if "score_head" in name:
                hooks.append(module.register_forward_hook(_centre))
    model(batch)
    for hook in hooks:
        hook.remove()
    return model.eval()


def _rescale(spread, layer, inputs, y):
    layer.weight *= spread / (y - layer.bias.reshape(-1, *[1] * 2 * (layer.weight.ndim == 4))).std()
    return layer.forward(*inputs)


def _centre(layer, inputs, y):
    """RT-DETR's queries have much in common, which would saturate some classes."""
    layer.bias -= y.mean((0, 1))
    return layer.forward(*inputs)


@torch.no_grad()
def expected_outputs(model, batch):
    """Ultralytics' answers before selection, named as ours are with `nms=none`."""
    head = model.model[-1]
    if model.task == "classify":
        return {"probabilities": model(batch)[0].numpy()}
    if model.task in ("semantic", "depth"):
        return {"depth" if model.task == "depth" else "semantic_scores": model(batch).numpy()}
    if hasattr(head, "decoder"):
        boxes, logits, *_ = model(batch)[1]
        boxes = boxes[0] * torch.tensor(batch.shape[:1:-1]).repeat(2)
        return {"bboxes": _corners(boxes).numpy(), "scores": logits[0].sigmoid().numpy()}
    head.end2end = getattr(head, "cv2", 1) is None  # as its own `predict` chooses
    head.postprocess = lambda rows: rows.mT
    rows, outputs = model(batch)[0], {}
    del head.postprocess
    if model.task == "segment":
        rows, outputs["prototypes"] = rows
    boxes, scores, extra = rows.mT.tensor_split([4, 4 + head.nc], 2)
    outputs |= {
        "bboxes": boxes if head.end2end and model.task != "obb" else _corners(boxes),
        "scores": scores,
    }
    if model.task != "detect":
        name = {"segment": "mask_coefficients", "pose": "keypoints", "obb": "angles"}[model.task]
        outputs[name] = extra
    return {name: y.numpy() for name, y in outputs.items()}


def _corners(boxes):
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], 2)


def read(weights, task="detect", **options):
    usual = {"size": SIZE, "precision": "fp32"} | (
        {} if task in ("classify", "semantic", "depth") else {"nms": "none"}
    )
    return read_model(weights, BuildOptions.parse(usual | options))


def run_both(source, batch, *, build=False):
    """The reference's outputs, and those of TensorRT's network read back."""
    graph, inputs = for_tensorrt(source.graph, source.options), {"images": batch.numpy()}
    toolchain = resolve_toolchain(BuildOptions(flavor="rtx", target="sm89"))
    assert not build or compile_graph(graph, toolchain)
    with graph_network(graph, toolchain) as net:
        network = ReadBack(read_network(net.trt, net.definition)).infer(inputs)
    return ReferenceExecutor(source.graph).infer(inputs), network


def errors(found, expected):
    """The largest of each output, in the units of `LIMITS`."""
    assert found.keys() == expected.keys()
    if expected.get("scores", np.empty((0, 0))).shape[1] == 300:  # near ties may reorder RT-DETR's queries
        ours, theirs = (np.dstack([each["bboxes"], 100 * each["scores"]]) for each in (found, expected))
        order = np.abs(ours[:, None] - theirs[:, :, None]).sum(3).argmin(2)
        found = {name: np.take_along_axis(y, order[..., None], 1) for name, y in found.items()}
    return {
        name: float(
            np.abs(found[name].reshape(y.shape) - y).max() / (1 if name in LIMITS else max(abs(y).max(), 1))
        )
        for name, y in expected.items()
    }


def spread(expected):
    """Of the scores: over the anchors, or over a classifier's classes. Or of a map."""
    if maps := expected.keys() & {"depth", "semantic_scores"}:
        return float(expected[maps.pop()].std(axis=(2, 3)).min())
    return float(expected.get("scores", expected.get("probabilities")).std(axis=1).min())


def are_small(worst):
    return all(error <= LIMITS.get(name, LIMITS["other"]) for name, error in worst.items())


def assert_close(found, expected):
    assert spread(expected) > LEAST_SPREAD
    assert are_small(worst := errors(found, expected)), worst
