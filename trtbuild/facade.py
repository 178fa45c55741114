"""What the service and the command line take from the library, beside its public names. It is internal.

Each name is imported on first use, so that a command waits only for what it needs.
"""

# The imports are here to be exported.
# ruff: noqa: F401
# mypy: implicit-reexport

import importlib
from typing import TYPE_CHECKING

_NAMES = {
    "bundle.files": "check_destination read_manifest source_files stored_files",
    "bundle.manifest": "Manifest Patches TensorInfo",
    "compiler.offers": "Offer local_offer local_offers",
    "errors": "LimitError listed",
    "files": "MIB in_units open_archive write_file",
    "frontends.graph_json.ops": "json_schema",
    "frontends.read": "identify",
    "gpu": "Gpu check_device_name select_gpus",
    "limits": "check_build",
    "quality.evaluation.gate": "MAX_CLASS_DROP Verdict judge",
    "quality.evaluation.plot": "check_plot_path save_plot",
    "quality.evaluation.run": "check_comparable evaluate",
    "runtime.batcher": "Batcher Job",
    "runtime.tiled": "TiledImage tiling_for",
    "serving": "Devices Replica plan_fit",
    "tasks": "task_for",
    "tasks.task": "Task",
    "tasks.thresholds": "Thresholds",
    "tasks.tracking": "Tracker",
    "tools.diagnosis": "diagnose",
    "tools.inspection": "Analysis inspect_model",
    "tools.timing": "time_stages",
    "triton": "DATATYPES",
    "triton.repository": "export_to_triton",
    "vision.decode": "decode_image read_image",
    "vision.draw": "encode_jpeg",
    "vision.listing": "files_under image_files",
    "vision.tiles": "Tiling Window",
    "vision.video.addresses": "Address names_video",
    "vision.video.sources": "Frame VideoSource sources_of",
    "vision.video.writing": "VideoWriter",
}

if TYPE_CHECKING:
    from trtbuild.bundle.files import check_destination, read_manifest, source_files, stored_files
    from trtbuild.bundle.manifest import Manifest, Patches, TensorInfo
    from trtbuild.compiler.offers import Offer, local_offer, local_offers
    from trtbuild.errors import LimitError, listed
    from trtbuild.files import MIB, in_units, open_archive, write_file
    from trtbuild.frontends.graph_json.ops import json_schema
    from trtbuild.frontends.read import identify
    from trtbuild.gpu import Gpu, check_device_name, select_gpus
    from trtbuild.limits import check_build
    from trtbuild.quality.evaluation.gate import MAX_CLASS_DROP, Verdict, judge
    from trtbuild.quality.evaluation.plot import check_plot_path, save_plot
    from trtbuild.quality.evaluation.run import check_comparable, evaluate
    from trtbuild.runtime.batcher import Batcher, Job
    from trtbuild.runtime.tiled import TiledImage, tiling_for
    from trtbuild.serving import Devices, Replica, plan_fit
    from trtbuild.tasks import task_for
    from trtbuild.tasks.task import Task
    from trtbuild.tasks.thresholds import Thresholds
    from trtbuild.tasks.tracking import Tracker
    from trtbuild.tools.diagnosis import diagnose
    from trtbuild.tools.inspection import Analysis, inspect_model
    from trtbuild.tools.timing import time_stages
    from trtbuild.triton import DATATYPES
    from trtbuild.triton.repository import export_to_triton
    from trtbuild.vision.decode import decode_image, read_image
    from trtbuild.vision.draw import encode_jpeg
    from trtbuild.vision.listing import files_under, image_files
    from trtbuild.vision.tiles import Tiling, Window
    from trtbuild.vision.video.addresses import Address, names_video
    from trtbuild.vision.video.sources import Frame, VideoSource, sources_of
    from trtbuild.vision.video.writing import VideoWriter
else:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"trtbuild.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
