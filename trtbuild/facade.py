"""What the service and the command line take from the library, beside its public names. It is internal.

Each name is imported on first use, so that a command waits only for what it needs.
"""

# The imports are here to be exported.
# ruff: noqa: F401
# mypy: implicit-reexport

import importlib
from typing import TYPE_CHECKING

_NAMES = {
    "core.bundle.files": "check_destination read_manifest source_files",
    "core.bundle.manifest": "Manifest Patches TensorInfo",
    "core.errors": "LimitError listed",
    "core.files": "MIB in_units open_archive write_file",
    "builder.frontends.graph_json.ops": "json_schema",
    "builder.frontends.read": "identify",
    "runtime.device.gpu": "Gpu check_device_name select_gpus",
    "evaluation.gate": "MAX_CLASS_DROP Verdict judge",
    "core.plots": "check_plot_path",
    "evaluation.plot": "save_plot",
    "evaluation.run": "check_comparable evaluate",
    "runtime.batching": "Client Job",
    "runtime.session": "Session",
    "runtime.request": "Request",
    "serving": "Devices plan_fit",
    "core.tasks": "task_for",
    "core.tasks.records": "ImageResult",
    "core.tasks.task": "Task",
    "core.tasks.thresholds": "Thresholds",
    "runtime.tracking": "Tracker",
    "builder.tools.diagnosis": "diagnose",
    "builder.tools.inspection": "Analysis inspect_model",
    "timing": "time_stages",
    "core.bundle.tensors": "DATATYPES",
    "builder.triton.repository": "export_to_triton",
    "core.images.decode": "open_image read_image",
    "core.images.draw": "encode_jpeg",
    "core.images.listing": "files_under image_files",
    "core.images.tiles": "Tiling",
    "core.images.image": "HostImage Image",
    "runtime.video.addresses": "Address names_video",
    "runtime.video.sources": "Frame VideoSource sources_of",
    "runtime.video.writing": "VideoWriter",
}

if TYPE_CHECKING:
    from trtbuild.builder.frontends.graph_json.ops import json_schema
    from trtbuild.builder.frontends.read import identify
    from trtbuild.builder.tools.diagnosis import diagnose
    from trtbuild.builder.tools.inspection import Analysis, inspect_model
    from trtbuild.builder.triton.repository import export_to_triton
    from trtbuild.core.bundle.files import check_destination, read_manifest, source_files
    from trtbuild.core.bundle.manifest import Manifest, Patches, TensorInfo
    from trtbuild.core.bundle.tensors import DATATYPES
    from trtbuild.core.errors import LimitError, listed
    from trtbuild.core.files import MIB, in_units, open_archive, write_file
    from trtbuild.core.images.decode import open_image, read_image
    from trtbuild.core.images.draw import encode_jpeg
    from trtbuild.core.images.image import HostImage, Image
    from trtbuild.core.images.listing import files_under, image_files
    from trtbuild.core.images.tiles import Tiling
    from trtbuild.core.plots import check_plot_path
    from trtbuild.core.tasks import task_for
    from trtbuild.core.tasks.records import ImageResult
    from trtbuild.core.tasks.task import Task
    from trtbuild.core.tasks.thresholds import Thresholds
    from trtbuild.evaluation.gate import MAX_CLASS_DROP, Verdict, judge
    from trtbuild.evaluation.plot import save_plot
    from trtbuild.evaluation.run import check_comparable, evaluate
    from trtbuild.runtime.batching import Client, Job
    from trtbuild.runtime.device.gpu import Gpu, check_device_name, select_gpus
    from trtbuild.runtime.request import Request
    from trtbuild.runtime.session import Session
    from trtbuild.runtime.tracking import Tracker
    from trtbuild.runtime.video.addresses import Address, names_video
    from trtbuild.runtime.video.sources import Frame, VideoSource, sources_of
    from trtbuild.runtime.video.writing import VideoWriter
    from trtbuild.serving import Devices, plan_fit
    from trtbuild.timing import time_stages
else:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"trtbuild.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
