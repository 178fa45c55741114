"""What `schemas` builds on in the service. The client has its own, which accepts what a later server adds."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from trtbuild.core.bundle.manifest import Manifest as Manifest
from trtbuild.core.tasks.records import ImageResult as ImageResult

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Cause = Literal["build", "put", "rollback", "rebuild", "unrecorded"]
Aspect = Literal[
    "task", "classes", "inputs", "outputs", "thresholds", "preprocessing", "head", "precision", "other"
]


class Record(BaseModel):
    model_config = ConfigDict(json_schema_serialization_defaults_required=True)  # an answer has every field
