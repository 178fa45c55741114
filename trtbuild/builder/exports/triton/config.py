"""A manifest as Triton's `config.pbtxt` and label file."""

import json

from google.protobuf.text_encoding import CEscape

from trtbuild.builder.exports.common import on_one_line
from trtbuild.core.bundle.manifest import Manifest, TensorInfo
from trtbuild.core.bundle.tensors import DATATYPES
from trtbuild.core.errors import InputError
from trtbuild.core.tasks import task_for
from trtbuild.runtime.ultralytics import metadata_parameter

CONFIG, LABELS = "config.pbtxt", "labels.txt"


def plan_name(target: str) -> str:
    return f"model.{target}.plan"


def plan_entry(target: str) -> str:
    """Tells Triton which file suits a GPU: sm89 is compute capability 8.9, and sm120 is 12.0."""
    capability = f"{target[2:-1]}.{target[-1]}"
    return f"cc_model_filenames {{ key: {_quoted(capability)} value: {_quoted(plan_name(target))} }}\n"


def sections(manifest: Manifest) -> dict[str, str]:
    """What every version of a model must agree on, because they share one config."""
    # With max_batch_size above 0, Triton joins requests along the first axis of every tensor.
    batching = "max_batch_size: 0\n"
    if manifest.shares_batches:
        batching = f"max_batch_size: {manifest.inputs[0].max_shape[0]}\ndynamic_batching {{ }}\n"
    letterbox = manifest.letterbox
    return {
        "batching": batching,
        "inputs": "".join(_tensor("input", x, manifest) for x in manifest.inputs),
        "outputs": "".join(_tensor("output", y, manifest) for y in manifest.outputs),
        "class names": _parameter("names", json.dumps(manifest.names)) if manifest.names else "",
        "letterbox": _parameter("letterbox", letterbox.model_dump_json()) if letterbox else "",
    }


def config_text(manifest: Manifest) -> str:
    """With no `name`, which Triton takes from the folder, and no plans yet."""
    parts = ['platform: "tensorrt_plan"\n', *filter(None, sections(manifest).values())]
    if manifest.letterbox:
        parts.append(_parameter("metadata", metadata_parameter(manifest, adds_outputs=False)))
    return "\n".join([*parts, ""])


def labels_file(manifest: Manifest) -> bytes:
    return "".join(f"{on_one_line(name)}\n" for name in manifest.names).encode()


def _tensor(kind: str, x: TensorInfo, manifest: Manifest) -> str:
    if not x.shape or 0 in x.shape:
        raise InputError(
            f"The {kind} {x.name!r} has the shape {list(x.shape)}, and Triton takes no scalar or empty tensor. "
            "Give it the shape [1] in the model, or use `trtbuild serve`."
        )
    dims = list(x.shape[1:] if manifest.shares_batches else x.shape)
    fields = [f"name: {_quoted(x.name)}", f"data_type: TYPE_{DATATYPES[x.dtype]}", f"dims: {dims or [1]}"]
    if not dims:  # only the batch axis, and `dims` may not be empty
        fields.append("reshape { }")
    # Triton ranks all of a row's values, or all of the tensor's when it does not batch.
    ranks_classes = task_for(manifest).ranks_classes and (manifest.shares_batches or x.shape[0] == 1)
    if kind == "output" and ranks_classes and manifest.names:
        fields.append(f"label_filename: {_quoted(LABELS)}")
    return "\n  ".join([f"{kind} {{", *fields]) + "\n}\n"


def _parameter(key: str, value: str) -> str:
    return f"parameters {{\n  key: {_quoted(key)}\n  value {{ string_value: {_quoted(value)} }}\n}}\n"


def _quoted(text: str) -> str:
    return f'"{CEscape(text.encode(), as_utf8=False)}"'
