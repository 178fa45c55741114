"""A detector for DeepStream's `nvinfer` and the parser that ships with it: a plan, a config and the labels."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trtbuild.builder.exports.common import on_one_line
from trtbuild.builder.exports.export import Export, head_node
from trtbuild.builder.graph import Graph, Value
from trtbuild.builder.passes.detection import DETECTION_OUTPUTS, plain_nms
from trtbuild.core.bundle.manifest import Manifest
from trtbuild.core.bundle.preprocess import Preprocess
from trtbuild.runtime.selfcheck.compare import Outputs

PLAN, LABELS, CONFIG = "model.engine", "labels.txt", "config_infer.txt"
_PARSER = "NvDsInferParseYoloV5CustomBatchedNMSTLT"
_LIBRARY = "/opt/nvidia/deepstream/deepstream/lib/libnvds_infercustomparser.so"
_MOST_ROWS, _LONGEST_LABEL = 200, 127
_FITS = {"pad": (1, 1), "top_left": (1, 0), "stretch": (0, 0)}
"""`maintain-aspect-ratio` and `symmetric-padding`."""
_FILTERS = {"nearest": 0, "linear": 1, "bilinear": 1, "bicubic": 2, "lanczos": 4}
_COLOURS = {"RGB": 0, "BGR": 1, "grey": 2}


class DeepStream(Export):
    name, runtime = "deepstream", "DeepStream"

    def _obstacle(self, manifest: Manifest, preprocess: Preprocess | None) -> str:
        if manifest.task != "detect" or preprocess is None or manifest.head is None:
            return f"Its task is {manifest.task}, and the stock parser reads only a detector's upright boxes."
        if preprocess.layout != "NCHW" or preprocess.planes == 4:
            kind = "four channels" if preprocess.planes == 4 else "uint8 pixels"
            return f"It takes {kind}, and nvinfer gives one or three planes of floats."
        if preprocess.fit not in _FITS or preprocess.zoom != (1, 1):
            return (
                f"Its fit is {preprocess.fit}, and nvinfer only pads or stretches a whole frame to one size."
            )
        if preprocess.filter not in _FILTERS:
            return f"It is scaled with the {preprocess.filter} filter, which nvinfer lacks."
        if len(set(deviation := preprocess.by_plane()[1])) > 1:
            shown = ",".join(f"{x:g}" for x in deviation)
            return f"Each channel has its own std ({shown}), and nvinfer has one net-scale-factor for all."
        return ""

    def _shape_options(self, manifest: Manifest) -> dict[str, Any]:
        options = manifest.options
        return {"size": options.size, "rect": False, "max_det": min(options.max_det, _MOST_ROWS)}

    def _differences(self, original: Manifest, exported: Manifest) -> Iterator[str]:
        preprocess = exported.letterbox
        assert preprocess is not None
        if original.options.max_det > _MOST_ROWS:
            yield f"The parser reads {_MOST_ROWS} boxes, so max_det is that, and not {original.options.max_det}."
        if preprocess.fit != "stretch" and (preprocess.fill or original.options.rect):
            yield (
                "DeepStream pads with black, to all of {}x{}. So scores differ from those of predict, "
                "and a weak box can come or go."
            ).format(*preprocess.size)
        if preprocess.filter not in ("linear", "nearest"):
            yield "DeepStream does not antialias a frame as predict does, so scores differ."
        lines = list(map(_label, exported.names))
        if changed := [x for x, name in enumerate(exported.names) if name and lines[x] != name]:
            yield f"{LABELS} cannot hold a semicolon or a control character, so {_classes(changed)} escapes."
        if long := [x for x, line in enumerate(lines) if len(line.encode()) > _LONGEST_LABEL]:
            yield f"DeepStream keeps {_LONGEST_LABEL} bytes of a label, and {_classes(long)} more."

    def tail(self, g: Graph, manifest: Manifest) -> dict[str, Value]:
        """The parser takes these by position, and the classes as floats."""
        *others, labels = plain_nms(g, *head_node(g, manifest))
        return dict(zip(DETECTION_OUTPUTS, [*others, g.cast(labels, "float32")], strict=True))

    def read(self, manifest: Manifest, outputs: Outputs) -> Outputs:
        return {**outputs, "labels": np.nan_to_num(outputs["labels"], nan=-1).astype(np.int32)}

    def files(self, manifest: Manifest, plan: bytes) -> Mapping[str, bytes]:
        labels = "".join(f"{_label(name)}\n" for name in manifest.names)
        return {PLAN: plan, LABELS: labels.encode(), CONFIG: _config(manifest).encode()}


def _label(name: str) -> str:
    """DeepStream ends a label at a semicolon. It skips an empty line, which would shift every later class."""
    return on_one_line(name).replace(";", r"\x3b") or ";"


def _classes(labels: list[int]) -> str:
    return f"class {labels[0]} " + (f"and {len(labels) - 1} more have" if labels[1:] else "has")


def _config(manifest: Manifest) -> str:
    preprocess, options = manifest.letterbox, manifest.options
    assert preprocess is not None
    means, (deviation, *_) = preprocess.by_plane()
    keeps_proportions, is_centred = _FITS[preprocess.fit]
    groups: dict[str, dict[str, object]] = {
        "property": {
            "gie-unique-id": 1,
            "model-engine-file": PLAN,
            "labelfile-path": LABELS,
            "batch-size": options.max_batch,
            "infer-dims": "{};{};{}".format(preprocess.planes, *preprocess.size),
            "model-color-format": _COLOURS["grey" if preprocess.planes == 1 else preprocess.channels],
            # The input is net-scale-factor * (pixel - offset).
            "net-scale-factor": f"{1 / (preprocess.divide_by * deviation):.9g}",
            "offsets": ";".join(f"{mean * preprocess.divide_by:.9g}" for mean in means),
            "maintain-aspect-ratio": keeps_proportions,
            "symmetric-padding": is_centred,
            # Otherwise nvinfer drops every box that passes the frame's lower edge, into the padding.
            "crop-objects-to-roi-boundary": 1,
            "scaling-filter": _FILTERS[preprocess.filter],
            "network-type": 0,
            "num-detected-classes": len(manifest.names),
            "parse-bbox-func-name": _PARSER,
            "custom-lib-path": _LIBRARY,
            "cluster-mode": 4,  # none, since NMS is in the plan
        },
        "class-attrs-all": {"pre-cluster-threshold": options.conf, "topk": options.max_det},
    }
    heading = (
        f"# For TensorRT {on_one_line(manifest.tensorrt_version)} on {manifest.targets[0]}. "
        f"The plan has conf={options.conf}, iou={options.iou} and max_det={options.max_det} built in.\n"
    )
    return heading + "".join(
        f"\n[{group}]\n" + "".join(f"{key}={value}\n" for key, value in settings.items())
        for group, settings in groups.items()
    )
