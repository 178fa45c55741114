"""The keywords of `build`, for editors and type checkers. `BuildOptions` describes them. `None` means not given."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

_Pair = int | str | Sequence[int] | None


class BuildKeywords(TypedDict, total=False):
    precision: Literal["fp32", "fp16", "int8", "fp8"] | None
    min_agreement: float | None
    size: _Pair
    min_size: _Pair
    max_size: _Pair
    rect: bool | None
    max_batch: int | None
    opt_batch: int | None
    conf: float | None
    iou: float | None
    max_det: int | None
    max_candidates: int | None
    names: Sequence[str] | Mapping[int, str] | os.PathLike[str] | None
    family: str | None
    head: str | None
    agnostic: bool | None
    multi_label: bool | None
    nms: Literal["auto", "efficient", "native", "kernel", "none"] | None
    plugins: Literal["auto", "off"] | None
    input: Literal["float32", "uint8", "uint8_bgr"] | None
    inputs: Sequence[str] | None
    outputs: Sequence[str] | None
    shapes: str | Mapping[str, Any] | None
    patches: _Pair
    patch_layers: int | None
    fit: Literal["pad", "top_left", "proportional", "crop", "cover", "stretch"] | None
    channels: Literal["rgb", "bgr"] | None
    divide_by: int | None
    mean: float | str | Sequence[float] | None
    std: float | str | Sequence[float] | None
    flavor: Literal["auto", "tensorrt", "rtx"] | None
    target: str | None
    verify: bool | None
    tune: bool | None
