"""What a server tells of its models: the Open Inference Protocol's metadata, and Triton's config and index."""

import json
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel, Field

from trtbuild import InputError, __version__
from trtbuild.core.bundle.manifest import Manifest, TensorInfo
from trtbuild.core.bundle.tensors import DATATYPES
from trtbuild.runtime import ultralytics
from trtbuild_api.service.inference.oip import TensorMetadata
from trtbuild_api.service.schemas import Engine


def offered_outputs(manifest: Manifest) -> list[TensorInfo]:
    """What a request may ask for by name."""
    return [*manifest.outputs, *ultralytics.added_outputs(manifest)]


def asks_for_added_outputs(manifest: Manifest, names: Sequence[str]) -> bool:
    """Raises `InputError` for a name that is not offered."""
    if {y.name for y in manifest.outputs}.issuperset(names):
        return False
    offered = [y.name for y in offered_outputs(manifest)]
    if unknown := [name for name in names if name not in offered]:
        raise InputError(f"{unknown[0][:80]!r} is not an output. The outputs are {', '.join(offered)}.")
    return True


class ServerMetadata(BaseModel):
    name: str = "trtbuild"
    version: str = __version__
    extensions: list[str] = ["binary_tensor_data", "model_configuration"]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str = "tensorrt_plan"
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]

    @classmethod
    def of(cls, name: str, engine: Engine) -> Self:
        sides = engine.manifest.inputs, offered_outputs(engine.manifest)
        inputs, outputs = (list(map(TensorMetadata.of, side)) for side in sides)
        return cls(name=name, versions=[engine.id], inputs=inputs, outputs=outputs)


class TensorConfig(BaseModel):
    name: str
    data_type: str
    dims: list[int] = Field(description="Without the batch axis, if `max_batch_size` is above 0.")

    @classmethod
    def of(cls, info: TensorInfo, batchable: bool) -> Self:
        return cls(
            name=info.name, data_type=f"TYPE_{DATATYPES[info.dtype]}", dims=list(info.shape[batchable:])
        )


class InputConfig(TensorConfig):
    format: Literal["FORMAT_NONE"] = "FORMAT_NONE"


class ModelConfig(BaseModel):
    name: str
    platform: str = "tensorrt_plan"
    backend: str = "tensorrt"
    max_batch_size: int
    input: list[InputConfig]
    output: list[TensorConfig]
    dynamic_batching: dict[str, int] | None = None
    parameters: dict[str, dict[Literal["string_value"], str]] = Field(
        description="Where the engine has them: `names` and `letterbox` as JSON, and Ultralytics' `metadata`."
    )

    @classmethod
    def of(cls, name: str, manifest: Manifest) -> "ModelConfig":
        batchable, letterbox = manifest.shares_batches, manifest.letterbox
        parameters = {
            "names": manifest.names and json.dumps(manifest.names),
            "letterbox": letterbox and letterbox.model_dump_json(),
            "metadata": letterbox and ultralytics.metadata_parameter(manifest, adds_outputs=True),
        }
        return cls(
            name=name,
            max_batch_size=manifest.inputs[0].max_shape[0] if batchable else 0,
            input=[InputConfig.of(x, batchable) for x in manifest.inputs],
            output=[TensorConfig.of(y, batchable) for y in offered_outputs(manifest)],
            dynamic_batching={"max_queue_delay_microseconds": 0} if batchable else None,
            parameters={key: {"string_value": text} for key, text in parameters.items() if text},
        )


class IndexRequest(BaseModel):
    ready: bool = Field(False, description="Only the models that this server can run.")


class IndexEntry(BaseModel):
    name: str
    version: str
    state: Literal["READY", "UNAVAILABLE"]
    reason: str = ""
