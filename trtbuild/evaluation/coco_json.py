"""COCO's annotation format."""

import contextlib
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import numpy as np
from faster_coco_eval import mask as rle
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, ValidationError

from trtbuild.core.average_precision import Rle
from trtbuild.core.bundle.text import read_text
from trtbuild.core.errors import InputError
from trtbuild.core.images.decode import MAX_PIXELS
from trtbuild.evaluation.classes import match_classes
from trtbuild.evaluation.dataset import Annotation, Dataset, Example, ModelInfo, portable_path, some

_Id = Annotated[int | str, Field(union_mode="left_to_right")]  # so that "7" is 7


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


class _Image(_Record):
    id: _Id
    file_name: str
    height: NonNegativeInt | None = None
    width: NonNegativeInt | None = None


class _Category(_Record):
    id: _Id
    name: str
    supercategory: str | None = None


class _Runs(_Record):
    size: tuple[NonNegativeInt, NonNegativeInt]
    counts: list[NonNegativeInt] | str


class _Object(_Record):
    image_id: _Id
    category_id: _Id
    bbox: tuple[float, float, NonNegativeFloat, NonNegativeFloat]
    segmentation: list[list[float]] | list[float] | _Runs | None = None
    keypoints: list[float] | None = None
    area: NonNegativeFloat | None = None
    iscrowd: bool | None = False


class _Document(_Record):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Object]


def read_coco(file: Path, model_info: ModelInfo, images: Path | None) -> Dataset:
    document = _parse(file)
    classes = match_classes(_class_names(document), model_info.names)
    by_id, categories = {x.id: x for x in document.images}, {x.id for x in document.categories}
    if len(by_id) < len(document.images) or len(categories) < len(document.categories):
        raise InputError(f"{file}: two images, or two categories, have the same id. Give each its own.")
    annotations: dict[int | str, list[Annotation]] = defaultdict(list)
    for index, record in enumerate(document.annotations):
        try:
            if record.image_id not in by_id:
                raise InputError(f"the image_id {record.image_id!r} is not in `images`")
            if record.category_id not in categories:
                raise InputError(f"the category_id {record.category_id!r} is not in `categories`")
            label = classes.labels[record.category_id]
            annotations[record.image_id].append(_annotation(record, label, model_info))
        except InputError as error:
            raise InputError(f"{file}, annotations.{index}: {error}.") from None
    paths = _find_images(file, [portable_path(x.file_name) for x in document.images], images)
    examples = [
        Example(image, annotations[x.id], True, (x.height, x.width) if x.height and x.width else None)
        for image, x in zip(paths, document.images, strict=True)
    ]
    return Dataset(examples, classes.names, classes.notes)


def _parse(file: Path) -> _Document:
    try:
        return _Document.model_validate_json(read_text(file))
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"][:4])) or "the top level"
        raise InputError(f"{file} is not COCO annotations. At {where}: {fault['msg']}.") from None


def _class_names(document: _Document) -> dict[int | str, str]:
    """In order of id, without the empty parent category that Roboflow adds."""
    used = {x.category_id for x in document.annotations}
    parents = {x.supercategory for x in document.categories if x.supercategory != x.name}
    ordered = sorted(document.categories, key=lambda x: (isinstance(x.id, str), x.id))
    return {x.id: x.name for x in ordered if x.id in used or x.name not in parents}


def _annotation(record: _Object, label: int, model_info: ModelInfo) -> Annotation:
    left, top, width, height = record.bbox
    box = (left, top, left + width, top + height)
    if label >= len(model_info.names):
        # Nothing will be matched with it, and its keypoints may be of another kind.
        has_points = model_info.keypoints and any(record.keypoints or ())
        points = np.ones((model_info.keypoints, 3)) if has_points else None
        return Annotation(label, box, keypoints=points, crowd=bool(record.iscrowd))
    polygons, mask, keypoints = [], None, None
    if isinstance(outline := record.segmentation, _Runs):
        mask = _mask(outline) if model_info.overlap == "segm" else None
    elif outline and model_info.overlap in ("segm", "rotated"):
        parts = [np.array(x) for x in outline] if isinstance(outline[0], list) else [np.array(outline)]
        if any(len(part) % 2 for part in parts):
            raise InputError("a polygon has an odd number of coordinates")
        polygons = [part.reshape(-1, 2) for part in parts if len(part)]
    if record.keypoints and model_info.keypoints:
        if len(record.keypoints) != 3 * model_info.keypoints:
            raise InputError(
                f"the model's {model_info.keypoints} keypoints need {3 * model_info.keypoints} numbers, "
                f"not {len(record.keypoints)}"
            )
        keypoints = np.reshape(record.keypoints, (-1, 3))
    return Annotation(label, box, polygons, mask, keypoints, record.area or None, bool(record.iscrowd))


def _mask(runs: _Runs) -> Rle:
    height, width = runs.size
    mask: Rle = {"size": [height, width], "counts": runs.counts}
    if height * width > MAX_PIXELS:
        raise InputError(f"the mask is {width}x{height}, over the limit of {MAX_PIXELS:,} pixels")
    if isinstance(runs.counts, str):
        with contextlib.suppress(ValueError):
            rle.decode(mask)
            return mask
    elif sum(runs.counts) == height * width:
        return dict(rle.frPyObjects(mask, height, width))
    raise InputError(f"the mask's run lengths do not fill its size, {width}x{height}")


def _find_images(file: Path, names: list[Path], images: Path | None) -> list[Path]:
    here = file.absolute().parent
    split = file.stem.rpartition("_")[2]  # instances_val2017.json describes val2017/
    places = (split, f"images/{split}", f"{split}/images", ".", "images", "data")
    folders = [images] if images else [base / place for base in (here, here.parent) for place in places]
    bare = [Path(name.name) for name in names]
    forms = [names, bare] if len(set(bare)) == len(set(names)) else [names]
    choices = ([folder / name for name in form] for form in forms for folder in folders if folder.is_dir())
    missing = names
    for paths in choices:
        absent = [name for name, image in zip(names, paths, strict=True) if not image.is_file()]
        if not absent:
            return paths
        missing = min(missing, absent, key=len)
    raise InputError(
        f"{len(missing)} of the {len(names)} images in {file} are not {f'in {images}' if images else 'near it'}: "
        f"{some(missing, 3)}. Give the folder that holds them all with --images."
    )
